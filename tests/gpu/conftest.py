import fcntl
import importlib.util
import subprocess
import sys

import pytest

from tests.support.paths import PROJECT
from tests.support.servers import start_serve, start_triton  # noqa: F401 (fixtures)
from validator.demo.local_triton import cache_folder
from validator.engines.inspection import why_no_tensorrt
from validator.engines.library import toolchain

SMALL = ["encoder_block.fp32", "window_attention.fp32", "window_attention.fp16", "perceptron.fp32", "perceptron.fp16"]


@pytest.fixture(scope="session", autouse=True)
def tensorrt():
    if missing := why_no_tensorrt():
        pytest.skip(missing)
    return toolchain()


@pytest.fixture(scope="session")
def faulty_compiler(tensorrt):
    if not (tensorrt.is_rtx and tensorrt.version.startswith("1.4.") and any(f"H{n}00" in tensorrt.gpu for n in "12")):
        pytest.skip(f"these networks are known to miscompile with TensorRT-RTX 1.4 on Hopper, and this is {tensorrt}")


@pytest.fixture(scope="session")
def exported():
    """exported("perceptron.fp16") is the path of that network as PyTorch exports it."""

    def export(stem):
        stems, needs = (SMALL, ["torch"]) if stem in SMALL else ([stem], ["torch", "transformers"])
        if not all(map(importlib.util.find_spec, needs)):
            pytest.skip(f"exporting {stem} needs {' and '.join(needs)}")
        folder = cache_folder() / "exported-networks" / stems[0]
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "done").exists():
                command = [sys.executable, "-m", "tests.support.torch_networks", folder, *stems]
                subprocess.run(command, cwd=PROJECT, check=True, timeout=600)
                (folder / "done").touch()
        return folder / f"{stem}.onnx"

    return export
