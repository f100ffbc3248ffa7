"""Put one engine's story together from its history, the state and the audit log. No server is asked."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from validator.core.advice import quarantine_command
from validator.core.impact import Callers
from validator.core.incident import Command, Cost, Incident, Interval, Pace
from validator.core.paths import shown, url_of
from validator.core.results import GapKind
from validator.repository.files import where_it_lies
from validator.state.evidence import record_for
from validator.state.history.episode import Episode, Event, by_interest
from validator.state.history.files import histories, same_triton
from validator.state.history.usage import Usage, callers_of
from validator.state.record import LIMITING, EngineRecord, Key, Quarantine, State
from validator.state.status import belonging_to, status_of
from validator.state.store import FORGET, Store, timestamp

_MOST_CHANGES = 40
_MOST_EXPOSURES = 16
_RELEASE_SECONDS = 3
"""The audit log has whole seconds, and the load of a release may be read a look later."""


def find_incident(state_dir: Path, model: str, triton: str | None, version: str | None) -> Incident | None:
    """About the latest engine that was found faulty or, failing that, quarantined, or else seen at all."""
    store = Store(state_dir)
    state = store.read()
    known = [(history.key, each) for history in histories(state_dir, model) for each in history.episodes]
    known += _without_history(state, model, [episode for _, episode in known])
    wanted = [
        (key, episode)
        for key, episode in known
        if version in (None, episode.version) and same_triton(triton or key.triton) == same_triton(key.triton)
    ]
    if not wanted:
        return None
    key, episode = max(wanted, key=lambda each: by_interest(each[1]))
    # Triton may have come back, already capped, under another address.
    same_engine = (each for each in wanted if each[1].is_faulty and each[1].engine_sha256 == episode.engine_sha256)
    if not episode.uncontained.seconds_per_row:
        key, episode = max(same_engine, key=lambda each: each[1].exposed_rows or 0, default=(key, episode))
    others = [(where, each) for where, each in known if each.is_faulty and each is not episode]
    roots = [key.repository] if key.repository else []
    records = [each for each in belonging_to(state.quarantines, roots, key.triton) if each.model == model]
    records = [each for each in records if not each.is_only_cache]
    findings = [each for each in belonging_to(state.engines, roots, key.triton) if each.key.model == model]
    finding = next((each for each in findings if each.current and each.result.version == episode.version), None)
    record = next(iter(records), None)
    begins = min(
        each.first_seen_at for where, each in known if where == key and _is_counted(each) == _is_counted(episode)
    )
    found = record_for(findings, episode.result) if episode.result and episode.is_faulty else None
    if found and found.since < begins:
        episode = replace(episode, detected_at=found.since)
    if not ((found and found.result.verdict.faulty) or (record and record.desired.phase != "released")):
        episode = _ended_if_forgotten(episode, store, key)
    if (undone_at := _undone_at(episode, record, finding)) and record:
        log = (*episode.log, Event(undone_at, "engine"))
        episode = replace(episode, log=log, quarantined_at=episode.quarantined_at or record.desired.since)
    story = _Story(key, episode, record, finding, state_dir.absolute(), begins, undone_at)
    changes = _changes(store, model, story, [each for _, each in others])
    unknown = [*story.unknowns(), *(_mention(*each) for each in others)]
    if len(changes) > _MOST_CHANGES:
        unknown.append(f"{len(changes) - _MOST_CHANGES} earlier changes are only in {state_dir / 'audit.jsonl'}.")
    return replace(story.incident(), changes=tuple(changes[-_MOST_CHANGES:]), unknown=tuple(unknown))


def members_to_ask_about(state_dir: Path, ensemble: str) -> list[str]:
    """The quarantined models beneath it."""
    return sorted({each.model for each in Store(state_dir).read().quarantines if ensemble in each.status.ensembles})


def _is_counted(episode: Episode) -> bool:
    return bool(episode.by_limit)


def _is_enough(record: Quarantine | None, episode: Episode) -> bool:
    if not (record and record.held):
        return False
    mitigation = record.mitigation or record.desired.wanted
    if mitigation.action == "rollback":
        return episode.version in record.barred if episode.version else bool(record.barred)
    return mitigation.action not in LIMITING or not episode.is_unsafe(mitigation.limit)


def _ended_if_forgotten(episode: Episode, store: Store, key: Key) -> Episode:
    """The history stays open, so that a fault that is found again continues it."""
    found_at = episode.result.finished_at if episode.result and episode.is_faulty else None
    since = max(each or 0 for each in (episode.first_seen_at, episode.detected_at, episode.quarantined_at, found_at))
    when = max((each["when"] for each in store.audited(key.model) if _forgets(each, key)), default="")
    if episode.safe_size is not None and not episode.ended_at and when >= timestamp(since):
        with suppress(ValueError):
            at = datetime.strptime(when, "%Y-%m-%dT%H:%M:%S%z").timestamp()
            log = tuple(each for each in episode.log if each.at < at + _RELEASE_SECONDS)
            return replace(episode, log=log, ended_at=max(at, since, *(each.at for each in log)))
    return episode


def _forgets(entry: dict[str, Any], key: Key) -> bool:
    triton = same_triton(str(entry["triton"])) if entry.get("triton") else None
    key = replace(key, triton=same_triton(key.triton))
    return entry["what"] == FORGET and key.belongs_to(entry.get("repositories", ()), triton)


def _undone_at(episode: Episode, record: Quarantine | None, finding: EngineRecord | None) -> float | None:
    """When the state gave up a containment that the log still shows, as by a release with no Triton."""
    is_contained = len(episode.turns) % 2 == 1 and _is_counted(episode) and not episode.ended_at
    if (
        not (record and is_contained)
        or record.desired.proven
        or record.status.folder_gone
        or _is_enough(record, episode)
    ):
        return None
    effect, changed_at = record.status.effect, record.applied.changed_at or episode.load.read_at
    may_be_back = effect == "pending" and (episode.is_served or finding or not episode.is_faulty)
    is_unread = effect == "served" and episode.is_served and episode.load.read_at < changed_at
    return changed_at if may_be_back or is_unread else None


def _changes(store: Store, model: str, story: "_Story", others: Sequence[Episode]) -> list[dict[str, str]]:
    """The release may come long after the engine is replaced, so only the next incident ends the list."""
    episode = story.episode
    since = timestamp(min(filter(None, (episode.first_seen_at, episode.detected_at, story.held_earlier)), default=0))
    later = [each.first_seen_at for each in others if episode.ended_at and each.first_seen_at >= episode.ended_at]
    entries = (
        {"when": each["when"], "what": each["what"], "why": each["why"], "diff": _changed_lines(each["diff"])}
        for each in store.audited(model)
        if each["when"] >= since
    )
    return [entry for entry in entries if not later or entry["when"] <= timestamp(min(later))]


def _changed_lines(diff: str) -> str:
    """The page is passed around, and the rest of a config may hold secrets. So may the parameters that we took out."""
    diff = re.sub(r"(?m)^(-.*?string_value\b).*", r"\1: ...", diff)
    return "\n".join(line for line in diff.splitlines() if re.match(r"[+-](?!\+\+ |-- |\s*#|\s*$)", line))


def _without_history(state: State, model: str, episodes: Sequence[Episode]) -> Iterator[tuple[Key, Episode]]:
    """What was found by an earlier release, or quarantined offline."""
    findings = [each for each in state.engines if each.key.model == model and each.result.verdict.faulty]
    for finding in () if any(each.is_faulty for each in episodes) else findings:
        result, since = finding.result, finding.since
        episode = Episode(result.version, since, engine_sha256=result.engine_sha256, result=result, detected_at=since)
        yield finding.key, episode if finding.current else episode.logged(Event(since, "nothing"))
    for record in () if findings or any(each.safe_size is not None for each in episodes) else state.quarantines:
        if record.model == model and not record.is_only_cache:
            yield record.key, Episode("", record.desired.since, kept_size=record.desired.wanted.limit)


def _mention(key: Key, episode: Episode) -> str:
    found = timestamp(episode.detected_at or 0)
    return f"This page leaves out the fault found at {found} in version {episode.version} on {key.triton}."


@dataclass(frozen=True)
class _Story:
    key: Key
    episode: Episode
    record: Quarantine | None
    finding: EngineRecord | None
    state_dir: Path
    begins: float
    """The record of this model on this Triton."""
    undone_at: float | None

    @property
    def held_earlier(self) -> float | None:
        """When the quarantine began, if the record is younger."""
        return self.record.desired.since if self.record and self.record.desired.since < self.begins else None

    @property
    def is_partial(self) -> bool:
        episode = self.episode
        is_late = bool(self.held_earlier) or (episode.detected_at or self.begins) < self.begins
        return episode.safe_size is not None and (is_late or not _is_counted(episode))

    @property
    def has_counts(self) -> bool:
        """A record that begins late, and has seen no uncontained row, says nothing of how many there were."""
        return not self.is_partial or bool(self.episode.uncontained.rows)

    @property
    def is_mitigation_enough(self) -> bool:
        return _is_enough(self.record, self.episode)

    @property
    def serves_engine(self) -> bool:
        return all(each.serves == "engine" for each in self.episode.log[-1:]) and not self.episode.ended_at

    @property
    def is_kept_safe(self) -> bool:
        if _is_counted(self.episode):
            return not self.episode.exposes
        return bool(self.record and status_of(self.record).in_effect and self.is_mitigation_enough)

    @property
    def is_unsettled(self) -> bool:
        """It is kept to a safe size that rests on an unfinished check."""
        episode, is_withdrawn = self.episode, self.record and self.record.action in ("fallback", "rollback", "unload")
        is_open = bool(episode.result and episode.is_faulty and episode.result.has_gap(GapKind.OPEN))
        return is_open and self.serves_engine and self.is_kept_safe and not is_withdrawn

    @property
    def state(self) -> str:
        if self.episode.safe_size is None:
            return "no_fault"
        if self.episode.ended_at or not (self.serves_engine or (self.record and self.record.held)):
            return "over"
        return "contained" if self.is_kept_safe and not self.is_unsettled else "exposed"

    @property
    def exposures(self) -> tuple[tuple[Interval, ...], int]:
        """The latest since it was first contained, and how many came before those."""
        turns = self.episode.turns
        spans = list(map(Interval, turns[1::2], [*turns[2::2], self.episode.ended_at]))
        excess = max(0, len(turns[2::2]) - _MOST_EXPOSURES)
        return tuple(spans[excess:]), self.episode.dropped_exposures + excess

    @property
    def guessed_rows(self) -> int:
        """A probe above the safe size ran above it, whatever it was merged with."""
        unplaced, safe = self.episode.uncontained.unplaced, self.episode.safe_size
        return sum(rows for size, rows in unplaced.items() if size <= (safe or 0))

    @property
    def callers(self) -> Callers:
        episode = self.episode
        load = replace(episode.load, usage=episode.uncontained, merges=True)  # It may have, whatever it does now.
        return callers_of(self.key.model, [load], episode.safe_size or 0)

    def incident(self) -> Incident:
        episode, usage, counted, partial = self.episode, self.episode.uncontained, self.has_counts, self.is_partial
        contained_at = None if self.is_unsettled else next(iter(episode.turns), None)
        exposures, _ = self.exposures
        has_doubt = partial or self.undone_at or usage.gaps or self.guessed_rows
        saw_containment = not partial or (not self.held_earlier and any(map(episode.is_unsafe, episode.by_limit)))
        return Incident(
            model=self.key.model,
            version=episode.version or None,
            triton=self.key.triton,
            state=self.state,
            quarantine=self._quarantine(),
            result=episode.result,
            engine_sha256=episode.engine_sha256,
            safe_batch_size=episode.safe_size or None,
            loaded_at=None if partial else episode.loaded_at,
            first_seen_at=None if partial else episode.first_seen_at,
            last_healthy_at=episode.last_healthy_at,
            detected_at=episode.detected_at,
            contained_at=contained_at if saw_containment else None,
            exposed_again_at=next((each.start for each in exposures if each.end is None), None),
            exposed_again=exposures,
            ended_at=episode.ended_at,
            counted_at=episode.load.read_at or episode.ended_at,
            client_rows=usage.rows_above(0) if counted else None,
            exposed_rows=episode.exposed_rows if counted else None,
            partial=partial or bool(self.undone_at),
            exact=not (has_doubt or (episode.safe_size and episode.split_rows)),
            uncertain_rows=self.guessed_rows,
            rows_per_request=self.callers.rows_per_request,
            rows_by_batch_size=dict(sorted(usage.rows.items())),
            cost=self._cost(),
            changes=(),
            unknown=(),
            next_steps=tuple(self._next_steps()),
        )

    def unknowns(self) -> Iterator[str]:
        episode = self.episode
        if self.is_unsettled:
            yield "Its check left some cases for later. Until `serve` has tried those, the safe size may be too high."
        if not _is_counted(episode):
            yield "No sidecar or command has recorded Triton's statistics for this engine, so nothing is counted."
            return
        if self.is_partial:
            yield (
                f"The record begins at {timestamp(self.begins)}, after the finding or the quarantine did. "
                "Earlier rows are not counted, unless Triton's statistics still held them, nor are earlier exposures."
            )
        elif episode.loaded_at is None:
            yield "It was already served when we first looked. The counts start at that load, whose time is unknown."
        if episode.safe_size is None:
            return
        if not episode.is_faulty:
            yield "It was quarantined by hand with no fault on record, so exposed means above the size that was kept."
        if self.undone_at:
            yield (
                f"The quarantine was lifted or loosened at {timestamp(self.undone_at)}, which counts once Triton reads "
                "the files. No reading shows that, so it is taken to be exposed, and rows since then are not counted."
            )
        elif self.state == "exposed":
            yield f"Rows since our last reading, at {timestamp(episode.load.read_at)}, are not counted yet."
        exposures, left_out = self.exposures
        if left_out:
            yield f"The timeline leaves out the {left_out:,} earliest times that it was exposed again."
        contained = (usage for limit, usage in episode.by_limit.items() if not episode.is_unsafe(limit))
        for gap in (gap for usage in contained for gap in usage.gaps):
            if any(each.start == gap.end for each in exposures):
                yield (
                    f"The exposure seen at {timestamp(gap.end)} may have begun as early as our reading at "
                    f"{timestamp(gap.start)}, since Triton gives no load time."
                )
        if episode.split_rows:
            yield (
                f"{episode.split_rows:,} rows went through a split that did not contain the fault. "
                "Their batch sizes are the splitter's, and the engine's are not known."
            )
        elif episode.exposed_rows is None:
            yield "Triton's statistics for this model do not show the batches that its rows ran in."
        for gap in episode.uncontained.gaps:
            yield (
                f"Triton reset its statistics within {gap.end - gap.start:.2f} s after our reading at "
                f"{timestamp(gap.start)}. Rows between that reading and the reset are not counted."
            )
        if self.guessed_rows:
            yield f"{self.guessed_rows:,} rows of our probes ran beside clients, so the counts may be off by as many."
        yield (
            "Probes pass for clients' rows if they came from a command without this --state-dir, "
            "or from a sidecar that was killed in mid-check."
        )

    def _quarantine(self) -> str | None:
        record, finding = self.record, self.finding
        if record and (record.held or self.state != "over"):
            status = status_of(record)
            if not record.held:
                return "released by force" if record.desired.phase == "forced" else "being released"
            standing = "in effect" if status.in_effect else "not in effect"
            standing += ", and not enough for this fault" * (self.state == "exposed" and not self.is_mitigation_enough)
            return f"{record.mitigation or record.desired.wanted}, {standing}. {status.detail}".removesuffix(". ")
        return f"none. {finding.inaction.why}" if finding and finding.inaction.why and self.state != "over" else None

    def _cost(self) -> Cost | None:
        """Of the quarantine that there is or, for a batch fault, of keeping to the safe size."""
        episode, mitigation = self.episode, self.record and self.record.mitigation
        if mitigation and mitigation.action == "unload":
            return Cost("unload", 1.0)
        if mitigation and mitigation.barred:
            return None
        engine = sum((usage for limit, usage in episode.by_limit.items() if limit >= 0), Usage())
        before, limit = engine.rows_per_second(), (mitigation and mitigation.limit) or episode.safe_size
        action: str | None
        if mitigation and mitigation.action == "fallback":
            action, after = "fallback", episode.load.usage.rows_per_second() if episode.has_fallback else None
        else:
            action, after = str(mitigation) if mitigation else None, engine.rows_per_second(limit or 0)
        has_larger = action == "fallback" or max(engine.seconds_per_row, default=0) > (limit or 0)
        if not (before and after and has_larger) or (episode.result and episode.result.is_pipeline):
            return None
        return Cost(action, max(0.0, 1 - after[1] / before[1]), Pace(*before), Pace(*after))

    def _next_steps(self) -> Iterator[Command]:
        result, record, state = self.episode.result, self.record, self.state
        held = record is not None and record.held
        if state == "no_fault" or (result and result.is_pipeline):
            members = {*(result.at_fault if result else ()), *members_to_ask_about(self.state_dir, self.key.model)}
            for member in sorted(members - {self.key.model}):
                yield Command("Read about the member at fault", self._command("incident", name=member))
            return
        if state == "exposed" and result and result.unproven:
            where = ["--repository", shown(self.key.repository)] if self.key.repository else []
            check = self._command("check", f"--model={self.key.model}", "--triton", self.key.triton, *where)
            yield Command("Give it a reference, and see whether single rows are right", check)
        elif self.is_unsettled:
            yield Command("Let `serve` finish its check, and see what it found", self._command("status"))
        elif state == "exposed" and self.is_mitigation_enough:
            yield Command("See what keeps the quarantine from taking effect", self._command("status"))
        elif (state == "exposed" and self.episode.is_faulty) or (
            state == "contained" and record and record.action == "cap"
        ):
            yield from self._ways_to_contain()
        if result and result.next_step and state in ("exposed", "contained"):
            yield Command("Build a right engine", where_it_lies(result).next_step or "")
        if held and state != "exposed":
            where = ["--repository", shown(self.key.repository)] if self.key.repository else []
            if record and record.mitigation and record.action != "unload" and not record.mitigation.needs_files:
                purpose = "Keep the quarantine through deployments: commit this upstream"
                yield Command(purpose, self._command("status", "--patch"))
            release = "release", "--verified", "proof.json", "--triton", self.key.triton, *where
            if record and record.barred:
                yield Command("Deploy a newer version, and see `serve` end the rollback", self._command("status"))
            else:
                purpose = "Lift it, once `canary --json proof.json` has passed a new engine"
                yield Command(purpose, self._command(*release, name=self.key.model))

    def _ways_to_contain(self) -> Iterator[Command]:
        """Or, under a cap, to serve those whom it refuses."""
        episode, key, is_exposed = self.episode, self.key, self.state == "exposed"
        ways = {"Serve its ONNX source instead": ["--action", "fallback"]} if is_exposed else {}
        if episode.safe_size:
            cap = ["--max-batch-size", str(episode.safe_size)]
            ways = {"Cap it, so that Triton refuses larger requests": cap} if is_exposed else {}
            if key.repository and not url_of(key.repository) and self.callers.refusals != "none":
                ways = {
                    "Clients send larger requests; split them, so that none is refused": ["--action", "split", *cap],
                    **ways,
                }
        if target := self.finding and self.finding.rollback_to:
            rollback = {f"Serve version {target} instead, which was seen healthy": ["--action", "rollback"]}
            ways = ways | rollback if episode.safe_size else rollback | ways
        for purpose, how in ways.items():
            how = [*how, "--state-dir", str(self.state_dir)]
            yield Command(purpose, quarantine_command(key.model, how, key.triton, key.repository))

    def _command(self, *words: str, name: str = "") -> str:
        model = [*["--"] * name.startswith("-"), name] if name else []
        return shlex.join(["triton-validator", *words, "--state-dir", str(self.state_dir), *model])
