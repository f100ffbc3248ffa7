"""Send the probes that checks want, and add what comes back to the table. Only this side knows of clients."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from validator.check.arithmetic.limits import Limits
from validator.check.arithmetic.outputs import scales_of
from validator.check.checks import agreement
from validator.check.measure import Exhibits, Measure, evidence_alone
from validator.check.pool import Pool
from validator.check.prober import OnlyCached, Response, one_ran_as_sent
from validator.check.table import (
    MOST_ROUNDS,
    Answer,
    Cause,
    Comparison,
    Kind,
    Need,
    Prediction,
    Predictions,
    Probe,
    Refusal,
    Setup,
    Table,
)
from validator.core.errors import InferenceError, Unsafe
from validator.core.tensors import Tensors
from validator.inputs.batches import EVERY_SIZE_UP_TO
from validator.inputs.constraints import is_crash, is_outside_profiles
from validator.inputs.source import nudged
from validator.runners.base import AsSent

ALWAYS_MERGED = "Triton merged our probes with clients' requests"
_PATIENCE_FOR_A_NEW_SIZE = 3
_GUARDS_PER_INSTANCE = (0, 0, 1, 1, 2, 2)
"""By the tries that did not merge. With no queue delay, requests merge only while every instance is busy."""
_TRIES_BESIDE_CLIENTS = 2
_CHEAP_SECONDS = 2.0
"""On a starved host a fast engine can finish each request before the next arrives, twenty tries in a row."""


class Run:
    def __init__(self, pool: Pool, measure: Measure, setup: Setup, predictions: Predictions) -> None:
        self.pool, self._measure, self._prober, self._layout = pool, measure, pool.prober, pool.layout
        self.table = Table(setup, max(MOST_ROUNDS * setup.pool, setup.real_samples))
        is_recorded = pool.is_from_baseline
        info, adapter = pool.reference.baseline_info if is_recorded else pool.reference.info, pool.reference.adapter
        self.comparison = Comparison(
            scales_of(measure.reference_rules),
            is_onnx_runtime=bool(info and info.is_onnx_runtime),
            can_simulate=bool(info and (info.onnx_path or info.is_earlier) and adapter and not is_recorded),
            is_earlier=bool(info and info.is_earlier),
            knows_side=not info or info.knows_side,
        )
        self._predictions, self.exhibits = predictions, Exhibits(pool)
        self._limits: Limits = {}
        self._reference_limits: Limits = {}
        self._admitted = self._misses = 0
        self._wrong_in_a_row: dict[int, list[AsSent]] = defaultdict(list)
        """By size, the answers that likely ran as sent. Two of them count as one that surely did."""
        predictions.numbers.clear()

    def start(self, limits: Limits) -> None:
        self._limits = limits
        self._admit()

    def send_all(self, probes: Sequence[Probe], limits: Limits, reference_limits: Limits) -> None:
        """It stops at the first surprise, after which the checks may want others."""
        self._limits, self._reference_limits, table = limits, reference_limits, self.table
        for probe in dict.fromkeys(probes):
            table.asked.add(probe)
            if not self._is_needed(probe):
                table.skipped.add(probe)
                continue
            answers, refusals = len(table.answers), len(table.refusals)
            self._send(probe)
            new = zip(table.answers[answers:], self.comparison.answers[answers:], strict=True)
            if table.refusals[refusals:] or any(self._looks_off(*each) for each in new):
                return

    def _is_needed(self, probe: Probe) -> bool:
        prober = self._prober
        if probe.need is Need.LATER and prober.options.can_contain and self._layout.declared:
            return False
        is_joinable = probe.size < self._layout.largest or probe.kind is not Kind.BATCH
        may_spoil = prober.clients and prober.has_seen_wrong_batch and is_joinable
        return probe.need is Need.ALWAYS or not may_spoil or probe.kind in (Kind.ROUNDED, Kind.ON_REFERENCE)

    def _send(self, probe: Probe) -> None:
        try:
            samples = self._samples_for(probe)
            match probe.kind:
                case Kind.BATCH:
                    self._batch(probe, samples)
                case Kind.BARE:
                    self._add(probe, samples, self._prober.send(self._layout, self._inputs(samples)))
                case Kind.TOGETHER:
                    self._together(probe, samples)
                case Kind.OVERLAPPING:
                    self._overlapping(probe, samples)
                case Kind.NUDGED:
                    self._nudged(probe, samples[0])
                case Kind.ROUNDED | Kind.ON_REFERENCE:
                    self._on_reference(probe, samples)
        except InferenceError as error:
            self._refuse(probe, Cause.LOAD, str(error))

    def _samples_for(self, probe: Probe) -> list[int]:
        """New ones are first sent alone. Where they have run out, others stand in."""
        pool, table = self.pool, self.table
        if len(pool.entries) < (needed := min(max(probe.samples) + 1, table.available)):
            with suppress(InferenceError):
                pool.grow_to(needed)
            table.available = table.available if len(pool.entries) >= needed else len(pool.entries)
        self._admit()
        samples = [sample % len(pool.entries) for sample in probe.samples]
        if probe.kind is not Kind.ALONE:
            pool.recall(set(samples), table.setup.pool)
            if not all(pool.entries[sample].alone for sample in samples):
                raise InferenceError("a sample that was answered before is refused now")
        else:
            pool.recall((), table.setup.pool)
        return samples

    def _admit(self) -> None:
        """Add each new sample's answer alone."""
        pool, measure, predictions, base = self.pool, self._measure, self._predictions, self._layout.smallest
        for sample in range(self._admitted, len(pool.entries)):
            entry, self._admitted = pool.entries[sample], sample + 1
            assert entry.alone
            probe, as_sent = Probe((sample,) * base, Kind.ALONE), AsSent.SURE if entry.ran_alone else AsSent.POSSIBLY
            answer = Answer(probe, measure.alone(sample, entry.alone.request), as_sent, self._prober.clients)
            against = measure.against_reference([sample], [entry.outputs], entry.alone.request)
            self.comparison.samples.update(row.sample for row in against)
            if entry.is_from_baseline and entry.sample.noise:
                self.comparison.noise.append(entry.sample.noise)
            if entry.sample.name in predictions.expected:
                predictions.numbers[entry.sample.name] = sample
            compared = replace(answer, rows=[replace(row, size=base) for row in against])
            self._append(answer, compared, [sample], [entry.outputs])
            for other in entry.others:
                self._add(replace(probe, kind=Kind.BARE), probe.samples, other)
            pool.entries[sample] = replace(entry, others=())  # Outputs can be large.

    def _batch(self, probe: Probe, samples: Sequence[int]) -> None:
        table, size = self.table, probe.size
        if size in table.refused(Cause.PROFILE, Cause.ERROR):
            return None
        for is_last_try in (False, True):
            try:
                return self._until_it_counts(probe, samples)
            except Unsafe:
                raise
            except OnlyCached as error:
                if size == table.setup.base or self._has_answer_at(size) or len(set(samples)) == 1:
                    return None
                if self._prober.clients:  # The one answer that the engine gave was merged.
                    return self._refuse(probe, Cause.MERGED, ALWAYS_MERGED)
                failure = str(error)
            except InferenceError as error:
                # The shape ran alone, so it is the size, though the refusal may name the first profile's lengths.
                if is_outside_profiles(str(error)):
                    return self._refuse(probe, Cause.PROFILE, str(error))
                failure = f"Batch {size} failed: {error}"
            if is_last_try:
                self._refuse(probe, Cause.ERROR, failure)
        return None

    def _until_it_counts(self, probe: Probe, samples: Sequence[int]) -> None:
        """A right answer counts if it may have run as sent, and a wrong one only once it has."""
        prober, wrong = self._prober, self._wrong_in_a_row[probe.size]
        # Guard requests cost two full batches, which a large size that may simply never run is not worth.
        is_new = 1 < probe.size <= EVERY_SIZE_UP_TO and not self._has_answer_at(probe.size)
        patience = max(probe.patience, _PATIENCE_FOR_A_NEW_SIZE * is_new)
        for response in prober.tries(self._layout, self._inputs(samples)):
            answer, compared = self._measured(probe, samples, response)
            is_wrong = answer.is_wrong(self._limits) if answer.rows else compared.is_wrong(self._reference_limits)
            if response.weight >= AsSent.LIKELY.value:
                wrong[:] = [*wrong, response.as_sent] if is_wrong else []
            if is_wrong and one_ran_as_sent(wrong):
                wrong.clear()
                answer = replace(answer, as_sent=AsSent.SURE)
                compared = replace(answer, rows=compared.rows)
            self._append(answer, compared, samples, response.rows)
            if self._looks_off(answer, compared):
                prober.blame(response)
                if answer.is_sure or (response.weight and not is_wrong):
                    entries = [self.pool.entries[sample] for sample in samples]
                    self.exhibits.keep(answer if answer.rows else compared, entries, response.rows, is_wrong)
            elif response.weight:
                prober.clear(response)
            if answer.is_sure or (response.weight and not is_wrong):
                return
            if not (patience := patience - (not is_wrong)):
                break
        self._refuse(probe, Cause.MERGED, ALWAYS_MERGED)

    def _together(self, probe: Probe, samples: Sequence[int]) -> None:
        """With patience, until they merge or the tries get costly."""
        prober, began, rng = self._prober, self._prober.busy_seconds, np.random.default_rng(probe.turn)
        instances, were_all_answered = self.table.setup.instances, True
        for tries in range(min(probe.patience, _TRIES_BESIDE_CLIENTS if prober.clients else probe.patience)):
            is_cheap = were_all_answered and prober.busy_seconds - began < _CHEAP_SECONDS
            if self.table.crash_when_together or (tries >= len(_GUARDS_PER_INSTANCE) and not is_cheap):
                return
            least_ahead = _GUARDS_PER_INSTANCE[min(self._misses, len(_GUARDS_PER_INSTANCE) - 1)]
            samples = rng.permutation(samples).tolist() if tries else samples
            try:
                response = prober.send_together(self._layout, self._inputs(samples), least_ahead * instances)
            except InferenceError as error:
                were_all_answered = False
                self._refuse(probe, Cause.ERROR if is_crash(str(error)) else Cause.LOAD, str(error))
                continue
            self._misses += response.as_sent is not AsSent.MERGED
            answer = self._add(probe, samples[: len(response.rows)], response)
            if response.as_sent is AsSent.MERGED or answer.is_wrong(self._limits):
                return

    def _overlapping(self, probe: Probe, samples: Sequence[int]) -> None:
        """Each request has other samples, so that one cannot pass for another."""
        setup = self.table.setup
        # Those that must wait for an instance keep it busy, unless a batcher would merge them meanwhile.
        each = 1 if self._prober.has_batcher and probe.size < self._layout.largest else 2
        count = min(
            each * setup.instances, setup.pool, 2 * self._prober.max_bytes // (probe.size * self.pool.row_bytes)
        )
        requests = [[(sample + turn) % setup.pool for sample in samples] for turn in range(max(2, count))]
        responses = self._prober.send_overlapping(self._layout, list(map(self._inputs, requests)))
        for rows, response in zip(requests, responses, strict=True):
            self._add(probe, rows, response)

    def _nudged(self, probe: Probe, sample: int) -> None:
        entry = self.pool.entries[sample]
        if inputs := nudged(entry.sample.inputs, np.random.default_rng([sample, probe.turn])):
            self._add(probe, [sample], self.pool.ask_nudged(entry, inputs))

    def _on_reference(self, probe: Probe, samples: Sequence[int]) -> None:
        reference, inputs = self.pool.reference, self._inputs(samples)
        if probe.kind is Kind.ON_REFERENCE:
            rows = reference.answers(inputs)
        else:
            rounded = reference.adapter.rounded(inputs[0]) if reference.adapter else {}
            rows = [{**self.pool.entries[samples[0]].reference, **rounded}] if rounded else []
            self.comparison.can_simulate = bool(rounded)
        if rows:
            self.comparison.own.append(Answer(probe, self._measure.against_reference(samples, rows, 0)))

    def _add(self, probe: Probe, samples: Sequence[int], response: Response) -> Answer:
        answer, compared = self._measured(probe, samples, response)
        self._append(answer, compared, samples, response.rows)
        return answer

    def _measured(self, probe: Probe, samples: Sequence[int], response: Response) -> tuple[Answer, Answer]:
        """Against the samples alone, and against the reference."""
        measure, clients = self._measure, self._prober.clients
        rows = measure.against_alone(samples, response.rows, response.request, self._limits)
        probe = replace(probe, samples=tuple(samples)) if probe.kind is Kind.TOGETHER else probe
        answer = Answer(probe, rows, response.as_sent, clients, measure.is_reshaped(samples, response.rows))
        if probe.kind is Kind.NUDGED:  # The reference has not seen these inputs.
            return answer, replace(answer, rows=())
        return answer, replace(answer, rows=measure.against_reference(samples, response.rows, response.request))

    def _append(self, answer: Answer, compared: Answer, samples: Sequence[int], rows: Sequence[Tensors]) -> None:
        self.table.answers.append(answer)
        self.comparison.answers.append(compared)
        kind, is_batch = answer.probe.kind, answer.size > self.table.setup.base
        if (is_batch or not answer.is_sure) and kind not in (Kind.ALONE, Kind.NUDGED):
            self._prober.has_seen_wrong_batch |= self._looks_off(answer, compared)
        is_alone = kind is Kind.ALONE or answer.probe.purpose == agreement.AGAIN
        ran_as_meant = (kind, answer.as_sent) in ((Kind.BATCH, AsSent.SURE), (Kind.TOGETHER, AsSent.MERGED))
        if is_alone or (is_batch and ran_as_meant and not self._layout.lists_entries):
            self._predict(answer, dict(zip(samples, rows, strict=True)), is_alone)

    def _predict(self, answer: Answer, rows: Mapping[int, Tensors], is_alone: bool) -> None:
        """Note what the last row of each sample that counts predicts."""
        predictions = self._predictions
        for sample, outputs in rows.items():
            entry = self.pool.entries[sample]
            if (source := entry.sample.name) not in predictions.expected:
                continue
            if marks := {
                term: mark for term in predictions.terms or () if (mark := term.mark(outputs, entry.reference))
            }:
                predictions.rows.append(Prediction(source, answer.size, is_alone, answer.is_sure, marks))
            differing = [term.output for term, (agreed, of) in marks.items() if agreed != of]
            if differing and answer.probe.kind is Kind.ALONE and len(predictions.shown) < agreement.NAMED:
                predictions.shown[source] = evidence_alone(self._layout, entry, differing[0])

    def _looks_off(self, answer: Answer, compared: Answer) -> bool:
        return answer.looks_off(self._limits) if answer.rows else compared.is_wrong(self._reference_limits)

    def _has_answer_at(self, size: int) -> bool:
        answers = (each for each in self.table.answers if each.size == size and each.probe.kind is Kind.BATCH)
        return any(each.is_sure or (each.as_sent.value and not each.is_wrong(self._limits)) for each in answers)

    def _refuse(self, probe: Probe, cause: Cause, why: str) -> None:
        self.table.refusals.append(Refusal(probe, cause, why))

    def _inputs(self, samples: Sequence[int]) -> list[Tensors]:
        return [self.pool.entries[sample].sample.inputs for sample in samples]
