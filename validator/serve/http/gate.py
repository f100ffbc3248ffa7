"""Whether a rollout may go on.

A pipeline asks right after it deploys, before the worker can have noticed. So the gate reads Triton and the
repository afresh, and trusts a verdict only for the very load that it was reached on. It changes nothing.
Callers share a reading, but only one that began after they asked.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from validator.core.errors import BucketError, TritonError
from validator.core.results import ModelResult, Verdict
from validator.core.results_json import result_json
from validator.core.settings import Settings
from validator.repository.buckets.files import refresh
from validator.repository.config import ModelConfig
from validator.repository.config.marks import under_mark
from validator.repository.files import engine_files, engine_sha256, model_folder, shadows_of, versions_on_disk
from validator.serve.loads import VersionKey
from validator.serve.snapshot import ModelView, Snapshot
from validator.triton.served import ServedModel, discover
from validator.triton.server import IndexEntry, Look, TritonServer
from validator.triton.statistics import Statistics

_DEFINITE = (Verdict.BATCH_DIVERGENT, Verdict.WRONG, Verdict.SUSPECT)
_READING_SHARE = 0.2
"""Of the time, however many callers there are. The rest is left to the worker and to Triton."""
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.1, 2.0


@dataclass(frozen=True)
class Question:
    names: tuple[str, ...] = ()
    """With none, it is about all models."""
    require_reference: bool = False
    same_answers: bool = False


@dataclass
class Decision:
    passed: bool
    decided: bool
    """False while asking again may give another answer."""
    reason: str
    models: tuple[ModelResult, ...] = ()
    body: bytes = field(init=False)
    """As JSON, which costs as much as a reading, so callers share it too."""

    def __post_init__(self) -> None:
        answer = {"passed": self.passed, "decided": self.decided, "reason": self.reason}
        self.body = json.dumps({**answer, "models": list(map(result_json, self.models))}).encode() + b"\n"


class Gate:
    def __init__(self, snapshot: Callable[[], Snapshot], server: TritonServer, settings: Settings) -> None:
        self._snapshot, self._server, self._settings = snapshot, server, settings
        self._lock, self._busy_seconds, self._idle_since = threading.Lock(), 0.0, 0.0
        self._reading: _Reading | None = None

    def ask(self, question: Question, asked_at: float) -> Decision:
        with self._lock:
            if self._reading is None or self._reading.good_for_asked_before <= asked_at:
                self._rest()
                self._reading = _Reading(self._snapshot(), self._server, self._settings)
            decisions, started = self._reading.decisions, time.monotonic()
            if question not in decisions:
                decisions[question] = _decide(question, self._reading, self._settings)
                self._idle_since = time.monotonic()
                self._busy_seconds += self._idle_since - started
            return decisions[question]

    def _rest(self) -> None:
        earned = self._busy_seconds * (1 / _READING_SHARE - 1)
        seconds = min(max(earned, _SHORTEST_REST_SECONDS), _LONGEST_REST_SECONDS)
        time.sleep(max(0, self._idle_since + seconds - time.monotonic()))
        self._busy_seconds = 0.0


class _Reading:
    """Triton, read after the snapshot was made: against later counters, its own would seem to have been reset."""

    def __init__(self, snapshot: Snapshot, server: TritonServer, settings: Settings) -> None:
        self.snapshot, self._server, self._settings = snapshot, server, settings
        self.good_for_asked_before = time.monotonic()
        self.decisions: dict[Question, Decision] = {}
        self.failure = ""

    def fail(self, error: Exception) -> None:
        """That passes nothing, so it also answers those who asked meanwhile, and spares them a second deadline."""
        self.failure, self.good_for_asked_before = str(error), time.monotonic()
        self.decisions.clear()

    @cached_property
    def _look(self) -> Look:
        refresh(self._settings.repository, self._settings.bucket_cache_size)
        return self._server.look()

    @cached_property
    def counters(self) -> dict[VersionKey, Statistics]:
        return {(each.name, each.version): each for each in self._look.statistics}

    @cached_property
    def _configs(self) -> dict[VersionKey, ModelConfig]:
        """At first the snapshot's, wherever the counters would have shown a reload."""
        configs = {}
        for view in self.snapshot.views:
            if view.engine and not view.stale and (then := view.counters) and then.executions_by_size:
                now = self.counters.get(key := (then.name, then.version))
                if now and not now.is_reset_since(then) and view.engine.model.config.name == then.name:
                    configs[key] = view.engine.model.config
        return configs

    def index(self) -> list[IndexEntry]:
        return self._look.entries

    def statistics(self, name: str) -> list[Statistics]:
        return [each for each in self._look.statistics if each.name == name]

    def config(self, name: str, version: str) -> ModelConfig:
        if (name, version) not in self._configs:
            self._configs[name, version] = self._server.config(name, version)
        return self._configs[name, version]


