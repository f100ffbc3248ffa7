"""The terms that each kind of output gets, and what they count."""

import numpy as np
import pytest

from validator.check.arithmetic.agreement import choose_terms
from validator.core.settings import ModelSettings

SAMPLES = 6


def normal(*shape):
    return np.random.default_rng(0).standard_normal((SAMPLES, *shape)).astype(np.float32)


def rows(outputs):
    return [dict(zip(outputs, values, strict=True)) for values in zip(*outputs.values(), strict=True)]


def counted(expected, actual=None, **settings):
    """`actual` has the outputs that differ."""
    wanted, found = rows(expected), rows({**expected, **(actual or {})})
    terms = choose_terms(wanted, ModelSettings.model_validate({"outputs": settings}))
    marks = [dict(enumerate(map(term.mark, found, wanted))) for term in terms]
    counts = [term.count(each, 1) for term, each in zip(terms, marks, strict=True)]
    for term, each, count in zip(terms, marks, counts, strict=True):
        assert {sample for sample in each if term.differs(sample, each)} == set(count.differing)
    return [(term.kind, count.agreed, count.of) for term, count in zip(terms, counts, strict=True)]


def changed(values, where, to):
    values = values.copy()
    values[where] = to
    return values


def detections():
    boxes = np.random.default_rng(0).uniform(0, 640, (SAMPLES, 10, 4)).astype(np.float32)
    return {"num_dets": np.full((SAMPLES, 1), 4, np.int32), "det_boxes": boxes, "det_scores": abs(normal(10))}


@pytest.mark.parametrize(
    ("name", "values", "kind", "of"),
    [
        ("y", normal(1000), "top1", 6),
        ("y", normal(10, 1, 1), "top1", 6),
        ("logits", normal(128), "top1", 6),
        ("logits", normal(12, 9), "top1", 72),
        ("y", normal(1).argsort(axis=0), "top1", 6),
        ("y", normal(50).argsort()[:, :5], "top1", 6),
        ("y", normal(384), "cosine", 6),
        ("embedding", normal(100), "cosine", 6),
        ("y", normal(20) / np.linalg.norm(normal(20), axis=1, keepdims=True), "cosine", 6),
        ("y", normal(12, 384), "cosine", 6),
        ("y", normal(3, 16, 16), "cosine", 6),
        ("y", (40 * normal(3, 16, 16) + 128).clip(0, 255).astype(np.uint8), "cosine", 6),
        ("logits", normal(1), "rank", 15),
        ("y", normal(21, 16, 16), "pixels", 6 * 256),
        ("y", normal(16, 16, 5), "pixels", 6 * 256),
        ("mask", normal(1, 16, 16), "pixels", 6 * 256),
        ("y", normal(16, 16, 5).argmax(-1), "pixels", 6 * 256),
        ("y", normal(30, 5).argmax(-1), "labels", 6),
    ],
)
def test_the_guess_follows_the_kind_of_output(name, values, kind, of):
    assert counted({name: values}) == [(kind, of, of)]


@pytest.mark.parametrize("kind", ["top1", "cosine", "rank", "pixels", "detections", "labels"])
@pytest.mark.parametrize("shape", [(1,), (10,), (12, 6), (2, 3, 8, 8)])
def test_any_kind_can_be_set_for_any_output_and_nan_never_agrees(kind, shape):
    values = normal(*shape)
    ((chosen, agreed, of),) = counted({"y": values}, y={"agreement": kind})
    assert (chosen, agreed) == (kind, of)
    assert counted({"y": values}, {"y": values * np.nan}, y={"agreement": kind}) == [(kind, 0, of)]


def test_outputs_can_be_left_out():
    outputs = {"a": normal(10), "b": normal(10), "bytes": np.full((SAMPLES, 1), -1, np.int32)}
    assert counted(outputs, a={"agreement": "none"}, b={"ignore": True}) == []


@pytest.mark.parametrize("shape", [(10,), (10, 1, 1)])
def test_top1_ignores_an_offset_and_sees_another_winner(shape):
    logits = normal(*shape)
    assert counted({"y": logits}, {"y": changed(logits + 5, (0, logits[0].argmin()), 99)}) == [("top1", 5, 6)]


def test_top1_leaves_out_padded_positions():
    assert counted({"logits": changed(normal(12, 9), np.s_[:, 10:], 0)}) == [("top1", 60, 60)]


def test_top_k_is_judged_by_its_first_id():
    ids, scores = normal(50).argsort()[:, :5], -np.sort(-normal(5))
    swapped = changed(ids, np.s_[:2, :2], ids[:2, 1::-1])
    assert counted({"scores": scores, "ids": ids}, {"ids": swapped}) == [("top1", 4, 6)]
    assert counted({"scores": scores, "ids": ids}, {"ids": swapped}, ids={"agreement": "rank"}) == [("rank", 58, 60)]


def test_cosine_ignores_length_and_sees_a_turn():
    vectors = normal(384)
    assert counted({"y": vectors}, {"y": changed(3 * vectors, np.s_[0, :40], 0)}) == [("cosine", 5, 6)]


def test_rank_counts_pairs_of_samples():
    scores = np.arange(SAMPLES, dtype=np.float32)[:, None] / 10 - 8.05
    assert counted({"y": scores}, {"y": changed(scores + 1, 0, -6.8)}) == [("rank", 13, 15)]


def test_pixels_count_classes():
    logits = changed(normal(21, 16, 16), np.s_[:, 0], -9)
    assert counted({"y": logits}, {"y": changed(logits, np.s_[0, 0, :2], 9)}) == [("pixels", 1536 - 32, 1536)]


def test_detections_match_in_any_order_and_lost_or_new_ones_count():
    right = detections()
    order = [3, 2, 1, 0, *range(4, 10)]
    assert counted(right, {name: right[name][:, order] for name in ("det_boxes", "det_scores")}) == [
        ("detections", 24, 24)
    ]
    assert counted(right, {"num_dets": changed(right["num_dets"], np.s_[:2, 0], (1, 6))}) == [("detections", 21, 26)]


def test_a_raw_head_counts_its_confident_candidates():
    head = np.concatenate([100 + 20 * normal(4, 200), np.full((SAMPLES, 3, 200), 0.01, np.float32)], axis=1)
    head[:, 5, :2] = 0.9, 0.26
    actual = changed(changed(head, np.s_[:, 5, 1], 0.24), np.s_[0, 0, 0], 400)
    assert counted({"y": head}, {"y": actual}) == [("detections", 11, 12)]
