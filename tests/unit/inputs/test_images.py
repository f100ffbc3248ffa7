import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.samples import read, refusal, spec

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
BYTES = spec("x", [8, 12, 3], "UINT8")


def tensor(picture, folder, *inputs, name="a.png", save=None, **settings):
    picture.save(folder / name, **(save or {}))
    (sample,) = read(folder, *inputs, **settings)
    return sample.inputs["x"]


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ([3, 8, 12], (2, 0, 1)),
        ([8, 12, 3], (0, 1, 2)),
        ([3, -1, -1], (2, 0, 1)),
        ([-1, -1, 3], (0, 1, 2)),
        ([-1, -1, -1], (2, 0, 1)),
        ([8, 12, -1], (0, 1, 2)),
    ],
)
def test_the_layout_follows_the_shape(tmp_path, shape, axes):
    found = tensor(Image.fromarray(PIXELS), tmp_path, spec("x", shape))
    np.testing.assert_allclose(found, PIXELS.transpose(axes) / 255, rtol=1e-6)


def test_settings_apply_in_the_order_of_the_tensors_channels(tmp_path):
    image = {"scale": 1, "mean": [1, 2, 3], "std": [1, 2, 4], "channels": "BGR", "layout": "HWC"}
    model = spec("x", [1, -1, -1, -1], "FP16")
    found = tensor(Image.new("RGB", (9, 8), (43, 22, 11)), tmp_path, model, inputs={"x": {"image": image}})
    np.testing.assert_array_equal(found, np.full((1, 8, 9, 3), 10, np.float16), strict=True)


@pytest.mark.parametrize("model", [BYTES, spec("x", [-1, -1, 3], "UINT8")])
def test_a_photograph_is_turned_upright(tmp_path, model):
    upright = np.zeros((8, 12, 3), np.uint8)
    upright[:4] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    found = tensor(
        Image.fromarray(np.rot90(upright)), tmp_path, model, name="A.JPG", save={"exif": exif, "quality": 100}
    )
    np.testing.assert_allclose(found.astype(int), upright, atol=3)


@pytest.mark.parametrize(
    ("picture", "name", "colour"),
    [
        (Image.new("L", (5, 5), 77), "a.png", [77, 77, 77]),
        (Image.new("1", (5, 5), 1), "a.png", [255, 255, 255]),
        (Image.new("I;16", (5, 5), 77 * 257), "a.png", [77, 77, 77]),
        (Image.new("RGB", (5, 5), (255, 0, 51)).convert("P"), "a.png", [255, 0, 51]),
        (Image.new("RGBA", (5, 5), (1, 2, 3, 255)), "a.png", [1, 2, 3]),
        (Image.new("RGBA", (5, 5), (0, 0, 0, 0)), "a.png", [255, 255, 255]),
        (Image.new("LA", (5, 5), (0, 51)), "a.png", [204, 204, 204]),
        (Image.new("CMYK", (5, 5), (0, 255, 255, 0)), "a.jpeg", [255, 0, 0]),
        (Image.new("L", (640, 480), 77), "a.jpg", [77, 77, 77]),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_colour_mode_is_converted_and_resized(tmp_path, picture, name, colour):
    np.testing.assert_array_equal(tensor(picture, tmp_path, BYTES, name=name), np.full((8, 12, 3), colour))


def test_sixteen_bits_keep_their_precision(tmp_path):
    picture, options = Image.new("I;16", (8, 8), 1001), {"inputs": {"x": {"image": {"scale": 257}}}}
    assert tensor(picture, tmp_path, spec("x", [8, 8], "UINT16"), **options).tolist() == [[1001] * 8] * 8


def test_grey_and_four_channel_models(tmp_path):
    picture = Image.new("RGBA", (8, 8), (9, 9, 9, 255))
    assert tensor(picture, tmp_path, spec("x", [1, 8, 8], "UINT8"))[:, 0, 0].tolist() == [9]
    assert tensor(picture, tmp_path, spec("x", [4, 8, 8], "UINT8"))[:, 0, 0].tolist() == [9, 9, 9, 255]


def test_pictures_of_mixed_sizes_can_share_a_batch(tmp_path):
    (tmp_path / "cats").mkdir()
    (tmp_path / "labels.json").write_text("{}")
    for side in (10, 20, 30, 40):
        Image.new("RGB", (side, 9)).save(tmp_path / f"cats/{side}.png")
    model = spec("x", [3, -1, -1])
    assert [sample.inputs["x"].shape for sample in read(tmp_path, model)] == [(3, 224, 224)] * 4
    shapes = [(3, 16, 32), (3, 64, 64)]
    assert [sample.inputs["x"].shape for sample in read(tmp_path, model, shapes={"x": shapes})] == shapes * 2


def test_the_picture_goes_to_the_input_that_looks_like_one(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    inputs = [spec("mask", [-1, -1], "INT64"), spec("size", [2]), spec("left", [3, 8, 8]), spec("right", [3, 8, 8])]
    assert list(read(tmp_path, *inputs)[0].inputs) == ["left"]
    both = {"left": {"image": {"layout": "chw"}}, "right": {"image": {"layout": "chw"}}}
    assert list(read(tmp_path, *inputs, inputs=both)[0].inputs) == ["left", "right"]


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        (spec("x", [128], "INT64"), {}, "no input has the shape of one (x [128])"),
        (spec("x", [3, 8, 8]), {"inputs": {"x": {"image": {"layout": "hwc"}}}}, "does not fit x [3, 8, 8]"),
        (spec("x", [3, 8, 8]), {"inputs": {"x": {"image": {"mean": [1, 2]}}}}, "`inputs.x.image.mean` needs"),
        (spec("x", [3, 8, 8], "INT8"), {}, "as scaled by `inputs.x.image`"),
        (spec("x", [3, -1, -1]), {"shapes": {"x": [8, 8]}}, "`shapes` gives x [8, 8]"),
        (spec("x", [3, -1, -1]), {"shapes": {"x": [3, 10**5, 10**5]}}, "over the limit"),
    ],
)
def test_a_misfit_names_the_cause(tmp_path, model, settings, words):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    assert words in refusal(tmp_path, model, **settings)


def test_a_damaged_or_disguised_file_is_named(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:100])
    assert "a.png cannot be read as a JPEG or PNG picture" in refusal(tmp_path, BYTES)
    Image.fromarray(PIXELS).save(tmp_path / "a.png", format="TIFF")
    assert "of another kind" in refusal(tmp_path, BYTES)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_too_many_pixels_are_refused_before_decoding(tmp_path, side):
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg")
    content = (tmp_path / "a.jpg").read_bytes()
    at = content.index(b"\xff\xc0") + 5
    (tmp_path / "a.jpg").write_bytes(content[:at] + 2 * side.to_bytes(2, "big") + content[at + 4 :])
    assert "over the limit of 80 megapixels" in refusal(tmp_path, BYTES)
