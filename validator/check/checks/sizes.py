"""Search the batch sizes under some limits: sweep them, confirm what looks wrong, and climb to the safe size."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from validator.check.arithmetic.grades import (
    LEAST_FAILING,
    Assessment,
    Grade,
    assess,
    assess_unconfirmed,
    is_fault,
    severity,
    worst_of,
)
from validator.check.arithmetic.limits import Limits
from validator.check.arithmetic.outputs import OutputKey, Statistic
from validator.check.checks.base import TOO_BUSY, Asking, CheckResult, doubt, not_run, off_by
from validator.check.checks.intermittent import intermittent
from validator.check.table import MOST_ROUNDS, Answer, Cause, Kind, Need, Probe, Table, rows_of
from validator.core.results import Gap, GapKind, Outcome
from validator.core.text import spans
from validator.inputs.batches import EVERY_SIZE_UP_TO, covering, rotations, swept_sizes
from validator.runners.base import AsSent

_CERTAIN = 16
"""That a size has run as sent. Each batch that only possibly did earns one point."""
_CONFIDENCE_IN_SWEEP, _CONFIDENCE_IN_CLIMB = 3, 4
_MOST_FOLLOW_UPS = 4
_NO_GAPS_UP_TO = 64
"""Every size costs the square of the limit in rows. Above this, the gaps are bisected."""
_WAITS_FOR_A_QUEUE = 3
_ROWS_IF_ERRATIC = 32


class Sizes:
    """A right answer counts for its size if it may have run as sent, and a wrong one only if it surely did."""

    def __init__(
        self, table: Table, answers: Sequence[Answer], limits: Limits, calibrated: Collection[OutputKey] = ()
    ) -> None:
        self.table, self.limits, self._calibrated, self._base = table, limits, calibrated, table.setup.base
        self.samples = sorted({row.sample for each in answers if each.probe.kind is Kind.ALONE for row in each.rows})
        self.counted: dict[int, list[Answer]] = defaultdict(list)
        self.merged: list[Answer] = []
        """Those that may have run at another size than they were sent at."""
        for answer in (each for each in answers if each.rows):
            kind = answer.probe.kind
            if kind is Kind.BATCH and (answer.is_sure or (answer.as_sent.value and not answer.is_wrong(limits))):
                if answer.size > 1:
                    self.counted[answer.size].append(answer)
            elif kind in (Kind.BATCH, Kind.BARE, Kind.TOGETHER):
                self.merged.append(answer)
        self.wrong_when_merged = [each for each in self.merged if each.is_wrong(limits) and not each.may_be_padded]

    def assess(self, answers: Sequence[Answer]) -> Assessment | None:
        return assess(rows_of(answers), self.limits, self.table.available, self._calibrated)

    def at(self, size: int, purpose: str | None = None) -> list[Answer]:
        return [each for each in self.counted.get(size, ()) if purpose in (None, each.probe.purpose)]

    def look_off(self, answers: Sequence[Answer]) -> bool:
        return any(answer.looks_off(self.limits) for answer in answers)

    def fresh(self, number: int) -> Asking[list[int]]:
        """The samples of a round that can be judged, or else all that can."""
        yield [Probe(samples := self.table.round(number), Kind.ALONE)]
        usable = [sample for sample in samples if sample in self.samples]
        return usable if len(usable) >= min(LEAST_FAILING, self.table.available) else self.samples

    def search(self, remedy: str) -> Asking[CheckResult]:
        """`remedy` is what would settle a doubt."""
        if fault := (yield from self._find_fault()):
            return (yield from self._climb(fault))
        batches = [answer for answers in self.counted.values() for answer in answers]
        followed = (self.assess(self.at(size)) for size in self.counted if self.at(size, "confirm"))
        rest = assess_unconfirmed(rows_of(batches), self.limits, self.table.available)
        assessment = worst_of([*(replace(each, grade=min(each.grade, Grade.DOUBT)) for each in followed if each), rest])
        sizes = yield from intermittent(self.table, batches, self.limits)
        gaps, errors = tuple(self._gaps()), self.table.refused(Cause.ERROR)
        if assessment and assessment.grade:
            result = doubt(f"in batches of {assessment.row.size}", assessment, remedy, self.table.setup)
            return replace(result, gaps=gaps, sizes_in_doubt=self._in_doubt(), intermittent=sizes, errored=bool(errors))
        if errors:
            return replace(not_run(errors[min(errors)].why, *gaps), blocks_pass=True, errored=True)
        if self._left_too_much():
            return replace(not_run(TOO_BUSY, *gaps), blocks_case=True)
        if assessment:
            return CheckResult(Outcome.PASSED, assessment=assessment, gaps=gaps)
        setup = self.table.setup
        if setup.largest == 1 < setup.layout.largest and not (setup.is_mixed or setup.layout.joins_rows):
            return replace(not_run("No batch could be sent", *gaps), blocks_case=True)
        return not_run("no batch above 1 ran", *gaps)

    def _find_fault(self) -> Asking[Assessment | None]:
        """What is over the limit is settled before the sweep goes on, since more wrong batches could hurt clients."""
        setup = self.table.setup
        for size in self._worst_sizes(over_limit=True) or [setup.largest] * setup.is_obvious:
            if fault := (yield from self._confirm(size)):
                return fault
        yield setup.sweep
        yield [replace(each, turn=-1) for each in setup.sweep if each.size in self.table.refused(Cause.LOAD)]
        for size in sorted({*(probe.size for probe in setup.sweep), *setup.required} - {1}):
            if size in setup.required:
                yield from self._insist(size, max(2, setup.instances), _CERTAIN)
            elif size <= EVERY_SIZE_UP_TO and (self.at(size) or self.wrong_when_merged):
                # A merged batch that went wrong may have had a size that our own only seemed to run at.
                yield from self._insist(size, 0, _CERTAIN if self.wrong_when_merged else _CONFIDENCE_IN_SWEEP)
        if (merged := self.table.refused(Cause.MERGED).keys() - {1}) and not self.counted:
            yield from self._insist(min(merged), 1, 1)  # With no batch there is no verdict.
        for size in self._worst_sizes(over_limit=False):
            if fault := (yield from self._confirm(size)):
                return fault
        return None

    def _worst_sizes(self, over_limit: bool) -> list[int]:
        """The two worst for each output and statistic, and any at which a fault is already confirmed."""
        seen = {size: [each for each in at if each.probe.purpose != "confirm"] for size, at in self.counted.items()}
        seen = {size: answers for size, answers in seen.items() if self.look_off(answers)}
        worst: set[int] = set()
        for key, limit in self.limits.items():
            sizes = [size for size in seen if not over_limit or any(each.is_wrong({key: limit}) for each in seen[size])]
            scores = {size: score for size in sizes if (score := severity(rows_of(seen[size]), key, limit))}
            worst.update(sorted(scores, key=lambda size: -scores[size])[:2])
        confirmed = (size for size in sorted(self.counted) if is_fault(self.assess(self.at(size, "confirm"))))
        return [*confirmed, *sorted(worst)[:_MOST_FOLLOW_UPS]]

    def _confirm(self, size: int) -> Asking[Assessment | None]:
        """Only probes that were sent after a doubt arose can prove it: fresh samples, each in every row."""
        answers = self.at(size, "confirm")
        if is_fault(assessment := self.assess(answers)):
            return assessment
        # NaN may need the very sample that showed it.
        culprits = [row.sample for row in rows_of(self.at(size)) if math.inf in row.difference.errors.values()][:1]
        # The first pool has a turn too, since the fault may need its samples, such as the only ones with padding.
        for number in range(MOST_ROUNDS) if self.table.setup.is_obvious else (*range(1, MOST_ROUNDS), 0):
            samples = list(dict.fromkeys([*(yield from self.fresh(number)), *culprits]))
            for turn in range(2):
                yield list(self._each_after_a_single_row(size, samples, turn))
                if not any(each.is_wrong(self.limits) for each in answers):
                    break
            if not (
                (assessment := self.assess(self.at(size)))
                and assessment.grade
                and assessment.error > assessment.limit.fault
            ):
                break
        return None

    def _each_after_a_single_row(self, size: int, samples: Sequence[int], turn: int) -> Iterator[Probe]:
        """A stale buffer shows only after a smaller batch."""
        for number, batch in enumerate(rotations(size, samples)):
            if number % 2 == 0 and size > self._base:
                yield self.table.alone(batch.samples[0], f"before {size}", turn, Need.SPARE)
            yield Probe(batch.samples, Kind.BATCH, "confirm", turn)

    def _insist(self, size: int, at_least: int, confidence: int, turn: int = 0) -> Asking[None]:
        """With `at_least`, send every sample. Then go on until the size can be trusted to have run as sent."""
        pool = self.table.round(0)
        batches, answered = covering(size, pool[turn:] + pool[:turn], at_least), {each.probe for each in self.at(size)}
        least = len(batches) if at_least else 0
        for number in range(least + confidence):
            if number >= least and self._confidence(size) >= confidence:
                return
            probe = Probe(
                batches[number % len(batches)].samples, Kind.BATCH, f"insist {turn}", number, patience=_CERTAIN
            )
            yield [probe]
            if probe not in answered:
                return

    def _confidence(self, size: int) -> int:
        return sum(_CERTAIN if each.as_sent.value >= AsSent.LIKELY.value else 1 for each in self.at(size))

    def _climb(self, fault: Assessment) -> Asking[CheckResult]:
        """From the smallest size, to the first that is not right."""
        table, right, stop, caveat = self.table, self._base, fault.row.size, ""
        is_erratic = not all(each.is_wrong(self.limits) for each in self.at(stop) if each.is_sure)
        if (bound := self._bound_from_merges(is_erratic)) < stop:
            stop, caveat = bound, "where a probe went wrong among clients' requests"
        rungs = {*swept_sizes(right, table.setup.largest), *self.counted}
        # Once a probe was spared for the clients' sake, so are the sizes between those of the sweep.
        if stop <= _NO_GAPS_UP_TO and not any(probe.need is Need.SPARE for probe in table.skipped):
            rungs.update(range(stop))
        while stop - right > 1:
            size = min((rung for rung in rungs if right < rung < stop), default=(right + stop) // 2)
            assessment, why = yield from self._try_rung(size, is_erratic)
            right, stop = (right, size) if why or assessment else (size, stop)
            fault, caveat = (assessment, "") if assessment else (fault, why or caveat)
        # Now that nothing depends on it, chart the other sizes.
        yield [replace(probe, need=Need.LATER) for probe in table.setup.sweep]
        sizes = (size for size in range(self._base, stop) if size <= right and size not in table.refused(Cause.PROFILE))
        wrong = {size for size in self.counted if any(each.is_wrong(self.limits) for each in self.at(size))}
        first = min([fault.row.size, *(size for size in wrong if size > right)])
        more = " or more" * (first < table.setup.largest and wrong >= {size for size in self.counted if size > first})
        return CheckResult(
            Outcome.FAILED,
            f"Wrong in batches of {first}{more}: {off_by(fault)}",
            fault,
            max(sizes, default=None),
            details=(f"The safe size stays below {stop}, {caveat}",) * bool(caveat),
            sizes_wrong=frozenset({fault.row.size, *wrong}),
            sizes_in_doubt=self._in_doubt(),
            errored=bool(table.refused(Cause.ERROR)),
        )

    def _bound_from_merges(self, is_erratic: bool) -> int:
        """A wrong answer that was merged ran at some larger size, so it seldom says which."""
        bounds = [self.table.setup.largest]
        for answer in self.wrong_when_merged:
            if is_erratic:  # A right answer at the next try would clear nothing.
                bounds.append(max(answer.size, self._base + 1))
            elif answer.clients == 1:  # A lone client adds one row at most.
                bounds.append(answer.size + 1)
        return min(bounds)

    def _try_rung(self, size: int, is_erratic: bool) -> Asking[tuple[Assessment | None, str]]:
        """A fault, or why the size is not known to be right. With a fault at a larger size, one sample is enough."""
        table, answers = self.table, self.at(size)
        assessment = self.assess(answers) if self.look_off(answers) else None
        if assessment and _is_over(assessment):
            return replace(assessment, grade=Grade.FAULT), ""
        # Clients seldom run at exactly a large size, so there one execution of it is very likely ours.
        confidence = _CONFIDENCE_IN_CLIMB if size <= EVERY_SIZE_UP_TO else 1
        yield [table.alone(0, "before rung", size, Need.SPARE)]
        batches = max(max(4, _ROWS_IF_ERRATIC // size) if is_erratic else 2, table.setup.instances)
        # A cap is for good, so a queue that is full for a few seconds must not lower it.
        for turn in range(_WAITS_FOR_A_QUEUE):
            yield from self._insist(size, batches, confidence, turn)
            if answers:
                break
        is_unsettled = self._confidence(size) < confidence and not (assessment and assessment.grade)
        if is_unsettled and any(each.size == size for each in self.wrong_when_merged):
            return None, "which went wrong too, though clients' requests may have been merged with it"
        if not answers and size not in table.refused(Cause.PROFILE):
            refusal = table.refused(*Cause).get(size)
            return None, f"which could not be checked: {refusal.why if refusal else 'the response cache answered'}"
        # Labels are judged by a vote, which needs each sample in every row.
        if assessment and not assessment.grade and (fault := (yield from self._confirm(size))):
            return fault, ""
        return None, f"which is in doubt: {off_by(assessment)}" if assessment and assessment.grade else ""

    def _in_doubt(self) -> frozenset[int]:
        assessments = {size: self.assess(answers) for size, answers in self.counted.items() if self.look_off(answers)}
        return frozenset(
            size for size, assessment in assessments.items() if assessment and assessment.grade and size > self._base
        )

    def _unsent(self) -> dict[int, str]:
        """For the load."""
        refused, largest = self.table.refused(Cause.LOAD, Cause.MERGED), self.table.setup.largest
        left = {size: each.why for size, each in refused.items() if size > self._base and size not in self.counted}
        if largest in left:  # With the sizes between those of the sweep.
            left = dict.fromkeys(range(max([self._base, *self.counted]) + 1, largest), left[largest]) | left
        return left

    def _gaps(self) -> Iterator[Gap]:
        left, swept = self._unsent(), {probe.size for probe in self.table.setup.sweep}
        for why in dict.fromkeys(left.values()):
            sizes = spans(size for size in left if left[size] == why)
            yield Gap(f"batches of {sizes}", why, GapKind.BATCHES)
        known = {self._base, *swept, *self.counted, *left}
        unswept = [size for size in range(self._base, self.table.setup.largest) if size not in known]
        if unswept and self.table.setup.is_thorough:
            many = f"{len(unswept)} batch sizes from {unswept[0]} to {unswept[-1]}"
            yield Gap(f"batches of {spans(unswept)}" if spans(unswept).count(",") < 2 else many, "use --all-sizes")

    def _left_too_much(self) -> bool:
        """No batch, or sizes that clients run and that we dared not send."""
        left, clients = self._unsent(), max(each.clients for each in self.table.answers)
        sent = max([self._base, *self.counted, *self.table.refused(Cause.MERGED)])
        return bool(left) and (not self.counted or sent < min(clients, max(left)))


def _is_over(assessment: Assessment) -> bool:
    return is_fault(assessment) or (
        assessment.error > assessment.limit.fault and assessment.key.statistic is not Statistic.SHARE
    )
