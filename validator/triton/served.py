"""Which of the models that Triton serves are to be checked."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from validator.core.errors import TritonError, TritonUnreachable
from validator.core.results import ModelResult, Verdict
from validator.core.settings import Settings
from validator.core.settings.schema import unknown_model_warnings
from validator.core.text import printable
from validator.repository.config import ModelConfig
from validator.repository.config.marks import is_ours
from validator.repository.config.splitting import copied_versions, engine_behind
from validator.repository.config.traits import is_ensemble, uses_tensorrt, why_unprobeable
from validator.repository.folder import find_folder
from validator.triton.server import IndexEntry
from validator.triton.statistics import Statistics

log = logging.getLogger(__name__)

_SPLIT_HIDES = "its own plan is not served: the split answers with its copy of version {}"


def why_unasked(settings: Settings, name: str, config: ModelConfig) -> str | None:
    """None for a pipeline that is checked without `--model`. `defaults` are about engines, and ask for nothing."""
    if not is_ensemble(config):
        return "the settings name it, but it is neither an engine nor an ensemble; --model checks it anyway"
    if _asks(settings, name):
        return None
    return "the settings name it, but an ensemble is checked only if they give it `samples` or a `reference`"


def may_be_asked_pipeline(settings: Settings, name: str) -> bool:
    """For a model that is not loaded, whose config Triton does not give."""
    folder = find_folder(settings.repository, name, settings.model_config_name)
    return _asks(settings, name) and (folder is None or folder.is_ensemble)


def _asks(settings: Settings, name: str) -> bool:
    own = settings.models.get(name)
    return bool(own and (own.samples or own.reference))


class Source(Protocol):
    """A Triton, or what has been read from one."""

    def index(self) -> list[IndexEntry]: ...
    def config(self, name: str, version: str) -> ModelConfig: ...
    def statistics(self, name: str) -> list[Statistics]: ...


@dataclass(frozen=True)
class ServedModel:
    """One ready version. Of a split model it is the engine, whose config has the name that reaches it."""

    name: str
    version: str
    config: ModelConfig
    members: tuple[ServedModel, ...] = ()
    """Of an ensemble: the model of each step, and after a nested ensemble its own."""

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.version

    @property
    def engines(self) -> list[ServedModel]:
        return list({member.key: member for member in self.members if uses_tensorrt(member.config)}.values())


@dataclass(frozen=True)
class Inventory:
    targets: tuple[ServedModel, ...]
    settled: tuple[ModelResult, ...]
    """Models that concern us but cannot or need not be probed."""


def served_model(server: Source, name: str, version: str) -> ServedModel:
    return _with_members(server, ServedModel(name, version, server.config(name, version)))


def _with_members(server: Source, model: ServedModel) -> ServedModel:
    members: list[ServedModel] = []
    for step in model.config.ensemble_scheduling.step:
        name, version = step.model_name, step.model_version
        if version < 0:
            version = max((int(each.version) for each in server.statistics(name)), default=1)
        member = served_model(server, name, str(version))
        members += (member, *member.members)
    return replace(model, members=tuple(members))


def discover(server: Source, settings: Settings, index: Sequence[IndexEntry] | None = None) -> Inventory:
    index = [entry for entry in (server.index() if index is None else index) if not is_ours(entry.name)]
    names = {entry.name for entry in index}
    ready = {entry.name for entry in index if entry.ready}
    found: list[ServedModel | ModelResult | None] = [
        unknown_model(settings, name, names) for name in settings.model or settings.models if name not in names
    ]
    for entry in sorted(set(index), key=lambda entry: (entry.name, int(entry.version or 0))):
        if settings.model and entry.name not in settings.model:
            continue
        if entry.ready:
            found.append(_ready(server, settings, entry))
        elif entry.name not in ready or (_has_failed(entry) and _is_wanted(settings, entry)):
            found.append(_not_ready(settings, entry))
    return Inventory(
        tuple(item for item in found if isinstance(item, ServedModel)),
        tuple(item for item in found if isinstance(item, ModelResult)),
    )


def _ready(server: Source, settings: Settings, entry: IndexEntry) -> ServedModel | ModelResult | None:
    excluded = ModelResult(entry.name, entry.version, Verdict.SKIPPED, "excluded by the settings")
    try:
        config = server.config(entry.name, entry.version)
        if engine := engine_behind(config):
            if entry.version not in (copied := copied_versions(config) or [entry.version]):
                hidden = ModelResult(entry.name, entry.version, Verdict.INCONCLUSIVE, _SPLIT_HIDES.format(copied[-1]))
                return excluded if entry.name in settings.exclude else hidden
            config = server.config(engine, entry.version)
        model = ServedModel(entry.name, entry.version, config)
        unasked = None
        if not (settings.model or uses_tensorrt(model.config)):
            if entry.name not in settings.models:
                return None
            unasked = why_unasked(settings, entry.name, model.config)
        model = _with_members(server, model)
    except TritonUnreachable:
        raise
    except TritonError as error:
        unreadable = ModelResult(
            entry.name, entry.version, Verdict.INCONCLUSIVE, f"cannot read its config: {error}", errored=True
        )
        return excluded if entry.name in settings.exclude else unreadable
    if entry.name in settings.exclude:
        return excluded
    of_members = (f"it holds {each.name}, and {why}" for each in model.members if (why := why_unprobeable(each.config)))
    if reason := unasked or why_unprobeable(model.config) or next(of_members, None):
        limit = model.config.max_batch_size
        return replace(excluded, summary=reason, max_batch_size=limit, is_pipeline=is_ensemble(model.config))
    return model


def _has_failed(entry: IndexEntry) -> bool:
    return bool(entry.reason) and not (entry.unloaded or entry.loading)


def _is_wanted(settings: Settings, entry: IndexEntry) -> bool:
    """Triton lists a version's failure for as long as it runs, even after a later load has passed that version over."""
    folder = find_folder(settings.repository, entry.name, settings.model_config_name)
    return not (folder and folder.versions and entry.version) or int(entry.version) in folder.versions


