"""What the page says for a given record and state. No Triton."""

import json
from dataclasses import replace

import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.support.incidents import FAULTY, LOAD, incident, ours, ran, seen
from tests.support.quarantine import command, engine_record
from validator.core.results import GapKind, Verdict
from validator.core.settings import Settings
from validator.quarantine.rules.policy import released
from validator.repository.config.splitting import piece_size
from validator.state import codec
from validator.state.history.episode import Event, identified
from validator.state.history.files import HistoryFiles, histories
from validator.state.record import Applied, Desired, Key, Mitigation, Quarantine, State, Status
from validator.state.store import Store, timestamp

KEY = Key("m", "", "127.0.0.1:1")
WRONG = replace(FAULTY, verdict=Verdict.WRONG, safe_batch_size=None)
HEALTHY = replace(FAULTY, verdict=Verdict.HEALTHY)


def found(result=FAULTY):
    return seen(LOAD.after(ran(1, 8), ours(), 2.0)).judged(result, 3.0)


def load(at, *sizes, limit=8, pieces=0):
    fresh = replace(LOAD, seen_at=at, limit=limit, is_tensorrt=not pieces, is_splitter=bool(pieces), piece_size=pieces)
    return fresh.after(ran(*sizes), ours(), at)


def then(episode, *loads):
    """With no traffic at the reloads, so that they leave no gaps."""
    for each in loads:
        episode = replace(episode, load=replace(episode.load, read_at=each.seen_at)).reloaded(each)
    return episode


def held(action, limit=1):
    mitigation = Mitigation(action, limit)
    return Quarantine(KEY, Desired(mitigation, "why", 3.5), Applied(mitigation), Status("served", ensembles=("outer",)))


@pytest.fixture
def tell(tmp_path):
    def tell(episode, record=None, result=FAULTY):
        engines = (engine_record(KEY, result, 3.0),) if result.verdict.faulty else ()
        state = State(quarantines=(record,) if record else (), engines=engines)
        (tmp_path / "state.json").write_bytes(codec.encode(state))
        if episode:
            HistoryFiles(Settings(triton=KEY.triton, state_dir=tmp_path)).write("m", [episode], {})
        text = command("incident", "m", "--state-dir", tmp_path, "--html", tmp_path / "page.html")[1]
        return incident(tmp_path) | {"text": text, "html": (tmp_path / "page.html").read_text()}

    return tell


def pick(page, keys):
    return tuple(page[key] for key in keys.split())


@pytest.mark.parametrize(
    ("result", "pieces", "expected"),
    [
        (FAULTY, 1, ("contained", 4.0, 9, 8, True)),
        (FAULTY, 2, ("exposed", None, 14, None, False)),
        (WRONG, 1, ("exposed", None, 14, 14, True)),
    ],
)
def test_a_split_contains_only_within_the_safe_size(tell, result, pieces, expected):
    page = tell(then(found(result), load(4.0, 1, 4, pieces=pieces)), held("split", pieces), result)
    assert pick(page, "state contained_at client_rows exposed_rows exact") == expected
    assert ("not enough for this fault" in page["text"]) == (page["state"] == "exposed")
    assert ("--action fallback" in page["text"]) == (result is WRONG)


def test_the_piece_size_is_read_from_the_splitter():
    config = ModelConfig(max_batch_size=8)
    assert piece_size(config) == 8
    config.parameters["triton_validator_limit"].string_value = "3"
    assert piece_size(config) == 3


def test_rows_under_an_earlier_split_count_once_the_engine_proves_wrong():
    episode = then(found(), load(4.0, 4, pieces=1), load(5.0, 2, pieces=1)).judged(WRONG, 6.0)
    assert (episode.exposed_rows, episode.turns) == (15, [])
    assert episode.less({episode.load.engine_limit: load(0, 2).usage}).exposed_rows == 13


@pytest.mark.parametrize(
    ("action", "result", "state"),
    [("split", WRONG, "exposed"), ("cap", WRONG, "exposed"), ("fallback", WRONG, "contained")],
)
def test_with_no_record_the_mitigation_must_fit_the_fault(tell, action, result, state):
    page = tell(None, held(action), replace(result, finished_at=50.0))
    assert pick(page, "state detected_at client_rows partial exact") == (state, 3.0, None, True, False)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_record_that_begins_after_the_containment_gives_no_counts_and_no_times_of_its_own(tell, by_hand):
    episode = seen(load(100.0, 1, limit=1), loaded_at=100.0)
    episode = replace(episode, kept_size=1, quarantined_at=101.0) if by_hand else episode.judged(FAULTY, 101.0)
    page = tell(episode, held("cap"), HEALTHY if by_hand else FAULTY)
    assert pick(page, "state detected_at partial exact") == ("contained", None if by_hand else 3.0, True, False)
    assert pick(page, "loaded_at first_seen_at contained_at client_rows exposed_rows") == (None,) * 5
    assert "Earlier rows are not counted" in page["text"]


