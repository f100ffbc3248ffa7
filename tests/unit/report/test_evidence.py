import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from polygraphy.comparator import RunResults
from polygraphy.json import load_json

from tests.support.in_process import AWKWARD, TOY, checked, report_of, with_tensor_name
from validator.core.errors import UsageError
from validator.core.tensors import BFLOAT16, DTYPES
from validator.demo.standin import Fault, StandIn, StandInRunner
from validator.report.evidence import write_evidence


@pytest.fixture(scope="module")
def faulty():
    return checked(Fault(from_size=3, rows="last"))


def write(result, folder, **options):
    (bundle,) = write_evidence(report_of(result), folder, **options)
    return bundle


def manifest(bundle):
    return json.loads((bundle / "evidence.json").read_text())


def raw(bundle, part):
    return {
        tensor["name"]: np.fromfile(bundle / tensor["file"], DTYPES[tensor["type"]]).reshape(tensor["shape"])
        for tensor in manifest(bundle)["tensors"][part]
    }


def run(bundle, command, programs=Path(sys.executable).parent):
    environment = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}"}
    line = manifest(bundle)["commands"][command]
    return subprocess.run(["sh", "-c", line], cwd=bundle, env=environment, capture_output=True, text=True, check=False)


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_the_saved_batch_reproduces_the_fault(tmp_path, faulty):
    (bundle,) = write_evidence(report_of(faulty, checked(name="healthy")), tmp_path)
    inputs = raw(bundle, "input")
    again = StandInRunner(StandIn(TOY, (Fault(from_size=3, rows="last"),))).infer(inputs).outputs
    np.testing.assert_array_equal(raw(bundle, "served")["y"], again["y"])
    right = StandInRunner(StandIn(TOY)).infer(inputs).outputs
    np.testing.assert_allclose(raw(bundle, "expected")["y"], right["y"], atol=1e-5)
    assert manifest(bundle)["failing"] == {"output": "y", "row": 2, "size": 3, "expected_from": "reference"}
    assert sorted(manifest(bundle)["files"]) == sorted(file.name for file in bundle.iterdir())
    readme = (bundle / "README.txt").read_text()
    assert all(words in readme for words in ("triton 2.51.0", "--seed=1", "--shapes=x:3x64", "input-0-x.bin"))


@pytest.mark.parametrize(
    "fault", [Fault(amount=0.1, patch=16), Fault("nan", rows="last"), Fault("truncate")], ids=lambda f: f.effect
)
def test_the_real_polygraphy_fails_the_saved_answers_and_passes_the_source(tmp_path, fault):
    (source := tmp_path / "it's a model.onnx").write_bytes(TOY)
    result = checked(fault)
    bundle = write(replace(result, reference=replace(result.reference, onnx_path=source)), tmp_path)
    saved, right = run(bundle, "polygraphy_saved"), run(bundle, "polygraphy_onnx")
    assert (saved.returncode, right.returncode) == (1, 0), saved.stdout + right.stdout + right.stderr
    assert "Mismatched outputs: ['y']" in saved.stdout + saved.stderr
    assert "All outputs matched" in right.stdout


def answering(result, served, expected, dtype):
    """The last row of a batch is `served` where it should be `expected`."""
    outputs, wanted = ({"y": np.array([expected, expected, row], dtype)} for row in (served, expected))
    return replace(result, evidence=replace(result.evidence, outputs=outputs, expected=wanted))


ANSWERS = {
    "FP32": ([1, 5], [1, 2], np.float32, True),
    "FP16 overflows": ([1, np.inf], [1, 2], np.float16, True),
    "INT32": ([1, 3], [1, 2], np.int32, True),
    "NaN": ([1, np.nan], [1, 2], np.float32, False),
    "too long": ([1, 2], [1, 2], np.float32, False),
    "BF16": ([1, 5], [1, 2], BFLOAT16, False),
    "INT64": ([1, 3], [1, 2], np.int64, False),
    "UINT8": ([1, 0], [1, 2], np.uint8, False),
    "BOOL": ([0, 1], [0, 0], np.bool_, False),
}


@pytest.mark.parametrize("case", ANSWERS)
def test_trtexec_is_asked_to_compare_only_where_it_would_fail(tmp_path, faulty, case):
    """By its source in 11.1, it passes over NaN and most types, and never compares shapes."""
    *answers, can_tell = ANSWERS[case]
    result = answering(faulty, *answers)
    if case == "too long":
        result = replace(result, evidence=replace(result.evidence, outputs={"y": np.ones((3, 4), np.float32)}))
    commands = manifest(write(result, tmp_path))["commands"]
    assert ("trtexec_accuracy" in commands, "polygraphy_engine" in commands) == (can_tell, True)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in ANSWERS if case != "too long"])
def test_the_real_polygraphy_fails_every_type(tmp_path, faulty, case):
    saved = run(write(answering(faulty, *ANSWERS[case][:3]), tmp_path), "polygraphy_saved")
    assert (saved.returncode, "Mismatched outputs: ['y']" in saved.stdout + saved.stderr) == (1, True), saved.stderr


