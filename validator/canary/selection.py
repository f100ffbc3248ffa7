"""Which models a canary checks and loads, and with what config."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

from validator.core.results import ModelResult, Verdict
from validator.core.settings import Settings
from validator.lint.rules import Repository
from validator.repository.config import ModelConfig
from validator.repository.config.ensembles import with_members
from validator.repository.folder import ModelFolder
from validator.repository.references import can_shadow, shadows_of
from validator.triton.served import unknown_model, why_unasked


@dataclass(frozen=True)
class Selection:
    chosen: tuple[str, ...]
    """To be reported on, with the excluded ones and any that `--model` misspells."""
    checked: tuple[str, ...]
    """The chosen models that are there and not excluded, with their members. A member comes before its ensemble."""
    shadows: tuple[str, ...]
    others: tuple[str, ...] = ()
    """Without `--model`, the rest of the repository: any model that does not load keeps Triton from starting."""

    @property
    def loaded(self) -> tuple[str, ...]:
        return (*self.checked, *self.shadows, *self.others)


def select(repository: Repository, settings: Settings, only_chosen: bool = False) -> Selection:
    models = repository.models
    # A config that cannot be read may be an engine's.
    engines = [name for name, model in models.items() if model is None or model.is_engine]
    pipelines = [name for name, model in models.items() if model and not why_unasked(settings, name, model.config)]
    chosen = list(dict.fromkeys(settings.model)) or [*engines, *pipelines]
    wanted = [name for name in chosen if name in models and name not in settings.exclude]
    checked = [name for name in with_members(wanted, repository.members) if name in models]
    shadows = [shadow for name in wanted for shadow in _shadows(name, repository, settings)]
    shadows = [name for name in dict.fromkeys(shadows) if name not in checked and name not in settings.exclude]
    everything = [] if only_chosen else with_members(list(models), repository.members)
    rest = (name for name in everything if name in models and name not in (*checked, *shadows))
    others = [name for name in rest if not _excluded_part(name, repository, settings)]
    return Selection(tuple(chosen), tuple(checked), tuple(shadows), tuple(others))


def _excluded_part(name: str, repository: Repository, settings: Settings) -> str | None:
    """Loading an ensemble loads its members, excluded or not."""
    return next((part for part in with_members([name], repository.members) if part in settings.exclude), None)


def passed_over(repository: Repository, settings: Settings, selection: Selection) -> Iterator[ModelResult]:
    """The ensembles that `--exclude` keeps from being loaded, and the models that the settings name to no effect."""
    if settings.model:
        return
    unloaded = [name for name in repository.models if name not in (*selection.loaded, *settings.exclude)]
    for name in unloaded:
        reason = f"not loaded, since it holds {_excluded_part(name, repository, settings)}, which is excluded"
        yield ModelResult(name, "", Verdict.SKIPPED, reason)
    for name in (name for name in settings.models if name not in (*selection.chosen, *unloaded)):
        if (model := repository.models.get(name)) and (why := why_unasked(settings, name, model.config)):
            yield ModelResult(name, "", Verdict.SKIPPED, why)
        else:
            yield unknown_model(settings, name, repository.models)


def _shadows(name: str, repository: Repository, settings: Settings) -> list[str]:
    usable = {model.name for model in repository.models.values() if model and can_shadow(model.config)}
    return [shadow for shadow in shadows_of(settings, name, usable.__contains__) if shadow in repository.models][:1]


def raised_config(model: ModelFolder | None, max_batch_size: int | None) -> ModelConfig | None:
    """None where the file stands. A limit is never lowered, and 0 is no limit: `dims` would change their meaning."""
    if model is None:
        return None
    if max_batch_size is None or not 0 < model.written.max_batch_size < max_batch_size:
        return model.written if model.is_rejoined else None
    config = copy.deepcopy(model.written)
    config.max_batch_size = max_batch_size
    return config
