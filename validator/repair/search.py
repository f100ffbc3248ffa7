"""Which changes to try, and in what order. Pure: it only asks whether a change gives a right engine."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence

from validator.core.text import spans
from validator.engines.facts import BuildOptions
from validator.repair.inner_tensors import InnerTensor
from validator.repair.patch import Change, Setting

Marks = tuple[InnerTensor, ...]
Heals = Callable[[Sequence[Change]], list[bool]]
NARROWING_BUILDS = 32
"""Once the engine is right, further builds only buy fewer outputs."""
_MOST_KINDS_NARROWED = 2
_ERROR_TIMES = 1.4
"""Other kernels for a healthy network raise its error by no more than this."""
_EXACT = 1e-5
_ROUNDING = 1e-3
"""What TF32 gives, which an engine that was exact may take up."""


class Search:
    """`width` is how many builds run at once."""

    def __init__(self, heals: Heals, width: int, say: Callable[[str], None]) -> None:
        self._heals, self._width, self._say = heals, width, say
        self._builds_left = NARROWING_BUILDS

    def run(self, tensors: Sequence[InnerTensor], alternatives: Sequence[Sequence[Change]]) -> list[Change]:
        """The right changes worth timing. Of `alternatives`, a later group is tried only if all before it failed."""
        kinds = sorted(_grouped(tensors, lambda inner: inner.kind), key=size_of)
        self._say(f"marking {len(tensors)} inner tensors as outputs, by their {len(kinds)} kinds of operator")
        healing = self.first_healing([Change(marks) for marks in kinds])
        if not healing and len(kinds) > 1:
            healing = self.first_healing([Change(tuple(tensors))])
        if healing:
            return self._refined(healing[:_MOST_KINDS_NARROWED])
        self._say("no extra output helps, so trying other ways to build it")
        for group in alternatives:
            if healing := self.first_healing(group):
                break
        return healing

    def _refined(self, healing: Sequence[Change]) -> list[Change]:
        narrowed = []
        for change in healing:
            if self._builds_left >= min(len(change.marks), NARROWING_BUILDS):
                self._say(f"narrowing: {change}")
                narrowed.append(Change(self._narrow(change.marks)))
        slim = [Change(change.marks, slim=True) for change in narrowed]
        return narrowed + list(itertools.compress(slim, self._heals(slim)))

    def _narrow(self, marks: Marks) -> Marks:
        """Networks repeat their blocks, so tensors that play the same role go or stay together."""
        marks = self._drop_some(marks, _grouped(marks, lambda inner: inner.kind))
        marks = self._drop_some(marks, _grouped(marks, lambda inner: (inner.kind, inner.readers)))
        count = max(2, self._width)
        while len(marks) > 1 and self._builds_left >= min(count, len(marks)):
            parts = _split(marks, count)
            kept = self._drop_some(marks, parts)
            if kept == marks and len(parts) == len(marks):
                break
            count = max(2 * sum(part[0] in kept for part in parts), self._width)
            marks = kept
        return marks

    def _drop_some(self, marks: Marks, parts: Sequence[Marks]) -> Marks:
        """Parts that can each be spared may not be spared together, so the largest go first."""
        if not 1 < len(parts) <= self._builds_left:
            return marks
        self._spend(len(parts))
        answers = self._heals([Change(_without(marks, [part])) for part in parts])
        spare = sorted(itertools.compress(parts, answers), key=size_of, reverse=True)
        most = min(len(spare), len(parts) - 1)
        counts = sorted({most, *(most >> shift for shift in range(most)), max(1, most - 1), 1} - {0}, reverse=True)
        self._spend(len(counts) - 1 if spare else 0)
        healing = self.first_healing([Change(_without(marks, spare[:count])) for count in counts]) if spare else []
        return healing[0].marks if healing else marks

    def _spend(self, builds: int) -> None:
        """A round that is half empty takes as long as a full one."""
        self._builds_left -= math.ceil(builds / self._width) * self._width

    def first_healing(self, changes: Sequence[Change]) -> list[Change]:
        """Those of the first round of builds that holds any."""
        for start in range(0, len(changes), self._width):
            wave = changes[start : start + self._width]
            if healing := list(itertools.compress(wave, self._heals(wave))):
                return healing
        return []


def alternatives(
    options: BuildOptions, max_batch_size: int, weakly_typed: bool, has_halves: bool, sizes_wrong: Sequence[int] = ()
) -> list[list[Change]]:
    """Other builder settings, and then those that give up speed."""
    sizes = dict.fromkeys((*sizes_wrong[:1], max_batch_size, 1)) if max_batch_size > 1 else ()
    settings = [Setting(f"optimise for batch {size}", opt_batch_size=size) for size in sizes]
    settings[1:1] = _separate_profile(options, max_batch_size, sizes_wrong)
    settings += [_level(5), _level(2)]
    settings.append(Setting("no auxiliary streams", (("max_aux_streams", 0),)))
    if weakly_typed:
        settings.append(Setting("strong typing", (("strongly_typed", True),)))
    groups = [
        [change for setting in group if (change := Change(setting=setting)).options(options) != options]
        for group in (settings, [_level(0), Setting("TF32 off", (("tf32", False),))])
    ]
    return groups + [[Change(widened=True)]] * (has_halves or (weakly_typed and bool(options.precision_flags)))


def _level(level: int) -> Setting:
    return Setting(f"optimisation level {level}", (("optimization_level", level),))


def _separate_profile(options: BuildOptions, limit: int, wrong: Sequence[int]) -> list[Setting]:
    """The ranges do not overlap, so Triton has no choice of profile for a size."""
    batches = {(shapes.min[0], shapes.max[0]) for shapes in options.profile.values()}
    if not wrong or batches != {(1, limit)}:
        return []
    low, high = min(wrong), max(wrong)
    ranges = tuple((first, last) for first, last in ((1, low - 1), (low, high), (high + 1, limit)) if first <= last)
    label = f"a separate profile for batch {spans(range(low, high + 1))}"
    return [Setting(label, (("batch_ranges", ranges),))] if ranges[1:] else []


def acceptable_error(errors_of_right_engines: Iterable[float]) -> float:
    """A graph may be miscompiled in several places. Narrowing must not let back the one that hides below the limits."""
    best = min(errors_of_right_engines, default=0)
    return _ROUNDING if best < _EXACT else _ERROR_TIMES * best


def size_of(marks: Iterable[InnerTensor]) -> int:
    return sum(inner.row_bytes for inner in marks)


def _grouped(marks: Iterable[InnerTensor], key: Callable[[InnerTensor], Hashable]) -> list[Marks]:
    groups: dict[Hashable, list[InnerTensor]] = {}
    for inner in marks:
        groups.setdefault(key(inner), []).append(inner)
    return [tuple(group) for group in groups.values()]


def _split(marks: Marks, count: int) -> list[Marks]:
    count = min(count, len(marks))
    return [marks[len(marks) * part // count : len(marks) * (part + 1) // count] for part in range(count)]


def _without(marks: Marks, parts: Sequence[Marks]) -> Marks:
    dropped = set(itertools.chain(*parts))
    return tuple(inner for inner in marks if inner not in dropped)
