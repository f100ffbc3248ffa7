import numpy as np
import pytest

from validator.core.errors import SampleError
from validator.core.settings import ModelSettings
from validator.core.tensors import BFLOAT16, Sample, TensorSpec
from validator.inputs.constraints import InputConstraints, learn
from validator.inputs.layout import Layout
from validator.inputs.shapes import guessed_choices
from validator.inputs.source import supply
from validator.inputs.warmup import read_warmup, with_warmup_values
from validator.repository.config import parse_config
from validator.triton.wire import encode


def spec(name, dtype, *shape, **details):
    return TensorSpec(name, np.dtype(dtype), shape, **details)


def samples(*specs, real=(), constraints=None, **settings):
    shapes = guessed_choices(specs, [])[0].resolve(specs, InputConstraints())
    return supply(
        specs, shapes, real, constraints or InputConstraints(), ModelSettings.model_validate(settings), seed=0
    )


def test_inputs_that_describe_another_are_valid_for_it():
    inputs = next(
        samples(
            spec("attention_mask", np.int32, -1),
            spec("input_ids", np.int32, -1),
            spec("token_type_ids", np.int32, -1),
            spec("position_ids", np.int64, -1),
            spec("input_lengths", np.int32, 1),
        )
    ).inputs
    assert 0 < inputs["input_ids"].min() < inputs["input_ids"].max() < 64
    assert inputs["attention_mask"].tolist() == [1] * 128
    assert inputs["token_type_ids"].tolist() == [0] * 128
    assert inputs["position_ids"].tolist() == list(range(128))
    assert inputs["input_lengths"].tolist() == [128]


@pytest.mark.parametrize("shape", [(3, 64, 96), (64, 96, 3)])
def test_images_have_structure(shape):
    inputs = next(samples(spec("image", np.float32, *shape), spec("orig_target_sizes", np.int64, 2))).inputs
    image, width_axis = inputs["image"], shape.index(96)
    assert 0 <= image.min() < image.max() <= 1
    # In white noise, neighbours differ by more than the standard deviation.
    assert np.abs(np.diff(image, axis=width_axis)).mean() < image.std() / 2
    assert inputs["orig_target_sizes"].tolist() == [64, 96]


def test_bf16_goes_on_the_wire_as_two_bytes():
    inputs = next(samples(spec("x", BFLOAT16, 8))).inputs
    request = encode("m", "1", inputs)
    assert request.inputs[0].datatype == "BF16"
    upper_halves = inputs["x"].astype(np.float32).view(np.uint16)[1::2]
    assert request.raw_input_contents[0] == upper_halves.tobytes()


def test_settings_beat_guesses():
    specs = spec("ids", np.int32, 200), spec("size", np.int32, 2, is_shape_tensor=True)
    inputs = next(samples(*specs, inputs={"ids": {"range": [5, 7]}, "size": {"value": [3, 4]}})).inputs
    assert (set(inputs["ids"]), inputs["size"].tolist()) == ({5, 6, 7}, [3, 4])
    with pytest.raises(SampleError, match="size is a shape tensor"):
        next(samples(*specs))


def test_optional_inputs_are_sent_until_they_are_refused():
    specs = spec("x", np.float32, 8), spec("extra", np.float32, 8, optional=True)
    constraints = learn(InputConstraints(), "anything", Layout(specs, ()))
    assert set(next(samples(*specs)).inputs) == {"x", "extra"}
    assert set(next(samples(*specs, constraints=constraints)).inputs) == {"x"}
    assert learn(constraints, "anything", Layout(specs, ())) is None


def test_one_real_sample_gives_distinct_valid_ones():
    real = {"input_ids": np.array([5, 9, 7, 3, 8, 0, 0, 0]), "attention_mask": np.array([1] * 5 + [0] * 3)}
    supplied = samples(spec("input_ids", np.int64, 8), spec("attention_mask", np.int64, 8), real=[Sample(real)])
    drawn = [next(supplied).inputs for _ in range(8)]
    assert len({tuple(inputs["input_ids"]) for inputs in drawn}) > 4
    assert all(np.array_equal(inputs["input_ids"] > 0, inputs["attention_mask"]) for inputs in drawn)


def test_warmup_gives_a_shape_and_a_range(tmp_path):
    (tmp_path / "warmup").mkdir()
    np.linspace(100, 200, 77, dtype=np.float32).tofile(tmp_path / "warmup/x")
    config = parse_config(b"""input { name: "x" data_type: TYPE_FP32 dims: [-1] }
        model_warmup { inputs { key: "x" value { data_type: TYPE_FP32 dims: [77] input_data_file: "x" } } }""")
    (warmup,) = read_warmup(config, tmp_path)
    specs = [spec("x", np.float32, -1)]
    assert guessed_choices(specs, [warmup.shapes])[0].resolve(specs, InputConstraints()) == {"x": (77,)}
    assert with_warmup_values(ModelSettings(), [warmup]).input("x").range == (100, 200)
