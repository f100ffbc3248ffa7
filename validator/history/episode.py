"""One engine's time in service under one version. Pure. Field names are the stored format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from validator.history.usage import Load, Usage
from validator.results import ModelResult, Verdict
from validator.results.incident import Interval

_MOST_EPISODES = 8
_MOST_INTERVALS = 16


@dataclass(frozen=True)
class Episode:
    version: str
    load: Load
    first_seen_at: float
    loaded_at: float | None = None
    is_tensorrt: bool = False
    """If so, a load by another backend is a fallback, and not the engine's."""
    is_served: bool = True
    earlier: Mapping[int, Usage] = field(default_factory=dict)
    """Its earlier loads, by `engine_limit`. Which of them exposed clients depends on what is found later."""
    identified_load: float = 0.0
    """The `seen_at` of the last load that is known to be this engine's."""
    engine_sha256: str | None = None
    result: ModelResult | None = None
    safe_size: int | None = None
    """None until it is found faulty or quarantined by hand. 0 if no size is safe."""
    last_healthy_at: float | None = None
    detected_at: float | None = None
    contained_at: float | None = None
    exposed_again_at: float | None = None
    past_exposures: tuple[Interval, ...] = ()
    """The latest of those that came after its containment, and have ended."""
    dropped_exposures: int = 0
    was_quarantined: bool = False
    ended_at: float | None = None
    most_exposed: int = 0
    """A correction may lower the count, and a counter must not fall."""

    @property
    def is_faulty(self) -> bool:
        return self.result is not None and self.result.verdict.faulty

    @property
    def has_fallback(self) -> bool:
        return self.is_tensorrt and not (self.load.is_tensorrt or self.load.is_splitter)

    @property
    def has_stand_in(self) -> bool:
        return self.load.is_splitter or self.has_fallback

    @property
    def exposes(self) -> bool:
        """Whether a client could get a wrong answer from it now."""
        if self.safe_size is None or self.ended_at or self.has_fallback:
            return False
        return self.is_served and self.is_unsafe(self.load.engine_limit)

    @property
    def by_limit(self) -> dict[int, Usage]:
        current = {} if self.has_fallback else {self.load.engine_limit: self.load.usage}
        return {
            limit: self.earlier.get(limit, Usage()) + current.get(limit, Usage()) for limit in {*self.earlier, *current}
        }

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

    def reloaded(self, load: Load) -> Episode:
        limit, earlier = self.load.engine_limit, dict(self.earlier)
        if not self.has_fallback:
            earlier[limit] = earlier.get(limit, Usage()) + self.load.ended(load.seen_at)
        return replace(self, load=load, earlier=earlier, is_tensorrt=self.is_tensorrt or load.is_tensorrt)

    def less(self, limit: int, probes: Usage) -> Episode:
        """Without the probes of another process, which were taken for clients'."""
        negated = Usage({size: -rows for size, rows in probes.rows.items()}, -probes.further_rows)
        if limit == self.load.engine_limit and not self.has_fallback:
            return replace(self, load=replace(self.load, usage=self.load.usage + negated))
        return replace(self, earlier={**self.earlier, limit: self.earlier.get(limit, Usage()) + negated})

    def judged(self, result: ModelResult, now: float) -> Episode:
        """`result` is the verdict that stands."""
        if result.verdict.faulty:
            has_safe_size = result.verdict is Verdict.BATCH_DIVERGENT and not result.unproven
            safe = (result.safe_batch_size or 0) if has_safe_size else 0
            judged = replace(
                self, result=result, safe_size=safe, detected_at=self.detected_at or result.finished_at or now
            )
            # A cap that turns out too high has contained nothing.
            if self.exposes or not judged.exposes:
                return judged
            return replace(judged, contained_at=None, past_exposures=(), dropped_exposures=0)
        if self.is_faulty:
            return self
        is_right = result.verdict is Verdict.HEALTHY and not result.capped_from
        return replace(self, result=result, last_healthy_at=result.finished_at if is_right else self.last_healthy_at)

    def timed(self, now: float) -> Episode:
        """With the times of its containment brought up to date."""
        if self.safe_size is None:
            return self
        if self.exposes:
            since = self.exposed_again_at or max(now, self.load.seen_at)
            return replace(self, exposed_again_at=self.contained_at and since)
        past = self.past_exposures + ((Interval(self.exposed_again_at, now),) if self.exposed_again_at else ())
        return replace(
            self,
            contained_at=self.contained_at or now,
            exposed_again_at=None,
            past_exposures=past[-_MOST_INTERVALS:],
            dropped_exposures=self.dropped_exposures + len(past[:-_MOST_INTERVALS]),
        )

    def served(self) -> Episode:
        """An absence that no quarantine explains, as while Triton starts, has contained nothing."""
        back = replace(self, is_served=True)
        was_only_away = not (self.is_served or self.was_quarantined or self.past_exposures)
        return replace(back, contained_at=None) if was_only_away and back.exposes else back

    def is_unsafe(self, engine_limit: int) -> bool:
        return not 0 < abs(engine_limit) <= (self.safe_size or 0)


def identified(episode: Episode, sha256: str | None, is_right: bool, now: float) -> tuple[Episode, ...]:
    """The episode or, if its last load is another engine's, the episode's end and the next one."""
    load, known = episode.load, episode.engine_sha256
    is_reloaded = episode.identified_load not in (0, load.seen_at)
    is_other = known != sha256 if known and sha256 else episode.safe_size is None
    is_cleared = is_right and episode.exposes and bool(episode.is_faulty or episode.exposed_again_at)
    if not ((is_reloaded and is_other) or is_cleared):
        return (replace(episode, engine_sha256=known or sha256, identified_load=load.seen_at),)
    fresh = Episode(episode.version, load, load.seen_at, is_tensorrt=episode.is_tensorrt, engine_sha256=sha256)
    fresh = replace(fresh, identified_load=load.seen_at, loaded_at=load.seen_at if is_reloaded else None)
    if not is_reloaded:
        return replace(episode, ended_at=now), fresh
    if (episode.exposed_again_at or 0) >= load.seen_at:  # It was the next engine that came with the full limit.
        episode = replace(episode, exposed_again_at=None)
    unused = Load(max(map(abs, episode.earlier), default=load.limit), episode.is_tensorrt, load.merges, load.seen_at)
    return replace(episode, load=unused, ended_at=load.seen_at).timed(load.seen_at), fresh


def by_interest(episode: Episode) -> tuple[bool, bool, float, int]:
    return episode.is_faulty, episode.safe_size is not None, episode.first_seen_at, int(episode.version or 0)


def bounded(episodes: Sequence[Episode]) -> tuple[Episode, ...]:
    """Those in service, and the latest of the others. No number of sound engines pushes out a faulty one."""
    former = sorted((each for each in episodes if each.ended_at or not each.is_served), key=by_interest)
    return tuple(each for each in episodes if each not in former[:-_MOST_EPISODES])
