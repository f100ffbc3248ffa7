import pytest

from validator.demo.toy_model import toy_onnx
from validator.engines.facts import BuildOptions, ShapeRange
from validator.engines.inspection import built_with
from validator.engines.isolation import call_isolated
from validator.engines.library import build_plan
from validator.repair.compiler import version_warning

pytestmark = pytest.mark.gpu


def test_a_plans_header_names_the_tensorrt_that_built_it(tensorrt, tmp_path):
    (tmp_path / "model.onnx").write_bytes(toy_onnx())
    options = BuildOptions({"x": ShapeRange((1, 64), (2, 64), (4, 64))})
    call_isolated(build_plan, tmp_path / "model.onnx", options, tmp_path / "model.plan", seconds=240)

    version = built_with(tmp_path / "model.plan")

    assert version.split(".")[:3] == tensorrt.version.split(".")[:3]
    assert version_warning(version, tensorrt) is None
