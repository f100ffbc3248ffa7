"""The images install the versions that the tests ran with. `make lock` renews all the lock files together."""

import collections
import importlib
import sys

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support.paths import PROJECT
from validator.lint.releases import TENSORRT_VERSIONS


def pins(name):
    return {line.split(" ;")[0] for line in (PROJECT / "requirements" / name).read_text().splitlines()}


def test_the_cpu_image_has_the_runtime_lock_without_the_gpu_build():
    assert pins("cpu.lock") == {pin for pin in pins("runtime.lock") if not pin.startswith("onnxruntime-gpu==")}


def test_the_cuda_image_adds_only_cuda_libraries():
    assert pins("cuda.lock") > pins("runtime.lock")
    assert all(pin.startswith("nvidia-") for pin in pins("cuda.lock") - pins("runtime.lock"))


def extra_for(extra, python):
    """By package, the versions that the extra allows on this Python."""
    tomllib = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    allowed = collections.defaultdict(SpecifierSet)
    for requirement in map(Requirement, project["optional-dependencies"][extra]):
        if not requirement.marker or requirement.marker.evaluate({"python_version": python}):
            allowed[requirement.name] &= requirement.specifier
    return dict(allowed)


def newest_cuda_majors(allowed, python):
    """As published: `tensorrt` is for CUDA 13 now, and so is ONNX Runtime after 1.26, which needs Python 3.11."""
    return {
        *(12 if "-cu12" in name else 13 for name in allowed if name.startswith("tensorrt")),
        13 if "13.1" in allowed["cuda-bindings"] else 12,
        13 if "1.28" in allowed["onnxruntime-gpu"] and python != "3.10" else 12,
    }


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12"])
@pytest.mark.parametrize("extra", ["gpu", "triton-24-10", "triton-26-07"])
def test_an_extra_keeps_to_one_cuda(extra, python):
    assert len(newest_cuda_majors(extra_for(extra, python), python)) == 1


@pytest.mark.parametrize("python", ["3.10", "3.12"])
@pytest.mark.parametrize(("release", "tensorrt"), TENSORRT_VERSIONS.items())
def test_each_triton_release_has_an_extra_with_its_tensorrt(release, tensorrt, python):
    allowed = extra_for(f"triton-{release.replace('.', '-')}", python)
    (pin,) = {str(versions) for name, versions in allowed.items() if name.startswith("tensorrt")}
    assert pin.startswith(f"=={tensorrt}.")


def test_no_lock_names_a_host():
    assert [path.name for path in PROJECT.glob("requirements/*") if "://" in path.read_text()] == []
