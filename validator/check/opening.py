"""Fill the first pool of a case, learning from each refusal what the model accepts."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from validator.check.arithmetic.grades import LEAST_FAILING
from validator.check.arithmetic.limits import is_obvious
from validator.check.arithmetic.outputs import compare, scales_of
from validator.check.arithmetic.recognise import choose_rules, has_nan
from validator.check.pool import HELD_BYTES, Pool
from validator.check.prober import OnlyCached, Prober
from validator.check.reference import CaseReference
from validator.core.errors import InferenceError, SampleError, Unsafe
from validator.core.settings import ModelSettings
from validator.core.tensors import Sample, Shape, is_float, least_bytes
from validator.inputs import shapes
from validator.inputs.batches import POOL
from validator.inputs.constraints import learn, within
from validator.inputs.layout import Layout
from validator.inputs.padding import is_padded, with_padding
from validator.inputs.shapes import ShapeChoice
from validator.inputs.source import SMALL_INTEGERS, supply

Shapes = Mapping[str, Shape]
_ALL_NAN = "The reference gives NaN for these inputs too, so nothing was compared"
_MOST_REFUSALS = 32
_LARGEST_GUESS = 1 / 16
"""Of the limit for one request. A row that is merely a guess must leave room for a batch and a pool."""


@dataclass(frozen=True)
class Case:
    choice: ShapeChoice
    variation: str = ""
    """How its values differ from the usual, in words."""
    is_padded: bool = True
    any_token: bool = False
    varied: str = ""
    """The input that does not get its usual value."""
    is_mixed: bool = False
    """Its samples have several shapes: their own, or these `lengths`."""
    lengths: tuple[int, ...] = ()
    is_unlikely: bool = False
    """It gets few batch sizes, and the model need not take it."""


@dataclass(frozen=True)
class Opened:
    pool: Pool
    shapes: Shapes
    seed: int
    is_obvious: bool
    dislikes_negatives: bool
    """Some inputs with negative values gave NaN and some did not, and no reference says that they should."""


class PoolStarter:
    def __init__(
        self, prober: Prober, layout: Layout, reference: CaseReference, settings: ModelSettings, seed: int
    ) -> None:
        self.recorded = reference.recorded
        self._prober, self._reference, self.settings, self.seed = prober, reference, settings, seed
        self.options, own = prober.options, {spec.name: spec.shape for spec in layout.inputs}
        # A reference may know more of a shape. That makes one more case, and takes none away.
        known = reference.adapter.informed_layout().inputs if reference.adapter else layout.inputs
        layout = replace(layout, inputs=tuple(replace(spec, shape=own[spec.name]) for spec in known))
        self.constraints, self.layout = within(self.options.profile, layout)
        self.declared = self.constraints.bounds
        """The ranges in the config, as against those that refusals reveal."""
        guess = shapes.guessed_choices(known, ())[0].resolve(known, self.constraints)
        self.reference_shapes = {spec.name: guess[spec.name] for spec in known if spec.shape != own[spec.name]}
        self._tried: list[object] = []
        self.generated: list[Shapes] = []
        self.guessed: list[Shapes] = []
        self.padded: list[Shapes] = []
        """The shapes that ran: with generated values; of those, the ones not from the user; and those with padding."""
        self.negatives_gave_nan = self.padding_gave_nan = self.cached_baseline = False
        self._sign_may_matter = True
        """In the present case, so that no other loses its negative inputs."""

    def label(self, case: Case) -> str:
        """Empty for the only case of a model with fixed shapes."""
        shape = shapes.describe(self.layout.inputs, case.choice.resolve(self.layout.inputs, self.constraints))
        return " and ".join(filter(None, ["" if case.is_mixed else shape, case.variation]))

    def is_new(self, case: Case) -> bool:
        return self._identity(case) not in self._tried

    def _identity(self, case: Case) -> object:
        choice = case.choice
        return choice.resolve(self.layout.inputs, self.constraints), case.variation, [*map(id, choice.samples)]

    def learn(self, refusal: str) -> bool:
        learned = learn(self.constraints, refusal, self.layout)
        self.constraints = learned or self.constraints
        return learned is not None

    def open(self, case: Case) -> Opened | None:
        """None if it comes down to a case that has been tried."""
        dislikes_negatives, is_generated = False, not case.choice.samples
        self.constraints, self._sign_may_matter = replace(self.constraints, non_negative=False), True
        for _ in range(_MOST_REFUSALS):
            resolved = case.choice.resolve(self.layout.inputs, self.constraints)
            if not self.is_new(case):
                return None
            self._tried.append(self._identity(case))
            seed = zlib.crc32(repr((self.seed, sorted(resolved.items()), case.variation)).encode())
            samples = self._samples(case, resolved, seed)
            pool = Pool(self._prober, self._layout_for(case.choice, resolved), self._reference, samples, self.settings)
            pool.refusals = [] if case.is_mixed and not is_generated else None
            try:
                was_obvious = self._fill(pool, case)
            except InferenceError as error:
                if isinstance(error, OnlyCached) and (cached := self._probes_for(case, resolved)):
                    self.recorded = [each for each in self.recorded if each[1] is not cached]
                    self.cached_baseline = True
                elif not self.learn(str(error)):
                    raise
            else:
                gave_nan = [not each.reference and has_nan(each.outputs, self.settings) for each in pool.entries]
                if is_generated and self._avoid_nan(any(gave_nan), bool(pool.not_finite), case, resolved):
                    dislikes_negatives = self.constraints.non_negative and any(gave_nan) and not all(gave_nan)
                elif not pool.entries:
                    advice = "give `samples` or an input `range`" if is_generated else "use other `samples`"
                    raise SampleError(f"{_ALL_NAN}; {advice}")
                elif not _finds_uneven_outputs(pool, case):
                    self._note(case, resolved, pool)
                    return Opened(pool, resolved, seed, was_obvious, dislikes_negatives)
            self._tried.pop()
        raise InferenceError("the model refused every shape that its own messages suggested; set `shapes`")

    def _avoid_nan(self, in_engine: bool, in_reference: bool, case: Case, resolved: Shapes) -> bool:
        """Whether other inputs may do. A logarithm gives NaN for negative ones through no fault of the engine."""
        constraints, has_floats = self.constraints, any(is_float(spec.dtype) for spec in self.layout.inputs)
        if (in_engine or in_reference) and has_floats and self._sign_may_matter:
            self.constraints, self._sign_may_matter = replace(constraints, non_negative=True), False
        elif in_engine and constraints.non_negative:  # That was no cure, and it could hide another fault.
            self.constraints = replace(constraints, non_negative=False)
        elif in_reference and is_padded(next(self._samples(case, resolved, self.seed)).inputs):
            self.constraints, self.padding_gave_nan = replace(constraints, without_padding=True), True
        return self.constraints != constraints

    def send_once(self, choice: ShapeChoice) -> None:
        if self._prober.clients and any(spec.is_ragged for spec in self.layout.inputs):
            raise Unsafe("a refusal would fail the clients' requests that it was merged with")
        layout = self._layout_for(choice, choice.pinned)
        self._prober.send(
            layout, [next(self._samples(Case(choice), choice.pinned, self.seed)).inputs] * layout.smallest
        )

    def _fill(self, pool: Pool, case: Case) -> bool:
        """Returns whether a few samples were enough."""
        pool.grow_to(LEAST_FAILING)
        if not pool.entries and pool.not_finite:
            return False
        if not pool.entries:
            raise InferenceError((pool.refusals or ["no sample could be made"])[0])
        if self._prober.is_in_a_hurry and pool.layout.declared and not case.is_mixed and _is_obviously_wrong(pool):
            self._prober.hurry()
            return True
        pool.grow_to(min(POOL, HELD_BYTES // (2 * pool.row_bytes)))
        return False

    def _note(self, case: Case, resolved: Shapes, pool: Pool) -> None:
        pool.refusals = pool.refusals or []
        self.negatives_gave_nan |= self.constraints.non_negative
        if case.choice.samples or case.variation:
            return
        self.generated.append(resolved)
        if not case.choice.from_user:
            self.guessed.append(resolved)
        if any(is_padded(entry.sample.inputs) for entry in pool.entries):
            self.padded.append(resolved)

    def _samples(self, case: Case, resolved: Shapes, seed: int) -> Iterator[Sample]:
        if case.is_mixed:
            return self._mixed_samples(case, seed)
        layout, choice, constraints = self.layout, case.choice, replace(self.constraints, varied=case.varied)
        if not case.any_token:
            limit = min(SMALL_INTEGERS, constraints.index_limit or SMALL_INTEGERS)
            constraints = replace(constraints, index_limit=limit)
        given = choice.samples or self._probes_for(case, resolved)
        samples = supply(layout.inputs, resolved, given, constraints, self.settings, seed)
        if given:
            return (replace(each, expected=layout.specified([each.expected], [each.inputs])[0]) for each in samples)
        # A part of a toy length can be less than one frame of audio.
        is_toy = all(math.prod(shape) < shapes.SECOND_OF_AUDIO for shape in resolved.values())
        is_toy_audio = is_toy and shapes.takes_audio(layout.inputs, [*self.guessed, resolved])
        # Uneven outputs are judged more loosely, and full inputs may give even ones.
        is_loose = layout.learned.uneven and self.padded
        if is_toy_audio or is_loose or constraints.without_padding or not case.is_padded:
            return samples
        return with_padding(samples, layout.inputs, self.settings)

    def _probes_for(self, case: Case, resolved: Shapes) -> Sequence[Sample]:
        """A baseline's, which stand in for generated ones."""
        for recorded, samples in () if case.choice.samples or case.is_mixed else self.recorded:
            is_alike = recorded.variation == case.variation and recorded.shapes.items() <= resolved.items()
            if is_alike and not recorded.is_real:
                return samples
        return ()

    def _mixed_samples(self, case: Case, seed: int) -> Iterator[Sample]:
        """Each of the user's once, or else one of each length in turn."""
        inputs, given = self.layout.inputs, case.choice.samples
        parts = [shapes.sample_choices(inputs, [each])[0][0] for each in given] or map(ShapeChoice, case.lengths)
        supplies = [
            self._samples(replace(case, choice=part, is_mixed=False), part.resolve(inputs, self.constraints), seed + at)
            for at, part in enumerate(parts)
        ]
        return map(next, supplies if given else itertools.cycle(supplies))

    def _layout_for(self, choice: ShapeChoice, resolved: Shapes) -> Layout:
        layout, smallest, max_bytes = self.layout, self.constraints.smallest_batch, self._prober.max_bytes
        if layout.declared and smallest > layout.largest:
            raise InferenceError(f"the engine takes no batch below {smallest}, but max_batch_size is {layout.largest}")
        for (name, axis), (low, high) in self.declared.items():
            if name in resolved and not low <= resolved[name][axis] <= high:
                raise SampleError(
                    f"{name} {list(resolved[name])} is outside the config's `trt_profile_*_shapes`; give shapes within"
                )
        request = sum(math.prod(resolved[spec.name]) * spec.dtype.itemsize for spec in layout.inputs)
        if (size := smallest * max(request, least_bytes(layout.outputs))) > max_bytes:
            raise SampleError(f"Its smallest request or reply has {size:,} bytes, {over_limit(max_bytes)}")
        is_further_guess = self.generated and not choice.from_user
        if is_further_guess and shapes.is_enormous(resolved) and size > _LARGEST_GUESS * max_bytes:
            raise SampleError(f"one row has {size:,} bytes; set `shapes` to check it")
        return replace(layout, smallest=smallest, largest=max(smallest, layout.largest))


