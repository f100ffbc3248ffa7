"""The cases to try: a union, so that whatever the user or a reference adds takes none away."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from validator.check.opening import Case, PoolStarter
from validator.core.errors import InferenceError, SampleError, Unsafe
from validator.core.results import Gap
from validator.core.tensors import VARIABLE, Sample, Shape
from validator.inputs import shapes
from validator.inputs.constraints import is_outside_profiles
from validator.inputs.padding import are_padded_alike
from validator.inputs.samples.reading import read_samples
from validator.inputs.shapes import ShapeChoice, further_ranges
from validator.inputs.source import can_vary, has_vocabulary, in_probing_order
from validator.triton.wire import digest

_MOST_REAL_SAMPLES = 64
_SLOW_SECONDS = 0.25
"""After such a wait for one row, a row four times as long could hold up clients."""
_UNEQUAL_LENGTHS = (37, 16, 64, 24)


class Plan:
    def __init__(
        self, starter: PoolStarter, warmup: Sequence[Mapping[str, Shape]], may_try: Callable[[str], bool]
    ) -> None:
        """`may_try` says whether there is time for an unlikely case."""
        self._starter, self._warmup, self._may_try = starter, warmup, may_try
        self._layout, self._settings, self._inputs = starter.layout, starter.settings, starter.layout.inputs
        self.gaps: list[Gap] = []
        self.samples = self._read_samples()

    def cases(self) -> Iterator[Case]:
        """The likeliest first. Later ones build on what the earlier ones have shown the engine to take."""
        settings, options = self._settings, self._starter.options
        choices, total = shapes.sample_choices(self._inputs, self.samples) if self.samples else ([], 0)
        yield from map(Case, choices)
        has_shapes = any(spec.name in settings.shapes for spec in self._inputs)
        if not (settings.generated_inputs or choices or has_shapes):
            raise SampleError("`generated_inputs` is false, and there are no `samples` or `shapes`; give some")
        if has_shapes and (settings.generated_inputs or not choices):
            yield from map(Case, shapes.configured_choices(self._inputs, settings.shapes))
        if settings.generated_inputs and not options.only_given:
            yield from self._generated()
            yield from self._other_recorded()
        if not settings.generated_inputs and self._layout.profiles > 1 and self._has_lengths:
            self.gaps.append(Gap("profiles beyond the given shapes", "`generated_inputs` is false"))
        if len(choices) < total:
            what = f"{total - len(choices)} of {total} sample shapes"
            self.gaps.append(Gap(what, "they were only sent alone; pad the samples to fewer shapes"))
            chosen = {id(sample) for choice in choices for sample in choice.samples}
            others = tuple(sample for sample in self.samples if id(sample) not in chosen)
            yield Case(replace(choices[0], samples=others), "samples of other shapes", is_mixed=True)
        if choices and not self._starter.padded and all(are_padded_alike(choice.samples) for choice in choices):
            self.gaps.append(Gap("mixed padding", "add samples of one shape but other lengths"))

    def _read_samples(self) -> list[Sample]:
        rng, layout = np.random.default_rng(self._starter.seed), self._layout
        read = read_samples(
            self._settings.samples, layout.inputs, layout.outputs, self._settings, rng, _MOST_REAL_SAMPLES
        )
        recorded = [sample for case, samples in self._starter.recorded if case.is_real for sample in samples]
        # A log of real requests is full of repeats, and rows that are alike hide a mix-up.
        return in_probing_order([*{digest(sample.inputs): sample for sample in (*read, *recorded)}.values()], rng)

    def _generated(self) -> Iterator[Case]:
        starter, inputs = self._starter, self._inputs
        if starter.reference_shapes:
            yield Case(replace(shapes.guessed_choices(inputs, ())[0], pinned=starter.reference_shapes))
        yield from map(Case, shapes.guessed_choices(inputs, self._warmup))
        if shapes.takes_audio(inputs, starter.guessed):
            yield Case(ShapeChoice(shapes.SECOND_OF_AUDIO))
        for length in shapes.LAST_RESORT_LENGTHS:
            if not starter.guessed:
                yield Case(ShapeChoice(length))
        if not starter.generated:
            return
        usual = ShapeChoice(0, (starter.guessed or starter.generated)[0])
        # Limits follow the answers' size and spread. Padding can raise both, and so can tokens of a large vocabulary.
        if starter.padded:
            full = usual if starter.guessed else ShapeChoice(0, starter.padded[-1])
            yield Case(full, "no padding", is_padded=False)
        if has_vocabulary(inputs):
            yield Case(usual, "any token", any_token=True)
        yield from self._profile_end()
        if any(spec.is_ragged for spec in inputs):
            yield Case(usual, "unequal lengths", is_padded=False, is_mixed=True, lengths=_UNEQUAL_LENGTHS)
        yield from self._unlikely(usual)

    def _other_recorded(self) -> Iterator[Case]:
        """A baseline's cases that no guess has led to. Its ONNX file, or another release, may have known of more."""
        starter = self._starter
        for recorded in [each for each, _ in starter.recorded if not each.is_real]:
            case = Case(ShapeChoice(0, recorded.shapes), recorded.variation, is_unlikely=recorded.is_unlikely)
            if starter.is_new(case) and (not case.is_unlikely or self._may_try(starter.label(case))):
                yield case

    def _unlikely(self, usual: ShapeChoice) -> Iterator[Case]:
        """Each axis and each structural input varied on its own, then the longest inputs."""
        starter, inputs = self._starter, self._inputs
        unlikely = [Case(choice, is_unlikely=True) for choice in shapes.one_axis_at_a_time(inputs, starter.constraints)]
        varied = (spec.name for spec in inputs if can_vary(spec, inputs, usual.pinned, self._settings))
        unlikely += (Case(usual, f"other values of {name}", varied=name, is_unlikely=True) for name in varied)
        yield from (case for case in unlikely if self._may_try(starter.label(case)))
        if (
            starter.options.is_plan
            and self._has_lengths
            and not starter.declared
            and self._may_try("the longest inputs")
        ):
            yield from self._further_lengths()

    @property
    def _has_lengths(self) -> bool:
        return any(VARIABLE in spec.shape for spec in self._inputs)

    def _profile_end(self) -> Iterator[Case]:
        if ends := shapes.longest_range(self._starter.constraints):
            yield self._at_end(ShapeChoice(ends[1]))

    def _at_end(self, choice: ShapeChoice) -> Case:
        return Case(choice, is_unlikely=shapes.is_enormous(choice.resolve(self._inputs, self._starter.constraints)))

    def _further_lengths(self) -> Iterator[Case]:
        """No call reports a profile. Only a refusal does, and it names the first alone."""
        starter, listed, found, longest = self._starter, self._layout.profiles, 1, 0
        for length in shapes.long_lengths(self._inputs):
            if starter.constraints.bounds:
                break
            started, refusal = time.monotonic(), self._refusal_at(length)
            if refusal is not None and is_outside_profiles(refusal):
                starter.learn(refusal)
            longest = length if refusal == "" else longest
            if refusal != "" or time.monotonic() - started > _SLOW_SECONDS:
                break
        if ends := shapes.longest_range(starter.constraints):
            yield from self._profile_end()
            for further in further_ranges(*ends, listed, self._admits):
                found += 1
                for length in further:
                    yield self._at_end(shapes.beyond_profile(self._inputs, starter.constraints, length))
        else:
            if longest:
                yield Case(ShapeChoice(longest), is_unlikely=True)
            self.gaps.append(Gap("the longest inputs", "no refusal showed where its profile ends; set `shapes`"))
        if found < listed:
            what = f"{listed - found} of {listed} profiles"
            self.gaps.append(Gap(what, "they may not have been reached; set `shapes` within each"))

    def _admits(self, length: int) -> bool:
        refusal = self._refusal_at(length)
        return refusal is not None and not is_outside_profiles(refusal)

    def _refusal_at(self, length: int) -> str | None:
        """Empty if one request of this length is answered, and None if none can be sent."""
        try:
            self._starter.send_once(shapes.beyond_profile(self._inputs, self._starter.constraints, length))
        except (Unsafe, SampleError):
            return None
        except InferenceError as error:
            return str(error)
        return ""
