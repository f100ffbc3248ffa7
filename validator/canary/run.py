"""Check a candidate repository on a throwaway Triton."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from validator.canary.launch import Launch, StartFailed, Throwaway, complaints_since, explain_silence, wait_for_address
from validator.canary.predecessor import compare_versions, replaced_version
from validator.canary.process import child_triton
from validator.canary.selection import Selection, passed_over, raised_config, select
from validator.check.options import CheckOptions, ProbeEvent, new_seed
from validator.check.server import check_server
from validator.core.errors import TritonError, TritonUnreachable
from validator.core.results import ModelResult, Report, Verdict
from validator.core.settings import Settings
from validator.lint.rules import Finding, Repository, lint
from validator.triton.server import TritonServer

_log = logging.getLogger(__name__)
_THOROUGH = CheckOptions(extra_sizes=tuple(range(1, 65)), passes=2)
"""An engine can be wrong at one size only, and its kernels can change once a size has run."""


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
