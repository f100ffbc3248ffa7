"""Check a candidate repository on a throwaway Triton: choose the models, load them and check them."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from validator.canary.launch import Launch, StartFailed, Throwaway, complaints_since, explain_silence, wait_for_address
from validator.canary.predecessor import compare_versions, replaced_version
from validator.canary.process import child_triton
from validator.check.options import CheckOptions, ProbeEvent, new_seed
from validator.check.server import check_server
from validator.core.errors import TritonError, TritonUnreachable
from validator.core.results import ModelResult, Report, Verdict
from validator.core.settings import Settings
from validator.lint.rules import Finding, Repository, lint
from validator.repository.config import ModelConfig
from validator.repository.config.traits import with_members
from validator.repository.files import can_shadow, shadows_of
from validator.repository.folder import ModelFolder
from validator.triton.served import unknown_model, why_unasked
from validator.triton.server import TritonServer

_log = logging.getLogger(__name__)
_THOROUGH = CheckOptions(extra_sizes=tuple(range(1, 65)), passes=2)
"""An engine can be wrong at one size only, and its kernels can change once a size has run."""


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


@dataclass(frozen=True)
class Canary:
    repository: Repository
    settings: Settings
    launch: Launch
    max_batch_size: int | None = None
    retrained: bool = False
    only_chosen: bool = False
    """By `--model`. The `model` of a settings file says what to check, and production still loads the rest."""

    def findings(self, release: str | None) -> list[Finding]:
        """Unless `only_chosen`, about every folder that is not excluded: any one can keep Triton from starting."""
        everything = [name for name in self.repository.models if name not in self.settings.exclude]
        concerned = select(self.repository, self.settings, True).loaded if self.only_chosen else everything
        return lint(self.repository, self.settings, release, concerned, self.launch.default_max_batch_size)

    def run(self, on_step: Callable[[ProbeEvent], None]) -> Report:
        selection = select(self.repository, self.settings, self.only_chosen)
        if not selection.checked:
            return Report((), error=self._why_nothing_to_check(selection))
        try:
            with _throwaway(self.launch, self.repository.path.resolve()) as triton:
                report = self._check(triton, selection, on_step)
        except StartFailed as error:
            return Report((), error=str(error))
        if not report.error and {result.verdict for result in report.models} <= {Verdict.SKIPPED}:
            report = replace(report, error="nothing was checked: every chosen model was skipped")
        image = {"image": self.launch.image} if self.launch.image else {}
        # The address is gone, and must not end up in a command to paste.
        named = tuple(name for name in report.named if name in self.settings.model)
        return replace(report, named=named, triton="", versions={**report.versions, **image})

    def _check(self, triton: Throwaway, selection: Selection, on_step: Callable[[ProbeEvent], None]) -> Report:
        settings = self._settings_for(wait_for_address(triton, self.settings.load_timeout), selection)
        failures: dict[str, ModelResult] = {}
        with TritonServer(settings) as server:
            for name in selection.loaded:
                try:
                    if failure := self._load(server, triton, name, name in selection.checked):
                        failures[name] = failure
                except TritonUnreachable as error:
                    cause = explain_silence(triton, str(error))
                    return Report(tuple(failures.values()), error=f"while loading {name}: {cause}")
            report = check_server(settings, on_step, _THOROUGH)
            if report.error:
                report = replace(report, error=explain_silence(triton, report.error))
            checked = [result for result in report.models if result.name not in failures]
            if not (report.error or self.retrained or settings.require_reference):
                checked = [self._with_predecessor(server, settings, result, on_step) for result in checked]
        skipped = (each for each in passed_over(self.repository, self.settings, selection) if each.name not in failures)
        results = [*checked, *failures.values(), *skipped]
        return replace(report, models=tuple(sorted(results, key=lambda result: result.name)))

    def _settings_for(self, address: str, selection: Selection) -> Settings:
        """A settings file shared with `serve` describes the production Triton, which canary must leave alone."""
        ours: dict[str, object] = {
            "repository": (self.repository.path.resolve(),),
            "model": selection.chosen,
        }
        seed = new_seed() if self.settings.seed is None else self.settings.seed
        defaults = self.settings.defaults.model_copy(update={"allow_rebuild": True})
        # Lint has warned of the other names already.
        ours["models"] = {name: own for name, own in self.settings.models.items() if name in self.repository.models}
        settings = self.settings.for_other_triton(address)
        return settings.model_copy(update={**ours, "load": False, "seed": seed, "defaults": defaults})

    def _load(self, server: TritonServer, triton: Throwaway, name: str, raise_limit: bool) -> ModelResult | None:
        """A result only if it fails."""
        config = raised_config(self.repository.models[name], self.max_batch_size if raise_limit else None)
        _log.info("Loading %a%s", name, f" with max_batch_size {config.max_batch_size}" if config else "")
        offset = len(triton.log())
        try:
            server.load(name, config)
        except TritonUnreachable:
            raise
        except TritonError as error:
            # For a config that it refuses, Triton gives the cause only in its log.
            lines = " | ".join(complaints_since(triton, offset)) or error.detail.strip()
            # A Python model's traceback comes first there, and would bury its cause.
            cause, is_python, _ = error.detail.partition("\n\nAt:")
            lines = " ".join(cause.split()) if is_python else lines
            return ModelResult(name, "", Verdict.INCONCLUSIVE, f"Triton could not load it: {lines}", errored=True)
        return None

    def _with_predecessor(
        self, server: TritonServer, settings: Settings, result: ModelResult, on_step: Callable[[ProbeEvent], None]
    ) -> ModelResult:
        model = self.repository.models.get(result.name)
        if model is None or model.is_ensemble or (previous := replaced_version(model, result)) is None:
            return result
        config = raised_config(model, self.max_batch_size) or model.written
        return compare_versions(server, settings, config, result, previous, on_step)

    def _why_nothing_to_check(self, selection: Selection) -> str:
        path, present = self.repository.path, list(self.repository.models)
        if not selection.chosen:
            return f"nothing was checked: {path} holds no TensorRT model; name a model of another backend with --model"
        if absent := [name for name in selection.chosen if name not in present]:
            return f"nothing was checked: {path} has no model {absent[0]!r}, only {present}; correct --model"
        return "nothing was checked: every chosen model is excluded"


def refusal(findings: list[Finding]) -> Report:
    """The report of a canary that lint stopped."""
    reasons: dict[str, list[str]] = {}
    for finding in findings:
        if finding.is_error:
            reasons.setdefault(finding.model, []).append(f"{finding.message} [{finding.code}]")
    results = (
        ModelResult(name, "", Verdict.INCONCLUSIVE, "lint: " + "; ".join(messages), errored=True)
        for name, messages in reasons.items()
    )
    return Report(tuple(results), error="lint found errors, so no Triton was started; --no-lint starts it regardless")


def _throwaway(launch: Launch, repository: Path) -> AbstractContextManager[Throwaway]:
    if launch.command:
        return child_triton(launch, repository)
    from validator.canary.container import container_triton

    return container_triton(launch, repository)
