"""Fill a first pool for a shape, learning from each refusal what the model accepts."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from validator.errors import InferenceError, SampleError
from validator.examine.glaring import has_glaring_fault
from validator.examine.pool import Pool, ReferenceNotFinite
from validator.examine.prober import Prober
from validator.judge.recognise import has_nan
from validator.judge.weigh import WITNESSES
from validator.modelconfig.accelerator import Profile
from validator.probe import shapes
from validator.probe.batches import POOL
from validator.probe.constraints import learn, within
from validator.probe.layout import Layout
from validator.probe.padding import is_padded, with_padding
from validator.probe.shapes import ShapeChoice
from validator.probe.source import supply
from validator.runners.adapter import ReferenceAdapter
from validator.settings import ModelSettings
from validator.tensors import Sample, Shape, is_float, least_bytes

_MOST_REFUSALS = 32


@dataclass(frozen=True)
class Scope:
    seed: int
    settings: ModelSettings
    all_sizes: bool
    extra_sizes: Sequence[int]
    also_sizes: Collection[int]
    instances: int
    max_bytes: int
    warmup_shapes: Sequence[Mapping[str, Shape]]
    profile: Profile
    passes: int


@dataclass(frozen=True)
class Opened:
    pool: Pool
    label: str
    doubts: tuple[str, ...]
    is_glaring: bool
    is_real: bool


class Opener:
    def __init__(self, prober: Prober, layout: Layout, scope: Scope) -> None:
        self._prober, self._scope = prober, scope
        self.constraints, self.layout = within(scope.profile, layout)
        self.declared = self.constraints.bounds
        """The ranges in the config, as against those that refusals reveal."""
        self.tried: list[Mapping[str, Shape]] = []
        self.ran: list[Mapping[str, Shape]] = []
        self.padding_gave_nan = False
        self._first_padded: ShapeChoice | None = None
        self._is_second_time = False

    def open(self, choice: ShapeChoice, adapter: ReferenceAdapter | None) -> Opened | None:
        """A first pool of this shape, learning from each refusal. None if it comes down to a shape already tried."""
        doubts: tuple[str, ...] = ()
        for _ in range(_MOST_REFUSALS):
            resolved = choice.resolve(self.layout.inputs, self.constraints)
            if resolved in self.tried:
                return None
            pool = self._new_pool(choice, resolved, adapter)
            may_be_out_of_domain = not (choice.samples or self.constraints.non_negative)
            is_glaring = False
            try:
                pool.grow(WITNESSES)
                if not (is_glaring := self._prober.is_in_a_hurry and pool.layout.declared and has_glaring_fault(pool)):
                    pool.grow(POOL - WITNESSES)
            except ReferenceNotFinite:
                may_be_sign = may_be_out_of_domain and any(is_float(spec.dtype) for spec in self.layout.inputs)
                if not (may_be_sign or choice.samples) and is_padded(next(self._samples(choice, resolved)).inputs):
                    self.constraints = replace(self.constraints, without_padding=True)
                    self.padding_gave_nan = True
                    continue
                if not may_be_out_of_domain:
                    raise
            except InferenceError as error:
                if (constraints := learn(self.constraints, str(error), self.layout)) is None:
                    raise
                self.constraints = constraints
                continue
            if self._finds_uneven_outputs(pool):
                continue
            # A logarithm or a root gives NaN for negative inputs through no fault of the engine.
            finite = [entry for entry in pool.entries if adapter or not has_nan(entry.alone, self._scope.settings)]
            broken = (WITNESSES if is_glaring else POOL) - len(finite)
            if broken and may_be_out_of_domain:
                self.constraints = replace(self.constraints, non_negative=True)
                if finite and not adapter:
                    doubts = (
                        "some inputs with negative values gave NaN; if it never gets those, set the input's `range`",
                    )
                continue
            self.tried.append(resolved)
            self.ran.append(resolved)
            if not (self._first_padded or choice.samples) and any(is_padded(entry.inputs) for entry in pool.entries):
                self._first_padded = replace(choice, pinned=resolved)
            # Uneven outputs are judged more loosely, and full inputs may give even ones.
            if self.layout.learned.uneven:
                self.constraints = replace(self.constraints, without_padding=True)
            words = [shapes.describe(self.layout.inputs, resolved), "no padding" * self._is_second_time]
            return Opened(pool, " and ".join(filter(None, words)), doubts, is_glaring, bool(choice.samples))
        raise InferenceError("the model refused every shape that its own messages suggested; set `shapes`")

    def again_with_full_rows(self) -> ShapeChoice | None:
        """The first shape that was padded, unless others have run without padding."""
        if self.constraints.without_padding or not self._first_padded:
            return None
        self.constraints, self.tried, self._is_second_time = replace(self.constraints, without_padding=True), [], True
        return self._first_padded

    def _finds_uneven_outputs(self, pool: Pool) -> bool:
        """Then the pool must be filled again, since a part of them may have been taken for padding."""
        if not any(is_padded(entry.inputs) for entry in pool.entries):
            return False
        known, seen = self.layout.learned.uneven, [{**entry.alone, **entry.reference} for entry in pool.entries]
        new = {name for name in seen[0] if len({outputs[name].shape for outputs in seen}) > 1} - known
        known.update(new)
        return bool(new)

    def _new_pool(self, choice: ShapeChoice, resolved: Mapping[str, Shape], adapter: ReferenceAdapter | None) -> Pool:
        layout, samples = self._layout_for(resolved), self._samples(choice, resolved)
        return Pool(self._prober, layout, adapter, samples, self._scope.settings, self._scope.max_bytes)

    def _samples(self, choice: ShapeChoice, resolved: Mapping[str, Shape]) -> Iterator[Sample]:
        layout, scope = self.layout, self._scope
        samples = supply(layout.inputs, resolved, choice.samples, self.constraints, scope.settings, scope.seed)
        if choice.samples:
            return (replace(each, expected=layout.specified([each.expected], [each.inputs])[0]) for each in samples)
        # A part of a toy length can be less than one frame of audio.
        is_toy = all(math.prod(shape) < shapes.SECOND_OF_AUDIO for shape in resolved.values())
        if (is_toy and shapes.takes_audio(layout.inputs, [*self.ran, resolved])) or self.constraints.without_padding:
            return samples
        return with_padding(samples, layout.inputs, scope.settings)

    def _layout_for(self, resolved: Mapping[str, Shape]) -> Layout:
        layout, scope, smallest = self.layout, self._scope, self.constraints.smallest_batch
        if layout.declared and smallest > layout.largest:
            raise InferenceError(f"the engine takes no batch below {smallest}, but max_batch_size is {layout.largest}")
        for (name, axis), (low, high) in self.declared.items():
            if name in resolved and not low <= resolved[name][axis] <= high:
                raise SampleError(
                    f"{name} {list(resolved[name])} is outside the config's `trt_profile_*_shapes`; give shapes within"
                )
        request = sum(math.prod(resolved[spec.name]) * spec.dtype.itemsize for spec in layout.inputs)
        if (size := smallest * max(request, least_bytes(layout.outputs))) > scope.max_bytes:
            raise SampleError(f"its smallest request or reply has {size:,} bytes, {over_limit(scope.max_bytes)}")
        return replace(layout, smallest=smallest, largest=max(smallest, layout.largest))

    def as_sent(self, sample: Sample) -> tuple[Layout, Sample]:
        """One of the user's samples, of any shape, with the inputs that it lacks. Raises if it may not be sent."""
        (choice,), _ = shapes.sample_choices(self.layout.inputs, [sample])
        resolved = choice.resolve(self.layout.inputs, self.constraints)
        return self._layout_for(resolved), next(self._samples(choice, resolved))

    def send_once(self, choice: ShapeChoice) -> None:
        layout = self._layout_for(choice.pinned)
        self._prober.send(layout, [next(self._samples(choice, choice.pinned)).inputs] * layout.smallest)


def over_limit(max_bytes: int) -> str:
    return f"over the limit of {max_bytes:,} bytes a request (`max_request_bytes`, or a twelfth of the memory limit)"
