"""Lint gives an error exactly where the real Triton 24.10 refuses."""

import shutil
import subprocess
import uuid

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.lint_cases import (
    BARE_MEMBER,
    CASES,
    COSTLY,
    WHOLE_REPOSITORIES,
    config,
    engine,
    ensemble,
    python,
    sequences,
    write_files,
)
from tests.support.paths import DATA
from tests.support.product import connect
from validator.core.errors import TritonError, TritonUnreachable
from validator.core.settings import Settings
from validator.demo.local_triton import LocalTriton, TritonDidNotStart
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_onnx
from validator.lint.rules import lint, read_repository


def errors_in(root, config_name=None):
    findings = lint(read_repository(root, config_name), Settings(), "24.10")
    return {finding.code for finding in findings if finding.is_error}


@pytest.fixture(scope="module")
def explicit(tmp_path_factory):
    # Auto-completion costs a second a model and adds nothing to these configs. The slow tests leave it on.
    folders = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("triton")
    with LocalTriton(*folders, "explicit", ["--disable-auto-complete-config"]) as triton:
        yield triton


def loads(triton, case):
    """A failed warm-up can crash Triton. That counts as a refusal if it happens again on a fresh one."""
    for _ in range(2):
        try:
            return try_loading(triton, case)
        except TritonUnreachable:
            triton.restart()
    return False


def try_loading(triton, case):
    unique = f"m{uuid.uuid4().hex[:8]}"
    write_files(triton.repository, case.files, unique)
    names = {path.split("/")[0].replace("@", unique) for path in case.files}
    with connect(triton) as server:
        try:
            for name in sorted(names):
                server.load(name)
        except TritonUnreachable:
            raise
        except TritonError:
            return False
        return all(entry.ready for entry in server.index() if entry.name in names)


def starts(start_triton, *arguments):
    try:
        start_triton("none", *arguments, auto_complete=True)
    except TritonDidNotStart as error:
        # A config that is a folder crashes it, and a failed warm-up can.
        assert "failed to load all models" in str(error) or "ended by signal" in str(error)
        return False
    return True


def expected(case):
    return {case.error} if case.error else set()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_agrees_on_what_loads(case, explicit, repository):
    write_files(repository, case.files)
    assert (errors_in(repository), loads(explicit, case)) == (expected(case), case.error is None)


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=name) for name, case in WHOLE_REPOSITORIES.items()),
        *(pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in (CASES | COSTLY).items()),
    ],
)
def test_agrees_on_what_starts(case, repository, start_triton):
    write_files(repository, case.files)
    assert (errors_in(repository), starts(start_triton)) == (expected(case), case.error is None)


def test_reads_the_config_that_triton_is_told_to(repository, start_triton):
    write_files(repository, {**python(limit=-1), "@/configs/h100.pbtxt": config()})
    assert errors_in(repository) == {"batch-size"}
    assert errors_in(repository, "h100") == set()
    assert starts(start_triton, "--model-config-name=h100")


@pytest.mark.slow
def test_the_advice_for_a_member_with_no_limit_works(repository, start_triton):
    write_files(repository, ensemble() | BARE_MEMBER | {"@_a/config.pbtxt": "max_batch_size: 8"})
    assert errors_in(repository) == set()
    assert starts(start_triton)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="a backend with implicit state needs a C compiler")
@pytest.mark.parametrize(("own", "errors", "fed"), [("a_out", set(), 1), ("z_out", {"state-order"}, 2)])
def test_agrees_on_which_states_are_swapped(repository, start_triton, own, errors, fed):
    """The model writes 1 to the state that the config feeds back into `a_in`, and 2 to the other."""
    one, pairs = "data_type: TYPE_FP32 dims: [1]", (("a_in", own), ("m_in", "m_out"))
    states = " ".join(f'state {{ input_name: "{i}" output_name: "{o}" {one} }}' for i, o in pairs)
    write_files(repository, python(sequences(rest=states), head='backend: "states"', limit=0, x=one, y=one))
    source, library = DATA / "two_states.c", repository / "m/libtriton_states.so"
    subprocess.run(["cc", "-shared", "-fPIC", f'-DOWN="{own}"', source, "-o", library], check=True)
    x = tritonclient.grpc.InferInput("x", [1], "FP32")
    x.set_data_from_numpy(np.zeros(1, np.float32))
    with tritonclient.grpc.InferenceServerClient(start_triton().address) as client:
        client.infer("m", [x], sequence_id=1, sequence_start=True, client_timeout=60)
        second = client.infer("m", [x], sequence_id=1, sequence_end=True, client_timeout=60)
    assert (errors_in(repository), second.as_numpy("y")[0]) == (errors, fed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "dims", "is_short"),
    [
        ("a\n" * 64, [64], False),
        ("a\r\n" * 63 + "a", [64], False),
        ("a\n" * 63, [64], True),
        ("a\r" * 64, [64], True),
        ("a\n" * 64, [4, 16], False),
        ("a\n" * 16, [4, 16], True),
    ],
    ids=["whole", "no last line end", "one short", "carriage returns", "a whole grid", "one row of a grid"],
)
def test_agrees_on_which_classes_have_no_label(repository, start_triton, content, dims, is_short):
    y = f'data_type: TYPE_FP32 dims: {dims} reshape {{ shape: [64] }} label_filename: "l.txt"'
    files = engine("instance_group [{ count: 1 }]", y=y)
    write_files(repository, files | {"@/1/model.plan": StandIn(toy_onnx()).to_plan(), "@/l.txt": content})
    x = tritonclient.grpc.InferInput("x", [1, 64], "FP32")
    x.set_data_from_numpy(np.ones((1, 64), np.float32))
    with tritonclient.grpc.InferenceServerClient(start_triton().address) as client:
        wanted = tritonclient.grpc.InferRequestedOutput("y", class_count=64)
        classes = client.infer("m", [x], outputs=[wanted], client_timeout=60).as_numpy("y").ravel()
    codes = {finding.code for finding in lint(read_repository(repository), Settings())}
    assert ("labels-short" in codes, any(entry.count(b":") < 2 for entry in classes)) == (is_short, is_short)
