import onnx
import pytest

from validator.demo.toy_model import toy_onnx
from validator.repository.onnx_file import BadOnnx, self_contained


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "source" / "model.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load_from_string(toy_onnx()), path, save_as_external_data=True, location="w", size_threshold=0)
    return path


def weights(content):
    return [onnx.numpy_helper.to_array(tensor).tolist() for tensor in onnx.load_from_string(content).graph.initializer]


def test_a_copy_holds_the_weights_even_from_a_cache_of_links(source, tmp_path):
    for name in ("model.onnx", "w"):
        (tmp_path / "links").mkdir(exist_ok=True)
        (tmp_path / "links" / name).symlink_to(source.with_name(name))
    assert weights(self_contained(source)) == weights(toy_onnx())
    assert self_contained(tmp_path / "links/model.onnx") == self_contained(source)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "cannot be read: No such file"),
        (lambda path: path.write_text("no graph"), "is not an ONNX file"),
        (lambda path: path.write_text(""), "holds no graph"),
        (lambda path: path.with_name("w").unlink(), "in w, which is missing"),
        (lambda path: path.with_name("w").write_text("1"), "in w, which is cut short"),
    ],
)
def test_a_file_that_cannot_be_copied_says_why(source, spoil, words):
    spoil(source)
    with pytest.raises(BadOnnx, match=words):
        self_contained(source)


def test_a_link_brings_no_file_from_elsewhere_into_the_copy(source, tmp_path):
    source.with_name("w").rename(tmp_path / "private")
    source.with_name("w").symlink_to(tmp_path / "private")
    with pytest.raises(BadOnnx, match="not in its folder"):
        self_contained(source)