def test_a_record_that_begins_after_the_finding_gives_lower_bounds(tell):
    episode = seen(load(100.0, 1, 8)).judged(FAULTY, 101.0)
    page = tell(then(episode, load(110.0, limit=1)), held("cap").with_desired(since=109.0))
    assert pick(page, "detected_at contained_at exposed_rows exact") == (3.0, 110.0, 8, False)
    assert "at least 8" in page["text"]


def test_each_exposure_stays_on_the_timeline(tell):
    page = tell(then(found(), load(4.0, limit=1), load(10.0), load(17.0, limit=1), load(20.0)), held("cap"))
    assert page["exposed_again"] == [{"start": 10.0, "end": 17.0}, {"start": 20.0, "end": None}]
    for words in ("1970-01-01T00:00:10Z to 1970-01-01T00:00:17Z, for 7.0 s", "since 1970-01-01T00:00:20Z"):
        assert words in page["text"]
        assert words in page["html"]


def test_an_exposure_that_began_unwatched_says_how_early_it_may_have(tell):
    capped = then(found(), load(4.0, limit=1))
    caveat = "seen at 1970-01-01T00:01:00Z may have begun as early as our reading at 1970-01-01T00:00:04Z"
    assert caveat in tell(capped.reloaded(load(60.0, 8)), held("cap"))["text"]
    for episode in (then(capped, load(60.0, 8)), capped.reloaded(load(60.0, limit=1))):
        assert "may have begun" not in tell(episode, held("cap"))["text"]


@pytest.mark.parametrize("exposures", [20, 200])
def test_only_the_latest_exposures_are_kept(tell, exposures):
    episode = then(found(), *(load(10.0 + n, limit=8 if n % 2 else 1) for n in range(2 * exposures + 1)))
    page = tell(episode, held("cap"))
    latest = [{"start": 9.0 + 2 * n, "end": 10.0 + 2 * n} for n in range(exposures - 15, exposures + 1)]
    assert (page["contained_at"], page["exposed_again"], len(episode.log) <= 48) == (10.0, latest, True)
    assert f"leaves out the {exposures - 16} earliest" in page["text"]


def test_restarts_under_a_cap_push_no_exposure_out_of_the_log():
    episode = then(found(), load(4.0, limit=1), load(5.0), *(load(6.0 + n, limit=1) for n in range(200)))
    assert (episode.turns, episode.dropped_exposures) == ([4.0, 5.0, 6.0], 0)


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_cap_contains_nothing_until_the_check_is_finished(tell, is_counted):
    unfinished = FAULTY.leaving("other inputs", "the cap could not wait", GapKind.OPEN)
    episode = then(found(unfinished), load(4.0, 1, limit=1))
    page = tell(episode if is_counted else None, held("cap"), unfinished)
    assert pick(page, "state contained_at exposed_rows") == ("exposed", None, 8 if is_counted else None)
    assert "left some cases for later" in page["text"]
    assert pick(tell(episode.judged(FAULTY, 9.0), held("cap")), "state contained_at") == ("contained", 4.0)
    fallen = then(episode, replace(load(5.0), is_tensorrt=False))
    assert tell(fallen, held("fallback"), unfinished)["state"] == "contained"


@pytest.mark.parametrize(("loads", "expected"), [([20.0], [4.0]), ([10.0, 20.0], [4.0, 10.0, 20.0])])
def test_the_load_of_the_next_engine_is_no_exposure(loads, expected):
    episode = replace(found(), engine_sha256="old", identified_load=1.0)
    ended, _ = identified(then(episode, load(4.0, limit=1), *map(load, loads)), "new", True, 21.0)
    assert ended.turns == expected


@pytest.mark.parametrize(("quarantined_at", "expected"), [(3.5, [4.0, 9.0]), (None, []), (10.0, [])])
def test_an_unload_was_a_containment_and_a_restart_was_not(quarantined_at, expected):
    episode = replace(found(), quarantined_at=quarantined_at).logged(Event(4.0, "nothing")).served(9.0)
    assert episode.turns == expected