def _not_ready(settings: Settings, entry: IndexEntry) -> ModelResult | None:
    """Triton does not say what backend such a model has, so only the user's word or the disk makes it ours."""
    is_loadable = bool(settings.model) or is_engine_on_disk(settings, entry.name)
    if not (is_loadable or entry.name in settings.models):
        return None
    if entry.name in settings.exclude:
        verdict, reason = Verdict.SKIPPED, "excluded by the settings"
    elif not (is_loadable or may_be_asked_pipeline(settings, entry.name)):
        return ModelResult(entry.name, entry.version, Verdict.SKIPPED, "the settings name it, but it is not loaded")
    elif _has_failed(entry):
        verdict, reason = Verdict.INCONCLUSIVE, f"Triton could not load it: {entry.reason}"
    elif entry.loading:
        verdict, reason = Verdict.INCONCLUSIVE, "Triton is still loading it"
    elif entry.state:
        verdict, reason = Verdict.SKIPPED, "unloaded by the operator"
    else:
        verdict = Verdict.INCONCLUSIVE if settings.model else Verdict.SKIPPED
        reason = "not loaded" + "; in explicit mode, --load loads it" * is_loadable
    return ModelResult(entry.name, entry.version, verdict, reason, errored=_has_failed(entry))


def is_engine_on_disk(settings: Settings, name: str) -> bool:
    folder = find_folder(settings.repository, name, settings.model_config_name)
    return folder is not None and folder.is_engine


def warn_of_unknown_models(settings: Settings, index: Sequence[IndexEntry]) -> None:
    """The model that was meant would otherwise pass on generated inputs, without a word."""
    for warning in unknown_model_warnings(settings, (entry.name for entry in index)):
        log.warning("%s", printable(warning))


def unknown_model(settings: Settings, name: str, names: Collection[str]) -> ModelResult:
    """One settings file may be for several servers, so a name in it is no error, unlike one in `--model`."""
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"; did you mean {nearest[0]}?" if nearest else ""
    if not settings.model:
        return ModelResult(name, "", Verdict.SKIPPED, f"the settings name it, but Triton has no such model{hint}")
    return ModelResult(name, "", Verdict.INCONCLUSIVE, f"Triton has no model of this name{hint}", errored=True)