def _decide(question: Question, reading: _Reading, settings: Settings) -> Decision:
    snapshot, names = reading.snapshot, question.names
    views = [view for view in snapshot.views if not names or view.result.name in names]
    results = tuple(view.result for view in views)
    # A pipeline's verdict is no newer than its engines'.
    members = [member.name for view in views if names and view.engine for member in view.engine.model.engines]
    try:
        outdated = {} if reading.failure else dict(_outdated(reading, {*names, *members}, settings))
    except (BucketError, TritonError) as error:
        reading.fail(error)
    if reading.failure:
        return Decision(False, False, reading.failure, results)
    for result in results:
        if result.name not in outdated and (result.verdict in _DEFINITE or (names and _cannot_be_probed(result))):
            return Decision(False, True, _describe(result), results)
    healthy = [result for result in results if result.verdict is Verdict.HEALTHY and result.name not in outdated]
    unreferenced = [result for result in healthy if result.reference is None]
    if question.require_reference and unreferenced:
        index = reading.index()
        awaited = snapshot.loading or all(_may_get_reference(result, index, settings) for result in unreferenced)
        return Decision(False, not awaited, _want_of_reference(unreferenced), results)
    compared = [result for result in healthy if result.previous] if question.same_answers else []
    if changed := [result for result in compared if result.has_other_answers]:
        return Decision(False, True, f"{changed[0].name}: {changed[0].previous}", results)
    doubts = [
        *(f"{name} {why}" for name, why in outdated.items()),
        *(_describe(result) for result in results if result.verdict is Verdict.INCONCLUSIVE),
        *(f"{each.name}: {each.previous}" for each in compared if each.previous and each.previous.answers != "same"),
        *(f"{name} is not among the models that are checked" for name in names if _unchecked(name, results)),
        *(["models are still being loaded"] if snapshot.loading and not names else []),
    ]
    if doubts or not healthy:
        return Decision(False, False, doubts[0] if doubts else "no model has been checked", results)
    reason = f"healthy: {_names(healthy)}"
    if unreferenced:
        reason += (
            f"; there was no reference for {_names(unreferenced)}, so an engine that is wrong at every size would pass"
        )
    if question.same_answers and (first := {each.name for each in healthy} - {each.name for each in compared}):
        reason += f"; no previous engine's answers are known for {', '.join(sorted(first))}"
    if unprobeable := list(filter(_cannot_be_probed, results)):
        reason += f"; served, but of a kind that cannot be checked: {_names(unprobeable)}"
    return Decision(True, True, reason, results)


def why_not_proven(snapshot: Snapshot) -> str | None:
    """For readiness once every fault is contained: each model must be served, and known to give right answers."""
    for view in snapshot.views:
        result, status = view.result, snapshot.quarantines.get(view.result.name)
        if result.verdict.faulty and not view.engine and not (status and status.action in ("fallback", "rollback")):
            return f"{result.name} is {result.verdict}, and out of service"
        if result.verdict in (Verdict.SUSPECT, Verdict.INCONCLUSIVE):
            return _describe(result)
    served = (view.result for view in snapshot.views if view.engine and view.result.verdict is not Verdict.SKIPPED)
    unreferenced = [result for result in served if result.reference is None]
    return _want_of_reference(unreferenced) if unreferenced else None


def _want_of_reference(results: Sequence[ModelResult]) -> str:
    causes = (_describe(result) for result in results if result.errored)
    advice = "put the ONNX source beside the plan, serve it as NAME_shadow, or set `reference` or `baseline`"
    return f"a reference is required, and there was none for {_names(results)}; {next(causes, advice)}"


