"""Take the checks through one case's table."""

from collections.abc import Callable, Mapping, Sequence

from validator.check.checks import accuracy, agreement, batch, batch_precision, exceptions, finite, merged, repeatable
from validator.check.checks.base import Asking, CheckResult, Results, need_after
from validator.check.table import Comparison, Kind, Need, Predictions, Probe, Table
from validator.inputs.batches import EVERY_SIZE_UP_TO, covering

WITHOUT_REFERENCE: Mapping[str, Callable[[Table, Results], Asking[CheckResult]]] = {
    "finite": finite.check,
    "repeatable": repeatable.check,
    "batch": batch.check,
    "merged": merged.check,
}
"""They cannot see a reference, so none can make them milder."""
WITH_REFERENCE: Mapping[str, Callable[[Table, Comparison, Results], Asking[CheckResult]]] = {
    "batch_precision": batch_precision.check,
    "accuracy": accuracy.check,
}


def evaluate(table: Table, comparison: Comparison, predictions: Predictions) -> Results | Sequence[Probe]:
    """The result of each check, or else the next probes that one of them wants."""
    steps = _all_checks(table, comparison, predictions)
    try:
        while True:
            if wanted := [probe for probe in next(steps) if probe not in table.asked]:
                return wanted
    except StopIteration as end:
        results: Results = end.value
        return results


def _all_checks(table: Table, comparison: Comparison, predictions: Predictions) -> Asking[Results]:
    results: dict[str, CheckResult] = {}
    for name, blind in WITHOUT_REFERENCE.items():
        results[name] = yield from blind(table, results)
    for name, informed in WITH_REFERENCE.items():
        results[name] = yield from informed(table, comparison, results)
    results |= yield from exceptions.apply(table, comparison, results)
    yield _other_samples(table, need_after(results))
    yield from agreement.ask(table, predictions, results)
    return results | {"finite": finite.in_batches(results["finite"], results["batch"])}


def _other_samples(table: Table, need: Need) -> list[Probe]:
    """The user's samples that no check needed, alone and in a batch. They come last, so that no cap waits for them."""
    setup, probes = table.setup, []
    for start in range(setup.pool, setup.real_samples, setup.pool):
        samples = tuple(range(start, min(start + setup.pool, setup.real_samples)))
        probes.append(Probe(samples, Kind.ALONE, need=need))
        if (size := min(setup.largest, max(EVERY_SIZE_UP_TO, setup.base))) > 1 and not setup.is_mixed:
            probes += [Probe(each.samples, need=need) for each in covering(size, samples, at_least=1)]
    return probes