def over_limit(max_bytes: int) -> str:
    return f"over the limit of {max_bytes:,} bytes a request (`max_request_bytes`, or a twelfth of the memory limit)"


def _finds_uneven_outputs(pool: Pool, case: Case) -> bool:
    """Then the pool must be filled again, since a part of them may have been taken for padding."""
    if case.is_mixed or not any(is_padded(entry.sample.inputs) for entry in pool.entries):
        return False
    known, seen = pool.layout.learned.uneven, [{**entry.outputs, **entry.reference} for entry in pool.entries]
    new = {name for name in seen[0] if len({outputs[name].shape for outputs in seen}) > 1} - known
    known.update(new)
    return bool(new)


def _is_obviously_wrong(pool: Pool) -> bool:
    """In a full batch, which no client can join, every sample has an error that no rounding explains."""
    if len(pool.entries) < LEAST_FAILING or pool.largest_request == pool.layout.smallest:
        return False
    entries, spoiled = [pool.entries[row % LEAST_FAILING] for row in range(pool.largest)], set()
    try:
        response = pool.prober.send(pool.layout, [entry.sample.inputs for entry in entries])
    except InferenceError:
        return False
    expected = [
        entry.outputs if entry.is_comparable else {**entry.outputs, **entry.reference} for entry in pool.entries
    ]
    rules = choose_rules(expected, [{}] * len(expected), pool.settings)
    for row, outputs in enumerate(response.rows[: 2 * LEAST_FAILING]):
        errors = compare(rules, outputs, expected[row % LEAST_FAILING]).errors
        if any(is_obvious(key, errors[key], scale, pool.settings) for key, scale in scales_of(rules).items()):
            spoiled.add(row % LEAST_FAILING)
    if spoiled:
        pool.prober.blame(response)
        pool.prober.has_seen_wrong_batch = True
    return len(spoiled) == min(LEAST_FAILING, pool.largest)
