"""Many histograms on the host. Only their occupied bins are kept, as most of a tensor's 2,040 are empty."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlight.stats.columns import BIN_SHIFT, BINS, EDGES, FLOAT32_MAX, ascending

Ints = NDArray[np.int64]

_SIZE = len(EDGES) - 1
_PLACE_OF = np.full(BINS, -1)  # from a kernel's bin to its place among the edges
_PLACE_OF[ascending(np.arange(BINS))] = np.arange(_SIZE)


class Bins(NamedTuple):
    """Histogram `rows[i]` has `counts[i]` values between `EDGES[places[i]]` and the next edge.

    The entries are sorted by row and then by place, and each bin has one at most, unless a method says otherwise.
    """

    rows: Ints
    places: Ints
    counts: Ints

    @staticmethod
    def of_kernel(counts: Ints) -> "Bins":
        """From a kernel's counts, which have one row for each tensor."""
        cells = np.flatnonzero(counts != 0)
        return Bins(cells // BINS, _PLACE_OF[cells % BINS], counts.ravel()[cells]).summed()

    @staticmethod
    def of_values(values: NDArray[Any], sizes: Ints, scale: float) -> "Bins":
        """From tensors of these sizes, laid end to end. Their values get the bins that a kernel would give them."""
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = (values.astype(np.float64) * scale).clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
        cells = np.repeat(np.arange(len(sizes)) * BINS, sizes) + _PLACE_OF.take(scaled.view(np.uint32) >> BIN_SHIFT)
        cells = cells[np.isfinite(values) & (values != 0)].astype(np.int32)  # which numpy sorts twice as fast
        cells, counts = np.unique(cells, return_counts=True)
        rows = cells.astype(np.int64) // BINS
        return Bins(rows, cells - rows * BINS, counts)

    @staticmethod
    def joined(parts: Sequence["Bins | None"]) -> "Bins | None":
        """Not yet `summed`. None if no part has histograms."""
        given = [part for part in parts if part is not None]
        return Bins(*map(np.concatenate, zip(*given, strict=True))) if given else None

    def moved(self, targets: Ints) -> "Bins":
        """With a new row for each old one, or -1 to drop it. Not yet `summed`."""
        return Bins(targets[self.rows], self.places, self.counts)

    def summed(self) -> "Bins":
        """Sorts the entries, adds those of one bin, and drops those whose row or place is -1."""
        rows, places, counts = self
        cells = rows * BINS + places
        if (cells[1:] > cells[:-1]).all() and min(rows.min(initial=0), places.min(initial=0)) >= 0:
            return self
        order = np.argsort(cells, kind="stable")
        order = order[((rows >= 0) & (places >= 0))[order]]
        starts = np.flatnonzero(np.diff(cells[order], prepend=-1))
        return Bins(rows[order[starts]], places[order[starts]], np.add.reduceat(counts[order], starts))

    def dense(self, rows: int) -> Ints:
        counts = np.zeros((rows, _SIZE), np.int64)
        counts[self.rows, self.places] = self.counts
        return counts
