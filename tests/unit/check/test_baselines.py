"""Baselines on simulated engines in this process."""

import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from tests.support import graphs
from tests.support.in_process import TOY, check_standin
from tests.support.paths import DATA
from validator.check.record import save_baseline
from validator.core.npz import from_npz, to_npz
from validator.core.results import Verdict
from validator.core.results_json import result_from_json, result_json
from validator.core.strings import string_tensor
from validator.core.tensors import BFLOAT16
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph, toy_onnx
from validator.inputs import source
from validator.inputs.baseline import Row, read_baseline
from validator.state.evidence import had_reference

SOUND = StandIn(TOY)


def off_by(amount, graph=TOY, **fault):
    return StandIn(graph, (Fault("scale", amount, from_size=1, **fault),))


@pytest.fixture
def record(tmp_path):
    """The baseline's path, or None if the engine is refused."""

    def run(standin=SOUND, reference=False, **options):
        kept = {}
        result = check_standin(standin, reference=reference, options={"on_recorded": kept.__setitem__}, **options)
        saved = save_baseline(result, kept.get(("m", "1")), tmp_path / "baselines", {})
        return saved and saved.path

    return run


def against(path, standin=SOUND, reference=False, seed=2, **options):
    return check_standin(standin, reference=reference, options={"baseline": path}, seed=seed, **options)


@pytest.mark.parametrize("from_onnx", [False, True])
@pytest.mark.parametrize(
    ("standin", "verdict", "likeness"),
    [
        (StandIn(TOY, noise=0.01), Verdict.HEALTHY, "same"),
        (off_by(0.03), Verdict.SUSPECT, "in_doubt"),
        (off_by(0.05), Verdict.WRONG, "changed"),
        (StandIn(toy_onnx(seed=1)), Verdict.WRONG, "changed"),
        (StandIn(TOY, (Fault("nan", from_size=1),)), Verdict.WRONG, "changed"),
        (StandIn(TOY, (Fault(),)), Verdict.BATCH_DIVERGENT, "same"),
    ],
)
def test_a_rebuild_is_held_to_the_recorded_answers(record, from_onnx, standin, verdict, likeness):
    result = against(record(reference=from_onnx), standin, require_reference=True)
    assert (result.verdict, result.against_baseline, result.reference.provider) == (verdict, likeness, "baseline")
    assert result_from_json(result_json(result)).baseline_divergence == result.baseline_divergence is not None


def test_it_says_by_how_much_and_how_many_predictions_differ(record):
    path = record()
    assert against(path, off_by(0.3)).baseline_divergence == pytest.approx(0.3, rel=0.01)
    same, other = (against(path, StandIn(toy_onnx(seed=seed))).agreement for seed in (0, 1))
    assert (same.agreed, same.of, other.of) == (8, 8, 8)
    assert other.agreed < 3


def test_the_answers_are_the_onnx_sources_even_if_the_engine_is_wrong(record):
    path = record(off_by(0.3), reference=True)
    assert [against(path, each).verdict for each in (off_by(0.3), SOUND)] == [Verdict.WRONG, Verdict.HEALTHY]


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    "standin",
    [StandIn(TOY, (Fault("nan", from_size=1),)), StandIn(TOY, (Fault(from_size=1, every=2),)), StandIn(graphs.RANDOM)],
    ids=["nan", "unstable", "random"],
)
def test_an_engine_that_is_unstable_or_gives_nan_is_refused(record, standin, reference):
    assert record(standin, reference) is None


def test_single_rows_that_may_be_the_wrong_side_are_not_recorded(record):
    assert record(StandIn(TOY, (Fault(from_size=1, to_size=1),))) is None
    assert record(StandIn(TOY, (Fault(),))).exists()


def test_a_baseline_from_under_a_cap_does_not_prove_that_cap(record):
    wrong_alone = StandIn(TOY, (Fault(from_size=1, to_size=1),))
    path = record(wrong_alone, limit=1)
    assert against(path, wrong_alone).unproven
    assert not had_reference(against(path, wrong_alone, limit=1))


def test_a_baseline_shows_that_single_rows_are_the_wrong_side(record):
    result = against(record(), StandIn(TOY, (Fault(from_size=1, to_size=1),)))
    assert (result.verdict, result.cap) == (Verdict.WRONG, None)


