import json
import shlex

import pytest

from validator.engines.facts import BuildOptions, ShapeRange, Toolchain, flags_for
from validator.engines.recipe import build_command, read_recipe, write_recipe


def test_a_recipe_keeps_every_option_for_us_and_for_trtexec(tmp_path):
    profile = {"input:0": ShapeRange((1, 3), (2, 3), (8, 3)), "a b": ShapeRange((1,), (2,), (8,))}
    options = BuildOptions(profile, ("int8", "fp16"), tf32=False, optimization_level=0, max_aux_streams=0)
    write_recipe(tmp_path / "recipe.json", "patched.onnx", options, Toolchain("TensorRT", "10.5.0", "L4"))

    assert read_recipe(tmp_path / "recipe.json") == (tmp_path / "patched.onnx", options)
    assert shlex.split(json.loads((tmp_path / "recipe.json").read_text())["command"]) == [
        *("trtexec", "--onnx=patched.onnx", "--saveEngine=model.plan", "--skipInference"),
        *("--minShapes='input:0':1x3,a b:1", "--optShapes='input:0':2x3,a b:2", "--maxShapes='input:0':8x3,a b:8"),
        *("--int8", "--fp16", "--noTF32", "--builderOptimizationLevel=0", "--maxAuxStreams=0"),
    ]


def test_a_recipe_keeps_several_profiles_and_one_from_before_them_still_opens(tmp_path):
    path, profile = tmp_path / "recipe.json", {"x": ShapeRange((1, 3), (4, 3), (8, 3))}
    options = BuildOptions(profile, batch_ranges=((1, 5), (6, 8)))
    write_recipe(path, "patched.onnx", options, Toolchain("TensorRT", "10.5.0", "L4"))
    recipe = json.loads(path.read_text())

    assert read_recipe(path)[1] == options
    assert shlex.split(recipe["command"])[4:] == [
        *("--profile=0", "--minShapes=x:1x3", "--optShapes=x:4x3", "--maxShapes=x:5x3"),
        *("--profile=1", "--minShapes=x:6x3", "--optShapes=x:6x3", "--maxShapes=x:8x3"),
    ]
    del recipe["options"]["batch_ranges"]
    path.write_text(json.dumps(recipe))
    assert read_recipe(path)[1].profiles == [profile]


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize(("product", "version"), [("TensorRT", "11.1.0.106"), ("TensorRT-RTX", "1.4.0.76")])
def test_a_strongly_typed_builder_is_given_no_precision_flag(product, version, precision):
    command = build_command(
        "m.onnx", BuildOptions({}, flags_for(precision), tf32=False), Toolchain(product, version, "L4")
    )
    assert shlex.split(command)[1:] == ["--onnx=m.onnx", "--saveEngine=model.plan", "--skipInference", "--noTF32"]
