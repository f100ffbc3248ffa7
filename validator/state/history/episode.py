"""One engine's time in service under one version. Pure. Field names are the stored format.

An episode holds what was seen. Its safe size, its containment and its counts are derived, so a later verdict that
changes them has nothing to correct.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from validator.core.results import ModelResult, Verdict
from validator.state.history.usage import Load, Usage

_MOST_EPISODES = 8
_MOST_EVENTS = 48
_NO_LOAD = Load(0, False, False, 0.0)


@dataclass(frozen=True)
class Event:
    """What Triton served under the engine's name from then on."""

    at: float
    serves: Literal["engine", "fallback", "nothing"]
    limit: int = 0
    """The load's `engine_limit`."""


@dataclass(frozen=True)
class Episode:
    version: str
    first_seen_at: float
    loaded_at: float | None = None
    log: tuple[Event, ...] = ()
    dropped_exposures: int = 0
    """Those that the log no longer has."""
    load: Load = _NO_LOAD
    """The latest, unless that turned out to be the next engine's."""
    earlier: Mapping[int, Usage] = field(default_factory=dict)
    """Its earlier loads, by `engine_limit`."""
    is_tensorrt: bool = False
    """If so, a load by another backend is a fallback, and not the engine's."""
    identified_load: float = 0.0
    """The `seen_at` of the last load that is known to be this engine's."""
    engine_sha256: str | None = None
    result: ModelResult | None = None
    last_healthy_at: float | None = None
    detected_at: float | None = None
    quarantined_at: float | None = None
    kept_size: int | None = None
    """By a quarantine by hand, with no fault on record."""
    ended_at: float | None = None
    most_exposed: int = 0
    """Another process's probes may come off the count, and a counter must not fall."""
    demands: str = ""
    """Those of the engine's own latest load."""
    healthy_under: tuple[str, int] = ("", 0)
    """The demands and the batch limit at `last_healthy_at`."""

    def reloaded(self, load: Load) -> Episode:
        earlier = self._plus(self.load.ended(load.seen_at))
        episode = replace(self, load=load, earlier=earlier, is_tensorrt=self.is_tensorrt or load.is_tensorrt)
        return replace(episode, demands=load.demands or self.demands).served(load.seen_at)

    def served(self, at: float) -> Episode:
        return self.logged(Event(at, "fallback" if self.has_fallback else "engine", self.load.engine_limit))

    def logged(self, event: Event) -> Episode:
        """A full log loses the oldest event that its timeline can do without, or else the oldest exposure."""
        episode = replace(self, log=(*self.log, event))
        if len(log := episode.log) <= _MOST_EVENTS:
            return episode
        turns, shorter = episode.turns, (replace(self, log=log[:n] + log[n + 1 :]) for n in range(_MOST_EVENTS))
        lossy = replace(self, log=log[:2] + log[4:], dropped_exposures=self.dropped_exposures + 1)
        return next((each for each in shorter if each.turns == turns), lossy)

    def judged(self, result: ModelResult, now: float) -> Episode:
        """`result` is the verdict that stands."""
        if result.verdict.faulty:
            return replace(self, result=result, detected_at=self.detected_at or result.finished_at or now)
        if self.is_faulty:
            return self
        if result.verdict is not Verdict.HEALTHY or result.capped_from:
            return replace(self, result=result)
        under = self.demands, result.max_batch_size or 0
        return replace(self, result=result, last_healthy_at=result.finished_at, healthy_under=under)

    def less(self, probes: Mapping[int, Usage]) -> Episode:
        """Without the probes of another process, by `engine_limit`, which were taken for clients'."""
        load, earlier = self.load, dict(self.earlier)
        for limit, usage in probes.items():
            if limit == load.engine_limit and not self.has_fallback:
                load = replace(load, usage=load.usage - usage)
            else:
                earlier[limit] = earlier.get(limit, Usage()) - usage
        return replace(self, load=load, earlier=earlier)

    @property
    def is_faulty(self) -> bool:
        return self.result is not None and self.result.verdict.faulty

    @property
    def is_trusted(self) -> bool:
        """It was seen healthy, and nothing has come up against it since."""
        is_in_doubt = self.result is not None and self.result.verdict is Verdict.SUSPECT
        return self.last_healthy_at is not None and self.safe_size is None and not is_in_doubt

    @property
    def safe_size(self) -> int | None:
        """None until it is found faulty or quarantined by hand. 0 if no size is safe."""
        if not (self.result and self.is_faulty):
            return self.kept_size
        has_safe_size = self.result.verdict is Verdict.BATCH_DIVERGENT and not self.result.unproven
        return (self.result.safe_batch_size or 0) if has_safe_size else 0

    def is_unsafe(self, engine_limit: int) -> bool:
        return not 0 < abs(engine_limit) <= (self.safe_size or 0)

    @property
    def turns(self) -> list[float]:
        """When it was contained, exposed again, contained again and so on, since it came under suspicion."""
        since = min(self.detected_at or math.inf, self.quarantined_at or math.inf)
        turns: list[float] = []
        for event, until in zip(self.log, [*(each.at for each in self.log[1:]), math.inf], strict=False):
            # An absence that no quarantine explains, as while Triton starts, has contained nothing.
            was_only_away = event.serves == "nothing" and until < (self.quarantined_at or math.inf)
            is_contained = len(turns) % 2 == 1
            if until > since and not was_only_away and self._exposed_by(event) == is_contained:
                turns.append(max(event.at, since))
        return turns

    @property
    def is_served(self) -> bool:
        return not self.log or self.log[-1].serves != "nothing"

    @property
    def exposes(self) -> bool:
        """Whether a client could get a wrong answer from it now."""
        return self.safe_size is not None and not self.ended_at and any(map(self._exposed_by, self.log[-1:]))

    @property
    def has_fallback(self) -> bool:
        return self.is_tensorrt and not (self.load.is_tensorrt or self.load.is_splitter)

    @property
    def has_stand_in(self) -> bool:
        return self.load.is_splitter or self.has_fallback

    @property
    def by_limit(self) -> Mapping[int, Usage]:
        """Empty if nobody has read its statistics."""
        return self._plus(self.load.usage)

    @property
    def uncontained(self) -> Usage:
        """Of the loads that allowed a size not known right."""
        return sum((usage for limit, usage in sorted(self.by_limit.items()) if self.is_unsafe(limit)), Usage())

    @property
    def split_rows(self) -> int:
        """Those of `uncontained` that went through a splitter."""
        return sum(usage.rows_above(0) for limit, usage in self.by_limit.items() if limit < 0 and self.is_unsafe(limit))

    @property
    def exposed_rows(self) -> int | None:
        """None where statistics cannot tell: a pipeline's members batch for themselves, and a limit of 0 hides rows."""
        hides_batches = self.result and self.result.verdict is Verdict.BATCH_DIVERGENT and 0 in self.by_limit
        if self.safe_size is None or hides_batches or (self.result and self.result.is_pipeline):
            return None
        return None if self.safe_size and self.split_rows else self.uncontained.rows_above(self.safe_size)

    def _exposed_by(self, event: Event) -> bool:
        return event.serves == "engine" and self.is_unsafe(event.limit)

    def _plus(self, latest: Usage) -> Mapping[int, Usage]:
        if self.has_fallback or not self.load.seen_at:
            return self.earlier
        return {**self.earlier, self.load.engine_limit: self.earlier.get(self.load.engine_limit, Usage()) + latest}


