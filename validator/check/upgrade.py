"""Which models are new since the baseline, and which are missing. Another Triton may stand for the baseline."""

from collections.abc import Callable, Collection
from dataclasses import replace

from validator.core.errors import TritonError, UsageError
from validator.core.results import ModelResult, Report, Verdict
from validator.core.settings import Settings
from validator.repository.baselines import recorded_models
from validator.triton.served import discover
from validator.triton.server import TritonServer

_UNCHECKED = "It has earlier answers, and was not checked: name it with --model, or give the settings of `record`"
_ALL_NEW = "Nothing was compared: no model that was checked has earlier answers"
_MISSING = "Missing: it has earlier answers, and is not served. If that is meant, --exclude it"


def against_earlier(settings: Settings, check: Callable[[], Report]) -> Report:
    """`settings` are the user's own."""
    if (earlier := _earlier_models(settings)) is None:
        return check()
    if (report := check()).error:
        return report
    wanted = {name for name in earlier if name in (settings.model or [name]) and name not in settings.exclude}
    results = [_placed(result, earlier, wanted) for result in report.models]
    for name in wanted - set(report):
        summary = _UNCHECKED if name in report.left_out else _MISSING
        results.append(_placed(ModelResult(name, "", Verdict.INCONCLUSIVE, summary), earlier, wanted))
    if {result.against_baseline for result in results} - {None} == {"new"}:
        results = [_not_passed(result) for result in results]
    return replace(
        report,
        models=tuple(sorted(results, key=lambda result: result.name)),
        left_out=tuple(name for name in report.left_out if name not in wanted),
    )


def _not_passed(result: ModelResult) -> ModelResult:
    return result.overruled(Verdict.INCONCLUSIVE, _ALL_NEW) if result.verdict is Verdict.HEALTHY else result


def _placed(result: ModelResult, earlier: Collection[str], wanted: Collection[str]) -> ModelResult:
    if result.against_baseline or (result.verdict is Verdict.SKIPPED and result.name not in wanted):
        return result
    if result.name not in earlier:
        return replace(result, against_baseline="new" if result.checks else None)
    if result.max_batch_size is not None or result.summary is _UNCHECKED:
        return replace(result, against_baseline="not_compared")
    result = result.overruled(Verdict.INCONCLUSIVE, _MISSING) if result.verdict is Verdict.SKIPPED else result
    return replace(result, against_baseline="missing")


def _earlier_models(settings: Settings) -> Collection[str] | None:
    if settings.baseline:
        return recorded_models(settings.baseline)
    if not ((named := settings.defaults.reference) and named.is_namesake and named.triton):
        return None
    try:
        with TritonServer(other := settings.for_other_triton(named.triton, named)) as server:
            return {model.name for model in discover(server, other).targets}
    except (TritonError, UsageError):
        return None  # Each model's verdict says why.
