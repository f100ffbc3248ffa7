"""Timelines that 0.1.0 could store, and that its fixture in tests/data does not have."""

import json
from dataclasses import replace

import pytest

from tests.support.paths import DATA
from validator.core.results import Verdict
from validator.state.history.format_1 import episode_from

HISTORIES = DATA / "release-0.1.0/state/history"
CAPPED = next(
    history["episodes"][0] | {"first_seen_at": 1.0, "detected_at": 2.0, "contained_at": 3.0}
    for history in (json.loads(path.read_text()) for path in HISTORIES.iterdir())
    if history["key"]["model"] == "capped"
)
EXPOSURES = {"past_exposures": [{"start": 4.0, "end": 5.0}], "dropped_exposures": 7}
UNCAPPED = {"load": CAPPED["load"] | {"limit": 8}}


@pytest.mark.parametrize(
    ("fields", "turns", "exposes"),
    [
        (EXPOSURES, [3.0, 4.0, 5.0], False),
        (EXPOSURES | UNCAPPED | {"exposed_again_at": 6.0}, [3.0, 4.0, 5.0, 6.0], True),
        (EXPOSURES | UNCAPPED | {"exposed_again_at": 6.0, "ended_at": 7.0}, [3.0, 4.0, 5.0, 6.0], False),
        (EXPOSURES | UNCAPPED | {"is_served": False, "safe_size": 0, "result": None}, [3.0, 4.0, 5.0], False),
        ({"result": None, "detected_at": None}, [3.0], False),
    ],
    ids=["capped again", "released", "cleared", "unloaded by hand", "capped by hand"],
)
def test_its_times_come_out_as_they_were_stored(fields, turns, exposes):
    stored = CAPPED | fields
    episode = episode_from(stored)
    assert (episode.turns, episode.exposes) == (turns, exposes)
    for key in ("safe_size", "is_served", "dropped_exposures", "most_exposed"):
        assert getattr(episode, key) == stored[key]


def test_its_caps_contained_nothing_once_the_engine_proves_wrong():
    episode = episode_from(CAPPED | EXPOSURES)
    assert episode.judged(replace(episode.result, verdict=Verdict.WRONG), 9.0).turns == []