def identified(episode: Episode, sha256: str | None, is_right: bool, now: float) -> tuple[Episode, ...]:
    """The episode or, if its last load is another engine's, the episode's end and the next one."""
    load, known = episode.load, episode.engine_sha256
    is_reloaded = episode.identified_load not in (0, load.seen_at)
    is_other = known != sha256 if known and sha256 else episode.safe_size is None
    is_cleared = is_right and episode.exposes and bool(episode.is_faulty or episode.turns)
    if not ((is_reloaded and is_other) or is_cleared):
        return (replace(episode, engine_sha256=known or sha256, identified_load=load.seen_at),)
    fresh = Episode(episode.version, load.seen_at, is_tensorrt=episode.is_tensorrt, engine_sha256=sha256).reloaded(load)
    fresh = replace(fresh, identified_load=load.seen_at, loaded_at=load.seen_at if is_reloaded else None)
    if not is_reloaded:
        return replace(episode, ended_at=now), fresh
    own = (*(each for each in episode.log if each.at < load.seen_at), Event(load.seen_at, "nothing"))
    return replace(episode, log=own, load=_NO_LOAD, ended_at=load.seen_at), fresh


def by_interest(episode: Episode) -> tuple[bool, bool, float, int]:
    return episode.is_faulty, episode.safe_size is not None, episode.first_seen_at, int(episode.version or 0)


def bounded(episodes: Sequence[Episode]) -> tuple[Episode, ...]:
    """Those in service, and the latest of the others. No number of sound engines pushes out a faulty one."""
    former = sorted((each for each in episodes if each.ended_at or not each.is_served), key=by_interest)
    return tuple(each for each in episodes if each not in former[:-_MOST_EPISODES])