def test_the_real_polygraphy_passes_right_answers_that_hold_a_mask(tmp_path, faulty):
    bundle = write(answering(faulty, [5, -np.inf], [1, -np.inf], np.float32), tmp_path)
    assert run(bundle, "polygraphy_saved").returncode == 1
    (bundle / "polygraphy-served.json").write_text(
        (bundle / "polygraphy-expected.json").read_text().replace('"expected"', '"served"')
    )
    assert run(bundle, "polygraphy_saved").returncode == 0


def test_the_real_polygraphy_parses_the_engine_command(tmp_path, faulty):
    bundle = write(replace(faulty, engine_path=tmp_path / "models/m/1/model.plan"), tmp_path)
    _, *words = shlex.split(manifest(bundle)["commands"]["polygraphy_engine"])
    program = Path(sys.executable).parent / "polygraphy"
    script = subprocess.run([program, *words, "--gen-script", "-"], capture_output=True, text=True, check=True).stdout
    assert "EngineFromBytes(" in script
    assert str(tmp_path / "models/m/1/model.plan") in script


def test_types_and_layouts_survive(tmp_path, faulty):
    wide = np.arange(2**19, dtype=np.int64).reshape(2, -1).T
    inputs = {"a/b": wide, "a.b": np.array([1.5, -2], BFLOAT16), "%s": np.array(True)}
    outputs = {"y": faulty.evidence.outputs["y"].astype(np.float16)}
    bundle = write(replace(faulty, evidence=replace(faulty.evidence, inputs=inputs, outputs=outputs)), tmp_path)
    (loaded,) = load_json(str(bundle / "polygraphy-inputs.json"))
    for name, values in inputs.items():
        np.testing.assert_array_equal(raw(bundle, "input")[name], values, strict=True)
        np.testing.assert_array_equal(loaded[name], values)
    assert raw(bundle, "expected")["y"].dtype == np.float16
    served = RunResults.load(str(bundle / "polygraphy-served.json"))["served"][0]["y"]
    np.testing.assert_array_equal(served, outputs["y"], strict=True)


def test_names_stay_text_in_paths_and_in_a_shell(tmp_path, faulty):
    for program in ("trtexec", "triton-validator"):
        (tmp_path / program).write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
        (tmp_path / program).chmod(0o755)
    tensor = "../in:0 $(touch ran)"
    bundle = write(replace(with_tensor_name(faulty, tensor), name=AWKWARD * 20), tmp_path / "out")
    assert bundle.parent == tmp_path / "out"
    assert f"--model={AWKWARD * 20}" in run(bundle, "check", tmp_path).stdout.split("\0")
    file = manifest(bundle)["tensors"]["input"][0]["file"]
    assert f"--loadInputs='{tensor}':{file}" in run(bundle, "trtexec", tmp_path).stdout.split("\0")
    assert (bundle / file).parent == bundle
    assert not list(tmp_path.rglob("ran"))
    assert "trtexec" not in manifest(write(with_tensor_name(faulty, "a,b"), tmp_path))["commands"]


def test_nothing_is_overwritten_or_deleted_without_a_bound(tmp_path, faulty):
    assert len({write(faulty, tmp_path) for _ in range(3)}) == len(list(tmp_path.iterdir())) == 3


def test_the_oldest_go_first_and_each_models_newest_last(tmp_path, faulty):
    rare = write(replace(faulty, name="r"), tmp_path)
    bound = int(3.5 * size(rare))
    bundles = [write(faulty, tmp_path, keep_bytes=bound) for _ in range(5)]
    assert set(tmp_path.iterdir()) == {rare, *bundles[-2:]}
    assert size(tmp_path) <= bound


def test_only_our_own_bundles_are_deleted(tmp_path, faulty):
    folder = tmp_path / "out"
    ours, renamed, annotated = (write(replace(faulty, name=name), folder) for name in ("m", "b", "c"))
    shutil.copytree(ours, folder / "copy")
    renamed.rename(folder / "for-nvidia")
    (annotated / "notes.txt").write_text("mine")
    elsewhere = write(replace(faulty, name="d"), tmp_path / "elsewhere")
    (folder / elsewhere.name).symlink_to(elsewhere)
    (folder / "file.bin").write_bytes(bytes(10**5))
    for number, content in enumerate(["", "[]", '{"kind": "another tool"}']):
        (folder / f"m-v1-2020010{number}T000000Z").mkdir()
        (folder / f"m-v1-2020010{number}T000000Z/evidence.json").write_text(content)
    theirs = {path for path in tmp_path.rglob("*") if ours not in (path, path.parent)}
    assert write_evidence(report_of(faulty), folder, keep_bytes=1) == []
    assert set(tmp_path.rglob("*")) == theirs


def test_a_batch_beyond_the_bound_leaves_its_seed(tmp_path, faulty):
    evidence = replace(faulty.evidence, inputs={"x": np.zeros((3, 10**5), np.float32)})
    bundle = write(replace(faulty, evidence=evidence), tmp_path, keep_bytes=10**5)
    assert size(tmp_path) < 10**5
    assert list(manifest(bundle)["commands"]) == ["check"]
    assert "too large to keep" in (bundle / "README.txt").read_text()


def test_an_unwritable_folder_is_named(tmp_path, faulty):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"cannot write evidence to .*file"):
        write(faulty, tmp_path / "file")
