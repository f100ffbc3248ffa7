"""What a release's C++ backends refuse to load. The rules come from their source; the plans' headers are simulated."""

import json

import pytest

from tests.support.graphs import accelerated
from tests.support.lint_cases import PLAN, engine, onnx_model, plan, python, write_files
from tests.support.quarantine import command

RELEASES = (["--triton-release=24.10"], ["--triton-release=26.07"], [])
ELSEWHERE = ("no-reference", "plan-unreadable")


def lint(repository, *flags):
    """The one finding, or {}."""
    report = repository.parent / "lint.json"
    code, _ = command("lint", repository, "--json", report, *flags)
    findings = [each for each in json.loads(report.read_text())["findings"] if each["code"] not in ELSEWHERE]
    assert len(findings) <= 1
    assert code == any(each["severity"] == "error" for each in findings)
    return findings[0] if findings else {}


def by_release(repository, *flags):
    return [lint(repository, *release, *flags).get("code") for release in RELEASES]


REFUSED, DOUBTED = "plan-release", "plan-version"
PLANS = {
    "10.5": (plan(10, 5, 0, 18), [None, REFUSED, None], [None, DOUBTED, None]),
    "10.13": (plan(10, 13, 2, 6), [REFUSED, REFUSED, None], [REFUSED, DOUBTED, None]),
    "11.1": (plan(11, 1, 0, 106), [REFUSED, None, None], [REFUSED, None, None]),
    "8.6": (plan(8, 6, 1, 6), [REFUSED, REFUSED, None], [DOUBTED, DOUBTED, None]),
    "TensorRT-RTX": (plan(1, 4, 0, 76), [REFUSED, REFUSED, None], [REFUSED, REFUSED, None]),
    "a stand-in": (PLAN, [None] * 3, [None] * 3),
    "no version": (plan(0, 0, 0, 0), [None] * 3, [None] * 3),
}


@pytest.mark.parametrize(("content", "usually", "if_compatible"), PLANS.values(), ids=PLANS)
def test_a_plan_from_another_tensorrt(repository, content, usually, if_compatible):
    write_files(repository, engine() | {"@/1/model.plan": content})
    assert by_release(repository) == usually
    assert by_release(repository, "--version-compatible") == if_compatible


@pytest.mark.parametrize(
    ("version", "words"), [((10, 13, 2, 6), "TensorRT 10.13.2.6"), ((1, 4, 0, 76), "TensorRT-RTX 1.4.0.76")]
)
def test_the_message_names_both_versions(repository, version, words):
    write_files(repository, engine() | {"@/1/model.plan": plan(*version)})
    assert (
        f"1/model.plan was built by {words}, and Triton 24.10 has TensorRT 10.5"
        in lint(repository, *RELEASES[0])["message"]
    )


def test_only_plans_that_are_sure_to_be_loaded_are_errors(repository):
    files = engine('cc_model_filenames { key: "9.0" value: "h100.plan" }') | {"@/1/model.plan": plan(8, 6, 1, 6)}
    write_files(repository, files | {"@/2/model.plan": plan(10, 5, 0, 18)})
    assert lint(repository, *RELEASES[0]) == {}
    write_files(repository, {"@/2/h100.plan": plan(11, 1, 0, 106)})
    assert lint(repository, *RELEASES[0])["code"] == DOUBTED


def accelerator(name, device="gpu", **parameters):
    return accelerated(**parameters).replace("tensorrt", name).replace("gpu_", f"{device}_")


NEVER, ALWAYS = ["accelerator"] * 3, [None] * 3
ACCELERATORS = {
    "usual": (accelerated(precision_mode="FP16", max_workspace_size_bytes=2**32, trt_auxiliary_streams=-1), ALWAYS),
    "a cache": (accelerated(trt_engine_cache_enable="True", trt_engine_cache_path="/cache"), ALWAYS),
    "BF16": (accelerated(precision_mode="BF16"), ["accelerator", None, "newer-field"]),
    "lower case": (accelerated(precision_mode="fp16"), NEVER),
    "ONNX Runtime's own key": (accelerated(trt_fp16_enable=1), NEVER),
    "a unit": (accelerated(max_workspace_size_bytes="4GB"), NEVER),
    "no truth value": (accelerated(trt_engine_cache_enable="yes"), NEVER),
    "cuda": (accelerator("cuda", use_tf32=0), ALWAYS),
    "cuda with no truth value": (accelerator("cuda", do_copy_in_default_stream="yes"), NEVER),
    "openvino": (accelerator("openvino", "cpu", anything="goes"), ALWAYS),
    "misspelt": (accelerator("TensorRT"), NEVER),
    "for the other device": (accelerator("tensorrt", "cpu"), NEVER),
}


@pytest.mark.parametrize(("optimization", "codes"), ACCELERATORS.values(), ids=ACCELERATORS)
def test_onnx_runtimes_accelerators(repository, optimization, codes):
    assert by_release(write_files(repository, onnx_model(optimization))) == codes


def test_a_refused_key_gets_the_one_that_works(repository):
    write_files(repository, onnx_model(accelerated(trt_fp16_enable=1)))
    assert "`precision_mode: FP16`" in lint(repository)["message"]


def test_accelerators_that_onnx_runtime_never_reads(repository):
    wrong = accelerated(trt_fp16_enable=1)
    on_cpu = onnx_model(wrong)
    on_cpu["@/config.pbtxt"] = on_cpu["@/config.pbtxt"].replace("count: 1", "kind: KIND_CPU")
    assert by_release(write_files(repository, on_cpu | python(wrong, "other"))) == ALWAYS
