"""Hold the samples beyond a pool to its limits against the reference."""

import math
from contextlib import suppress

from validator.errors import InferenceError
from validator.examine.evidence import evidence_alone
from validator.examine.measurements import Measurements
from validator.examine.pool import Pool
from validator.judge.verdict import Sweep
from validator.probe.batches import POOL
from validator.probe.layout import Layout
from validator.runners.wire import digest


class Outliers:
    """Only a sample past the fault limit is weighed: among dozens, one that is merely high is to be expected."""

    def __init__(self, pool: Pool, measurements: Measurements) -> None:
        self._pool, self._measurements = pool, measurements
        self._layouts: dict[int, Layout] = {}
        self.merged = 0
        """How many were that far off, but never surely ran alone."""

    def consider(self, own: Pool) -> None:
        """`own` holds the one sample."""
        (entry,), entries = own.entries, self._pool.entries
        error = self._measurements.beyond_the_limit(entry)
        self.merged += bool(error) and not entry.sure
        if not (error and entry.sure and len(self._layouts) < POOL):
            return
        if digest(entry.inputs) in (digest(each.inputs) for each in entries):  # A repeat is no further witness.
            return
        sample = len(entries)
        entries.append(entry)
        self._layouts[sample] = own.layout
        self._measurements.add_alone(sample, entry, calibrates=False)
        if math.isinf(error):
            with suppress(InferenceError):
                for again in own.further_witnesses(0):
                    self._measurements.add_alone(sample, again, calibrates=False)

    def sweep(self) -> Sweep | None:
        """None unless one of them is still too far off, now that its own rounding is known."""
        alone = self._measurements.weigh_alone()
        if not (self._layouts and alone and alone.grade):
            return None
        layout = self._layouts.get(alone.row.sample, self._pool.layout)
        evidence = evidence_alone(layout, self._pool.entries[alone.row.sample], alone.key.output)
        return Sweep("", layout.smallest, True, alone, None, evidence=evidence, on_samples=True)