def test_the_tolerance_follows_the_measured_noise(record):
    sensitive = compile_graph("g (float[n, 64] x) => (float[n, 64] y) { z = Mul(x, k) y = Sin(z) }", k=graphs.scalar(9))
    assert against(record(StandIn(sensitive)), StandIn(sensitive, noise=0.06)).verdict is Verdict.HEALTHY
    assert against(record(SOUND), StandIn(TOY, noise=0.06)).verdict is Verdict.WRONG


def test_a_score_that_is_near_zero_in_one_case_is_judged_by_its_size_in_the_others(record):
    def sum_plus(bias):
        sums = "f = Cast<to=1>(x) s = ReduceSum(f, last) z = Mul(s, k) y = Add(z, b)"
        text = f"g (int64[n, length] x) => (float[n, 1] y) {{ {sums} }}"
        return StandIn(compile_graph(text, last=graphs.integers(1), k=graphs.scalar(1e-3), b=graphs.scalar(bias - 0.5)))

    path = record(sum_plus(0))  # Near 0 at length 16, and 4 at length 128.
    assert [against(path, sum_plus(bias)).against_baseline for bias in (0.05, 5)] == ["same", "changed"]


def test_the_error_of_an_engine_that_passed_counts_as_noise(record):
    quantised = StandIn(TOY, noise=0.1)
    assert against(record(quantised, True, model={"precision": "int8"}), quantised).verdict is Verdict.HEALTHY


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    ("graph", "limit"),
    [
        *((getattr(graphs, name), 8) for name in ("SEQUENCE", "LOGARITHM", "MASKED", "TEXT", "ONE_NUMBER")),
        *((make(), 8) for make in (graphs.class_map, graphs.top_k, graphs.detector)),
        (TOY, 0),
        (TOY, 1),
    ],
    ids=range(10),
)
def test_each_kind_of_model_passes_its_own_baseline_with_no_gap(record, graph, limit, reference):
    path = record(StandIn(graph), reference, limit=limit)
    result = against(path, StandIn(graph), limit=limit)
    assert (result.verdict, result.against_baseline, result.baseline_divergence) == (Verdict.HEALTHY, "same", 0)
    assert not [gap for gap in result.gaps if "baseline" in gap.what or "predictions" in gap.what]
    assert against(path, StandIn(graph, (Fault(from_size=1),)), limit=limit).against_baseline == "changed"


def test_a_change_at_one_length_is_found(record):
    path = record(StandIn(graphs.SEQUENCE))
    assert against(path, off_by(0.3, graphs.SEQUENCE, lengths=(37,))).verdict is Verdict.WRONG


def test_what_the_onnx_file_showed_of_the_leading_dimension_is_kept(record):
    tokens = StandIn(graphs.MIXES_ROWS)
    assert against(record(tokens, True, limit=0), tokens, limit=0).verdict is Verdict.HEALTHY


def test_it_costs_no_more_rows_than_a_check_without_one(record):
    assert against(record()).rows_sent <= check_standin(SOUND, reference=False, seed=2).rows_sent


def test_a_release_that_generates_other_probes_raises_no_alarm(record, monkeypatch):
    path = record(standin := StandIn(graphs.SEQUENCE))
    monkeypatch.setattr("validator.inputs.shapes._LENGTHS", {0: (1,), 1: (100, 20)})
    monkeypatch.setattr(source, "_guessed", lambda spec, shape, *rest: rest[-1].random(shape))
    assert against(path, standin).against_baseline == "same"
    assert against(path, off_by(0.3, graphs.SEQUENCE, lengths=(37,))).against_baseline == "changed"


def test_the_users_samples_travel_in_a_private_file(record, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((20, 64), np.float32) + 9 * np.eye(1, 64))
    assert record().stat().st_mode & 0o044
    path = record(model={"samples": tmp_path / "x.npy"})
    assert path.stat().st_mode & 0o777 == 0o600
    (tmp_path / "x.npy").unlink()
    assert against(path, model={"min_agreement": 1}).agreement.of == 20
    result = against(path, off_by(0.3, first_value_above=5))
    assert (result.verdict, ", sample " in result.failing_sample) == (Verdict.WRONG, True)