@pytest.mark.parametrize("action", ["cap", "split", "fallback", "unload"])
def test_a_forced_release_that_no_reading_shows_is_not_called_contained(tell, action):
    episode = {
        "cap": then(found(), load(4.0, limit=1)),
        "split": then(found(), load(4.0, pieces=1)),
        "fallback": then(found(), replace(load(4.0), is_tensorrt=False)),
        "unload": found().logged(Event(4.0, "nothing")),
    }[action]
    assert pick(tell(episode, held(action)), "state exact") == ("contained", True)
    record = held(action).with_desired(phase="forced").with_applied(mitigation=None, changed_at=9.0)
    page = tell(episode, record.with_status(effect="pending"))
    assert pick(page, "state quarantine exposed_again_at exact") == ("exposed", "released by force", 9.0, False)
    assert "at least 8" in page["text"]


@pytest.mark.parametrize(
    ("when", "record", "finding", "expected"),
    [
        (timestamp(9), None, HEALTHY, ("over", 9.0)),
        (timestamp(9), released(held("cap")), HEALTHY, ("over", 9.0)),
        (timestamp(9), None, FAULTY, ("contained", None)),
        (timestamp(9), held("cap"), HEALTHY, ("contained", None)),
        (timestamp(2), None, HEALTHY, ("contained", None)),
        ("damaged", None, HEALTHY, ("contained", None)),
    ],
)
def test_forgetting_needs_no_reading_and_ends_only_what_came_before(tell, tmp_path, when, record, finding, expected):
    Store(tmp_path).audit({"when": when, "model": "m", "what": "forget its findings", "why": "by hand", "diff": ""})
    assert pick(tell(then(found(), load(4.0, limit=1)), record, finding), "state ended_at") == expected


def test_a_count_that_may_still_grow_says_when_it_was_read(tell):
    caveat = "Rows since our last reading, at 1970-01-01T00:00:04Z, are not counted yet."
    assert caveat in tell(then(found(), load(4.0, 8)))["unknown"]
    assert caveat not in tell(then(found(), load(4.0, limit=1)), held("cap"))["unknown"]


def test_the_cost_names_no_mitigation_that_is_not_in_force(tell):
    episode = then(found(), load(4.0, 1, 8, pieces=1))
    assert "for the split at 1" in tell(episode, held("split"))["text"]
    page = tell(replace(episode, ended_at=5.0))
    assert (page["cost"]["action"], page["cost"]["throughput_lost"]) == (None, pytest.approx(1 - 50 / (8 / 0.09)))
    assert "if a cap or a split keeps it to 1" in page["text"]


def test_for_an_ensemble_it_names_the_member(tell, tmp_path):
    tell(None, held("cap"))
    code, text = command("incident", "outer", "--state-dir", tmp_path)
    assert (code, "quarantined beneath it: m" in text) == (1, True)
    HistoryFiles(Settings(triton=KEY.triton, state_dir=tmp_path)).write("outer", [seen()], {})
    assert incident(tmp_path, "outer")["next_step"].endswith(" m")


@pytest.mark.parametrize(
    "damage",
    [
        {"version": "x"},
        {"version": "²"},
        {"detected_at": 1e18},
        {"log": [{"at": -1e18, "serves": "engine"}]},
        {"first_seen_at": float("nan")},
        {"earlier": {"8": {"gaps": [{"start": 1, "end": 10**400}]}}},
        {"earlier": {"8": {"rows": {"8": 10**400}}}},
        {"earlier": {"8": {"seconds_per_row": {"8": float("inf")}}}},
    ],
    ids=lambda damage: str(damage)[:40],
)
def test_valid_json_with_impossible_values_is_a_damaged_file(tell, tmp_path, damage):
    tell(found())
    (path,) = (tmp_path / "history").iterdir()
    history = json.loads(path.read_text())
    history["episodes"][0] |= damage
    path.write_text(json.dumps(history))
    assert list(histories(tmp_path, "m")) == []
    assert command("incident", "m", "--state-dir", tmp_path)[0] == 0


@pytest.mark.parametrize(("found_at", "words"), [(3.0, "1.0 s after it was found"), (9.0, "5.0 s before it was found")])
def test_a_quarantine_by_hand_may_contain_a_fault_before_it_is_found(tell, found_at, words):
    episode = replace(then(found(), load(4.0, 1, limit=1)), quarantined_at=3.5, detected_at=found_at)
    assert words in tell(episode, held("cap"))["text"]
