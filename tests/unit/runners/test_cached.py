import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import numpy as np
import onnx
import pytest

from tests.support.in_process import TOY
from validator.core.errors import InferenceError, ReferenceUnusable
from validator.core.settings import Settings
from validator.demo.toy_model import compile_graph
from validator.runners.cached import AnswerCache, CachedReference

X = {"x": np.ones((1, 64), np.float32)}


def opened(path, cache):
    return closing(CachedReference(path, Settings(reference_provider="cpu"), cache))


def test_a_second_check_needs_no_child_until_the_external_weights_change(tmp_path):
    onnx.save(onnx.load_from_string(TOY), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    cache = AnswerCache(2**20)

    def check():
        with opened(tmp_path / "m.onnx", cache) as reference:
            with pytest.raises(InferenceError, match="invalid dimensions") as refusal:
                reference.infer({"x": np.ones((1, 3), np.float32)})
            said = reference.infer(X).outputs["y"].tolist(), reference.signature, reference.info, str(refusal.value)
            return said, reference._children.get(False)

    first, child = check()
    assert child._process.poll() is not None
    assert check() == (first, None)
    (tmp_path / "weights").write_bytes(bytes(64 * 64 * 4))
    assert check()[0][0] == [[0] * 64]


def test_a_second_ask_in_one_check_really_runs(tmp_path):
    (tmp_path / "m.onnx").write_bytes(
        compile_graph("g (float[n, 64] x) => (float[n, 64] y) { y = RandomNormalLike(x) }")
    )
    with opened(tmp_path / "m.onnx", AnswerCache(2**20)) as reference:
        assert not np.array_equal(reference.infer(X).outputs["y"], reference.infer(X).outputs["y"])


def test_answers_that_do_not_all_fit_take_no_room():
    cache = AnswerCache(1000)
    for key in (b"a", b"b", b"c", b"d"):
        cache.add(key, X)
        assert cache.size <= 1000
    assert (cache.size, cache.get(b"a"), cache.get(b"d")) == (0, None, None)


def test_the_signature_comes_before_the_session_which_may_still_fail(tmp_path):
    (tmp_path / "m.onnx").write_bytes(compile_graph("g (float[n, 64] x) => (float[n, 64] y) { y = NoSuchOp(x) }"))
    with opened(tmp_path / "m.onnx", AnswerCache()) as reference:
        assert [spec.name for spec in reference.signature.inputs] == ["x"]
        for use in (lambda: reference.infer(X), lambda: reference.info, lambda: reference._live().signature):
            with pytest.raises(ReferenceUnusable, match=r"ONNX Runtime cannot load .*m\.onnx: .*NoSuchOp"):
                use()


def test_closing_ends_a_wait_in_another_thread_and_starts_no_other_child(tmp_path):
    (tmp_path / "m.onnx").write_bytes(TOY)
    with ThreadPoolExecutor(1) as thread, opened(tmp_path / "m.onnx", AnswerCache()) as reference:
        os.kill(reference._live()._process.pid, signal.SIGSTOP)
        waiting = thread.submit(reference.infer, X)
        assert not wait([waiting], 0.1).done
    assert isinstance(waiting.exception(), ReferenceUnusable)
    with pytest.raises(ReferenceUnusable):
        reference.infer(X)