def test_min_agreement_is_not_met_by_probes(record):
    assert against(record(), model={"min_agreement": 0.5}).verdict is Verdict.INCONCLUSIVE


def test_the_baseline_that_is_replaced_is_kept(record):
    first = record().read_bytes()
    assert record(off_by(0.3)).with_name("baseline.npz.old").read_bytes() == first


def test_a_rebuild_may_narrow_the_types(record):
    narrow = compile_graph("g (float16[n, length] x) => (float16[n, length] y) { y = Tanh(x) }")
    assert against(record(StandIn(graphs.SEQUENCE)), StandIn(narrow)).against_baseline == "same"


@pytest.mark.parametrize(
    "graph",
    [
        toy_onnx(width=32),
        compile_graph("g (float[n, 64] other) => (float[n, 64] y) { y = Tanh(other) }"),
        compile_graph("g (float[n, 64] x) => (float[n, 64] other) { other = Tanh(x) }"),
        compile_graph("g (int32[n, 64] x) => (float[n, 64] y) { y = Cast<to=1>(x) }"),
    ],
    ids=["shape", "input", "output", "type"],
)
@pytest.mark.parametrize("reference", [False, True])
def test_a_baseline_for_other_tensors_gives_no_pass(record, graph, reference):
    result = against(record(), StandIn(graph), reference)
    assert (result.verdict, "is for other tensors" in result.summary) == (Verdict.INCONCLUSIVE, True)


def test_a_baseline_whose_shapes_are_all_refused_gives_no_pass(record):
    path = record(StandIn(graphs.SEQUENCE, length_range=(4, 8)))
    assert against(path, StandIn(graphs.SEQUENCE, length_range=(16, 64))).verdict is Verdict.INCONCLUSIVE


def rewritten(content, change):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return file.getvalue()


def with_index(**fields):
    return lambda whole: rewritten(
        whole, lambda name, part: json.dumps(json.loads(part) | fields) if name == "index.json" else part
    )


def with_pickle(whole):
    np.save(file := io.BytesIO(), np.array([{}], object))
    return rewritten(whole, lambda name, part: file.getvalue() if name == "0.npy" else part)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        *((lambda whole, end=end: whole[:end], "cut short") for end in (0, 3, 4000, -1)),
        (lambda whole: whole[:300] + bytes([whole[300] ^ 1]) + whole[301:], "damaged"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (with_pickle, "damaged"),
        (with_index(cases=[]), "holds no answers"),
        (with_index(outputs={}), "damaged"),
        (with_index(format=2), "from a newer triton-validator"),
    ],
)
def test_a_damaged_baseline_gives_no_pass_and_hides_no_fault(record, spoil, words):
    (path := record()).write_bytes(spoil(path.read_bytes()))
    result = against(path)
    assert (result.verdict, words in result.summary, str(path) in result.summary) == (Verdict.INCONCLUSIVE, True, True)
    assert against(path, StandIn(TOY, (Fault(),))).verdict is Verdict.BATCH_DIVERGENT


def test_cases_past_the_limit_in_bytes_are_left_out_and_named(record, monkeypatch):
    monkeypatch.setattr("validator.check.recording.MOST_BYTES", 10_000)
    path = record(standin := StandIn(graphs.SEQUENCE))
    assert "x [512]" in read_baseline(path).left_out
    assert "x [512] against the baseline" in against(path, standin).unchecked


def test_any_tensor_is_stored_without_a_pickle(tmp_path):
    row = Row({"text": string_tensor([b"a\0", b"", b"\xff,"], (1, 3)), "one": np.array(3)}, {"y": np.ones(2, BFLOAT16)})
    (tmp_path / "row.npz").write_bytes(to_npz(replace(row, source="\udcff"), 1))
    read = from_npz(Row, tmp_path / "row.npz", 1, 10_000)
    assert {name: each.tolist() for name, each in (read.inputs | read.outputs).items()} == {
        "text": [[b"a\0", b"", b"\xff,"]],
        "one": 3,
        "y": [1, 1],
    }
    with np.load(tmp_path / "row.npz", allow_pickle=False) as archive:
        assert archive["2"].dtype == np.float32


def test_format_1_stays_readable():
    results = (against(DATA / "baseline-format-1.npz", each) for each in (SOUND, off_by(0.05)))
    assert [each.against_baseline for each in results] == ["same", "changed"]