def _names(results: Sequence[ModelResult]) -> str:
    return ", ".join(sorted({result.name for result in results}))


def _may_get_reference(result: ModelResult, index: Sequence[IndexEntry], settings: Settings) -> bool:
    """Its reference failed, or a shadow has come since the check."""
    shadows = shadows_of(settings, result.name)
    return result.errored or any(entry.name in shadows and (entry.ready or entry.loading) for entry in index)


def _describe(result: ModelResult) -> str:
    return f"{result.name} is {result.verdict}: {result.one_line}"


def _cannot_be_probed(result: ModelResult) -> bool:
    """Served, but of a kind that is never checked."""
    return result.verdict is Verdict.SKIPPED and result.max_batch_size is not None


def _unchecked(name: str, results: Sequence[ModelResult]) -> bool:
    return not any(result.name == name and result.verdict is not Verdict.SKIPPED for result in results)


def _outdated(reading: _Reading, names: Set[str], settings: Settings) -> Iterator[tuple[str, str]]:
    """Each model that is not as the snapshot has it, and how."""
    snapshot, counters = reading.snapshot, reading.counters

    def matters(name: str) -> bool:
        return (not names or name in names) and name not in snapshot.held_back

    views = {view.key: view for view in snapshot.views if matters(view.result.name)}
    index = [entry for entry in reading.index() if matters(entry.name)]
    inventory = discover(reading, settings, index)
    served = {(model.name, model.version): model for model in inventory.targets}
    yield from ((entry.name, "is being loaded") for entry in index if entry.loading)
    known = {name for name, _ in views}
    for result in inventory.settled:
        is_news = result.name not in known or (result.errored and (result.name, result.version) not in views)
        if is_news and matters(result.name):
            yield result.name, f"is {result.verdict}: {result.one_line}"
    for key, view in views.items():
        if view.engine and key not in served:
            yield key[0], f"version {key[1]} is no longer served"
    for name in filter(matters, snapshot.stale_caches):
        for version, cached in snapshot.stale_caches[name]:
            if (cached, version) in counters and reading.config(cached, version).response_cache.enable:
                yield name, f"may have a faulty engine's answers in the response cache of {cached}"
    for key, model in served.items():
        why = _why_outdated(model, views.get(key), counters, settings)
        if why := why or _other_on_disk(model, served, views, settings):
            yield model.name, f"version {model.version} {why}"


def _why_outdated(
    model: ServedModel, view: ModelView | None, counters: Mapping[VersionKey, Statistics], settings: Settings
) -> str | None:
    if view is None or view.engine is None:
        return "has not been checked yet"
    counted = counters.get((model.config.name, model.version))
    if view.counters is None or counted is None:
        return "has no statistics, so a reload could not be seen"
    if view.stale or view.engine.model.config != model.config or counted.is_reset_since(view.counters):
        return "was reloaded after its last check"
    if view.engine.has_successor(settings) or _is_behind_its_plan(model, settings):
        return "has another plan on disk, which Triton has not loaded yet"
    return None


def _is_behind_its_plan(model: ServedModel, settings: Settings) -> bool:
    """A split serves a copy, which a deployment does not replace."""
    if model.config.name == model.name:
        return False
    folders = (model_folder(settings.repository, name) for name in (model.name, model.config.name))
    own, copied = (engine_sha256(engine_files(folder, model.config, model.version)) for folder in folders)
    return own not in (None, copied)


def _other_on_disk(
    model: ServedModel,
    served: Mapping[VersionKey, ServedModel],
    views: Mapping[VersionKey, ModelView],
    settings: Settings,
) -> str | None:
    folder = model_folder(settings.repository, model.name)
    if folder is None or under_mark(model.config).version_policy.HasField("specific"):
        return None
    for newest in versions_on_disk(folder)[-1:]:
        if (model.name, newest) not in served:
            known = views[model.name, newest].result if (model.name, newest) in views else None
            files = engine_files(folder, model.config, newest)
            if known and known.verdict.faulty and known.engine_sha256 == engine_sha256(files):
                return None  # It was rolled back, and its verdict decides.
            age = "older" if int(newest) > int(model.version) else "newer"
            return f"is {age} than version {newest} on disk, which Triton has not loaded yet"
    return None
