"""Choose the shapes to try, sweep each, and say which were left out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from validator.errors import InferenceError, ReferenceUnusable, SampleError, Unsafe
from validator.examine.batch_axis import require_independent_rows, unless_tokens
from validator.examine.measurements import Measurements
from validator.examine.opener import Opened, Opener, Scope, over_limit
from validator.examine.pool import Pool
from validator.examine.prober import OnlyCached, Prober
from validator.examine.sweep import ShapeSweep
from validator.judge.verdict import Sweep
from validator.judge.weigh import is_fault
from validator.probe import shapes
from validator.probe.batches import swept_sizes
from validator.probe.constraints import is_crash, is_outside_profiles, learn
from validator.probe.layout import Layout
from validator.probe.padding import are_padded_alike
from validator.probe.profiles import further_ranges
from validator.probe.shapes import ShapeChoice
from validator.probe.source import in_probing_order
from validator.runners.adapter import ReferenceAdapter, ReferenceRefused
from validator.runners.wire import digest
from validator.samples import read_samples
from validator.tensors import VARIABLE, Sample

_MOST_REAL_SAMPLES = 64
_PAST_MOST_PROFILES = (1024, 4096, 65536)


class ShapeSearch:
    def __init__(self, prober: Prober, layout: Layout, adapter: ReferenceAdapter | None, scope: Scope) -> None:
        self._prober, self._adapter, self._scope = prober, adapter, scope
        self.opener = Opener(prober, adapter.informed_layout() if adapter else layout, scope)
        self._layout, self._limit = self.opener.layout, layout.largest
        self._refusals: list[InferenceError | SampleError] = []
        self._sweeps: list[Sweep] = []
        self._notes: list[str] = []
        self._gaps: list[str] = []
        self.real_samples: Sequence[Sample] = ()
        self.real_pools: dict[Pool, Measurements] = {}
        """Those that were filled from the user's samples."""

    def run(self) -> list[Sweep]:
        choices = self._choices()
        for choice in choices:
            self._try(choice)
        if not choices[0].from_user:
            if shapes.takes_audio(self._layout.inputs, self.opener.ran):
                self._try(ShapeChoice(shapes.SECOND_OF_AUDIO))
            self._try_profiles()
            for length in shapes.LAST_RESORT_LENGTHS:
                if not self._sweeps:
                    self._try(ShapeChoice(length))
        elif self._has_length_profiles:
            self._leave("profiles beyond the given shapes", "only the profiles of the given shapes were checked")
        # With no reference, limits follow the answers' size and spread. Padding can raise both, and mask a fault.
        if not self._adapter and (again := self.opener.again_with_full_rows()):
            self._try(again)
        unchecked = next((error for error in self._refusals if isinstance(error, ReferenceRefused)), None)
        if unchecked and not any(sweep.referenced for sweep in self._sweeps):
            raise ReferenceUnusable(str(unchecked))
        if not self._sweeps:
            raise self._refusals[0]
        if self.opener.constraints.non_negative:
            self._notes.append("negative inputs gave NaN, so only positive ones were used")
        if self.opener.padding_gave_nan:
            self._leave("padded inputs", "the reference gave NaN for padded inputs, so full ones were used")
        if self._layout.hides_batches:
            self._leave("batches above 1", "batches above 1 went unchecked: not every output has a batch axis")
        gaps = [(what, "") for what in self._gaps]
        *others, last = self._sweeps
        return [*others, replace(last, notes=(*last.notes, *self._notes), unchecked=(*last.unchecked, *gaps))]

    @property
    def _has_length_profiles(self) -> bool:
        return self._layout.profiles > 1 and any(VARIABLE in spec.shape for spec in self._layout.inputs)

    @property
    def _is_settled(self) -> bool:
        """No other shape could change what is to be done."""
        return self._prober.is_in_a_hurry and any(s.safe_size == s.base or is_fault(s.alone) for s in self._sweeps)

    def _leave(self, what: str, note: str) -> None:
        self._gaps.append(what)
        self._notes.append(note)

    def _choices(self) -> list[ShapeChoice]:
        layout, settings = self._layout, self._scope.settings
        if settings.samples:
            rng = np.random.default_rng(self._scope.seed)
            self.real_samples = read_samples(
                settings.samples, layout.inputs, layout.outputs, settings, rng, _MOST_REAL_SAMPLES
            )
            # A log of real requests is full of repeats, and rows that are alike hide a mix-up.
            distinct = {digest(sample.inputs): sample for sample in self.real_samples}
            choices, total = shapes.sample_choices(layout.inputs, in_probing_order([*distinct.values()], rng))
            if all(are_padded_alike(choice.samples) for choice in choices):
                self._leave("mixed padding", "mixed padding went unchecked: add samples of one shape but other lengths")
            if len(choices) < total:
                what = f"{total - len(choices)} of {total} sample shapes"
                self._leave(what, f"{what} were left out; pad the samples to fewer shapes to have all checked")
            return choices
        if any(spec.name in settings.shapes for spec in layout.inputs):
            return shapes.configured_choices(layout.inputs, settings.shapes)
        return shapes.guessed_choices(layout.inputs, self._scope.warmup_shapes)

    def _try_profiles(self) -> None:
        """The end of the range that refusals reveal, and both ends of any other."""
        inputs, listed, found = self._layout.inputs, self._layout.profiles, 1
        for length in _PAST_MOST_PROFILES if self._has_length_profiles else ():
            known = self.opener.constraints
            if not known.bounds and is_outside_profiles(refusal := self._refusal_at(length) or ""):
                self.opener.constraints = learn(known, refusal, self._layout) or known
        if ends := shapes.longest_range(self.opener.constraints):
            longest = ShapeChoice(ends[1]).resolve(inputs, self.opener.constraints)
            if not shapes.is_enormous(longest):
                self._try(ShapeChoice(ends[1]))
            elif shape := shapes.describe(inputs, longest):
                self._leave(shape, f"{shape}, the profile's largest, was not reached; set `shapes` to check it")
        # Beyond a declared profile, ONNX Runtime would rebuild its engine.
        if ends and not self.opener.declared:
            for further in further_ranges(*ends, listed, self._admits):
                found += 1
                for length in further:
                    self._try(shapes.beyond_profile(inputs, self.opener.constraints, length))
        if self._has_length_profiles and found < listed and not self._is_settled:
            what = f"{listed - found} of {listed} profiles"
            self._leave(what, f"{what} in `instance_group` may not have been reached; set `shapes` within each")

    def _admits(self, length: int) -> bool:
        refusal = self._refusal_at(length)
        return refusal is not None and not is_outside_profiles(refusal)

    def _refusal_at(self, length: int) -> str | None:
        """Empty if one request of this length is answered, and None if none can be sent."""
        choice = shapes.beyond_profile(self._layout.inputs, self.opener.constraints, length)
        if self._is_settled or shapes.is_enormous(choice.pinned):
            return None
        try:
            self.opener.send_once(choice)
        except (Unsafe, SampleError):
            return None
        except InferenceError as error:
            return str(error)
        return ""

    def _try(self, choice: ShapeChoice, with_reference: bool = True) -> None:
        if self._is_settled:
            return
        try:
            opened = self.opener.open(choice, self._adapter if with_reference else None)
        except (InferenceError, SampleError) as error:
            self._give_up(choice, error)
            return
        try:
            sweep = opened and self._sweep(opened)
        except (InferenceError, SampleError) as error:
            self._keep_failure(error)
            return
        # A length that the reference refuses may be invalid, so NaN there is not the engine's fault.
        if sweep and (with_reference or not (sweep.alone and sweep.alone.grade)):
            self._sweeps.append(sweep)

    def _give_up(self, choice: ShapeChoice, error: InferenceError | SampleError) -> None:
        """A guessed shape may simply not suit the model, but it is never dropped without a word."""
        self._refusals.append(error)
        resolved = choice.resolve(self._layout.inputs, self.opener.constraints)
        shape = shapes.describe(self._layout.inputs, resolved)
        if isinstance(error, ReferenceRefused):
            if choice.from_user or not shape:
                raise ReferenceUnusable(str(error))
            self._leave(f"{shape} against the reference", f"the reference refused {shape}")
            self._try(choice, with_reference=False)
        elif isinstance(error, Unsafe):
            unchecked = (("all batch sizes", f"under this load {error}"),)
            self._sweeps.append(Sweep(shape, 1, False, None, None, unchecked=unchecked, too_busy=True))
        elif choice.from_user or isinstance(error, OnlyCached) or is_crash(str(error)):
            self._keep_failure(error, shape)
            self._gaps += [shape] * bool(shape)
        else:
            self._leave(shape, f"{shape} was refused and is unchecked")
        self.opener.tried.append(resolved)

    def _keep_failure(self, error: Exception, shape: str = "") -> None:
        """It leaves the model undecided, unless another shape shows a fault."""
        self._sweeps.append(Sweep(shape, self._layout.smallest, False, None, None, failures=(str(error),)))

    def _sweep(self, opened: Opened) -> Sweep:
        pool, scope = opened.pool, self._scope
        layout, largest = pool.layout, pool.largest
        if not layout.declared and layout.largest > 1:
            require_independent_rows(pool, max(2, layout.smallest))
        every = range(layout.smallest, largest + 1)
        sizes = every if scope.all_sizes else [*swept_sizes(layout.smallest, largest), *scope.extra_sizes]
        probing = ShapeSweep(pool, scope.instances, opened.is_glaring, scope.passes)
        if opened.is_real:
            self.real_pools[pool] = probing.measurements
        sweep = probing.run(
            opened.label,
            [size for size in sizes if size in every],
            [size for size in scope.also_sizes if size in every],
            np.random.default_rng(scope.seed),
        )
        if not layout.declared and self._layout.smallest < self._layout.largest:
            sweep = unless_tokens(sweep, pool)
        if largest < self._limit:
            outside = "outside the config's `trt_profile_*_shapes`"
            why = over_limit(scope.max_bytes) if largest < layout.largest else outside
            phrase = f"batches above {largest}", f"they are {why}"
            has_variable_shape = any(VARIABLE in spec.shape for spec in layout.inputs)
            undecided = largest == 1 and not (has_variable_shape and self._sweeps)
            failures = sweep.failures + ("no batch could be sent",) * undecided
            sweep = replace(sweep, unchecked=(*sweep.unchecked, phrase), failures=failures)
        return replace(sweep, doubts=(*sweep.doubts, *opened.doubts))
