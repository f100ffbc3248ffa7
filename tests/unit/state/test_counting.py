"""The arithmetic of telling clients from probes, and the bounds on what is kept."""

from dataclasses import replace

import pytest

from tests.support.incidents import FAULTY, LOAD, ours, ran, seen
from validator.core.results import Verdict
from validator.core.settings import Settings
from validator.state.history.episode import Episode, bounded
from validator.state.history.files import HistoryFiles, histories
from validator.state.history.usage import Usage, cap_impact


@pytest.mark.parametrize(
    ("counters", "sent", "rows", "guessed"),
    [
        (ran(1, 1, 4, 8), ours(), {1: 2, 4: 4, 8: 8}, {}),
        (ran(8, 5, requests=6), ours(8, 1, 1, 1, 1, 1), {}, {}),
        (ran(3, requests=2), ours(2), {3: 1}, {}),
        (ran(1, 3, requests=4), ours(1), {3: 3}, {1: 1}),
        (ran(8, 8, 1), ours(8), {8: 8, 1: 1}, {}),
        (ran(6), ours(2, fate="passed on"), {}, {}),
        (ran(2), ours(2, fate="failed"), {2: 2}, {}),
        (ran(2, failures=1), ours(2, fate="failed"), {}, {}),
    ],
    ids=["clients", "ours merged", "merged with a client", "either batch", "full", "more rows", "refused", "crashed"],
)
def test_our_rows_come_off_the_batches_that_they_ran_in(counters, sent, rows, guessed):
    usage = LOAD.after(counters, sent, 2.0).usage
    assert (dict(usage.rows), dict(usage.unplaced)) == (rows, guessed)


def test_a_probe_that_triton_counts_late_is_still_ours():
    load = replace(LOAD, merges=False).after(ran(4), ours(2), 2.0)
    assert dict(load.after(ran(4, 2), ours(), 2.1).usage.rows) == {4: 4}


def test_a_probe_that_the_cache_answered_takes_nothing_from_later_clients():
    load = LOAD.after(ran(requests=1, hits=1), ours(2), 2.0)
    assert dict(load.after(ran(2, requests=2, hits=1), ours(), 2.1).usage.rows) == {2: 2}


@pytest.mark.parametrize(
    ("counters", "merges", "expected"),
    [
        (ran(4, 4, requests=8), True, (1, 8, "none")),
        (ran(4, 4, requests=5), True, (1.6, 8, "possibly")),
        (ran(4, 4, requests=2), True, (4, 8, "some")),
        (ran(1, 1, 3), False, (1.67, 3, "some")),
        (ran(2, 2), True, (2, 0, "none")),
    ],
)
def test_a_cap_at_2_refuses_large_requests_and_not_merged_ones(counters, merges, expected):
    (callers,) = cap_impact(2, {"m": [replace(LOAD, merges=merges).after(counters, ours(), 2.0)]}).callers
    assert (callers.rows_per_request, callers.rows_above_cap, callers.refusals) == expected


def test_the_pace_leaves_out_a_slow_first_execution():
    cold = replace(ran(1), seconds_by_size={1: 5.0})
    warm = replace(ran(1, 1, 8), seconds_by_size={1: 5.5, 8: 1.0})
    usage = LOAD.after(cold, ours(1), 2.0).after(warm, ours(1, 8), 3.0).usage
    assert (usage.rows_per_second(), usage.rows_per_second(at_most=4)) == ((8, 8.0), (1, 2.0))


def test_rows_under_a_cap_count_once_the_cap_proves_too_high():
    episode = seen(LOAD.after(ran(1, 8), ours(), 2.0)).judged(FAULTY, 3.0)
    episode = episode.reloaded(replace(LOAD, limit=1, seen_at=4.0).after(ran(1, 1), ours(), 4.0))
    assert (episode.exposed_rows, episode.turns) == (8, [4.0])
    episode = episode.judged(replace(FAULTY, verdict=Verdict.WRONG), 5.0)
    assert (episode.exposed_rows, episode.detected_at, episode.turns) == (11, 3.0, [])


def test_neither_reloads_nor_sound_engines_grow_the_record_or_push_out_a_fault():
    episode = seen().judged(FAULTY, 1.0)
    for second in range(1, 101):
        episode = episode.reloaded(replace(LOAD, seen_at=10.0 * second, usage=Usage({2: 2})))
    assert (episode.exposed_rows, list(episode.earlier), len(episode.uncontained.gaps)) == (200, [8], 8)
    assert (len(episode.log), episode.dropped_exposures) == (48, 0)
    sound = [Episode("1", second, ended_at=second + 1) for second in range(2, 100)]
    kept = bounded([replace(episode, ended_at=2.0), *sound])
    assert (len(kept), kept[0].is_faulty, kept[-1]) == (8, True, sound[-1])


def test_a_history_is_read_back_and_a_corrupt_one_is_left_out(tmp_path, caplog):
    episode = seen(LOAD.after(ran(1, 8), ours(), 2.0)).judged(FAULTY, 3.0)
    HistoryFiles(Settings(triton="localhost:1", state_dir=tmp_path)).write("m", [episode], {})
    assert HistoryFiles(Settings(triton="127.0.0.1:1", state_dir=tmp_path)).read("m") == (episode,)
    assert HistoryFiles(Settings(triton="127.0.0.1:2", state_dir=tmp_path)).read("m") == ()
    (path,) = (tmp_path / "history").iterdir()
    path.write_text('{"episodes": 7}')
    assert list(histories(tmp_path, "m")) == []
    assert "cannot be read" in caplog.text


def test_a_history_of_a_newer_format_is_neither_read_nor_overwritten(tmp_path, caplog):
    files = HistoryFiles(Settings(state_dir=tmp_path))
    files.write("m", [seen()], {})
    (path,) = (tmp_path / "history").iterdir()
    path.write_text(newer := path.read_text().replace('"format": 2', '"format": 3'))
    files.write("m", [seen()], {})
    assert (files.read("m"), path.read_text()) == ((), newer)
    assert "from a newer triton-validator" in caplog.text
