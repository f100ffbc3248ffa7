"""Import an episode that 0.1.0 stored. It kept the times of its containment, and not the loads behind them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from validator.core.results_json import result_from_json
from validator.core.stored import from_plain
from validator.state.history.episode import Episode, Event


def episode_from(fields: Mapping[str, Any]) -> Episode:
    episode = replace(
        from_plain(Episode, {**fields, "result": None, "kept_size": fields["safe_size"]}),
        result=fields["result"] and result_from_json(fields["result"]),
        quarantined_at=fields["first_seen_at"] if fields["was_quarantined"] else None,
    )
    again = (each[side] for each in fields["past_exposures"] for side in ("start", "end"))
    times = (episode.first_seen_at, fields["contained_at"], *again, fields["exposed_again_at"])
    *past, last = from_plain(list[float], list(filter(None, times)))
    for turn, at in enumerate(past):
        contained = Event(at, "engine", episode.safe_size) if episode.safe_size else Event(at, "fallback")
        episode = episode.logged(contained if turn % 2 else Event(at, "engine"))
    is_replaced = episode.ended_at == episode.load.seen_at
    return episode.served(last) if fields["is_served"] and not is_replaced else episode.logged(Event(last, "nothing"))
