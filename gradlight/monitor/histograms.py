"""A table's histograms in the two shapes that are written: by value, and by octave. All rows are worked at once."""

from collections.abc import Iterator

import numpy as np

from gradlight.events import encoding
from gradlight.events.encoding import Buckets
from gradlight.stats.bins import Bins, Ints
from gradlight.stats.columns import ABS_MAX, BINS, BINS_PER_OCTAVE, COUNT, EDGES, NONFINITE, ZEROS
from gradlight.stats.summary import Floats, Table

VALUE_BUCKETS = 40
ROWS_AT_ONCE = 1024  # bounds the memory
_FLOAT32_BIAS = 127  # the octave of the values from 1 to 2


def encoded(family: str, table: Table[str]) -> Iterator[bytes]:
    """`FAMILY_hist/NAME` for each row that has a finite value, and `FAMILY_log2/NAME` if one of them is not zero."""
    if table.bins is None:
        return

    def summaries(shape: str, rows: Ints, buckets: Buckets) -> bytes:
        return encoding.histograms([f"{family}_{shape}/{table.keys[row]}" for row in rows.tolist()], buckets)

    zeros = table.rows[:, ZEROS]
    flat = np.flatnonzero((zeros > 0) & (zeros + table.rows[:, NONFINITE] == table.rows[:, COUNT]))
    if len(flat):
        yield summaries(
            "hist", flat, Buckets(np.ones_like(flat), np.zeros(len(flat)), np.zeros(len(flat)), zeros[flat])
        )
    cuts = np.searchsorted(table.bins.rows, np.arange(ROWS_AT_ONCE, len(table.keys), ROWS_AT_ONCE))
    for owners, places, counts in zip(*(np.split(column, cuts) for column in table.bins), strict=True):
        if len(owners):
            begins = np.diff(owners, prepend=-1) > 0
            bins, first = Bins(np.cumsum(begins) - 1, places, counts), np.flatnonzero(begins)
            yield summaries("hist", owners[first], _by_value(bins, first, table.rows[owners[first]]))
            yield summaries("log2", owners[first], _by_octave(bins, first))


def _by_value(bins: Bins, first: Ints, statistics: Floats) -> Buckets:
    """Equal buckets over the values' range, which is how TensorBoard draws them.

    A bin's values are taken to be spread evenly over it, up to the largest magnitude. `first` is where each row's
    entries begin.
    """
    largest, zeros = statistics[bins.rows, ABS_MAX], statistics[:, ZEROS]
    left, right = EDGES[bins.places], EDGES[bins.places + 1]
    left = np.where((left < -largest) & (-largest < right), -largest, left)
    right = np.where((left < largest) & (largest < right), largest, right)
    last = np.append(first[1:], len(bins.rows)) - 1
    low = np.where(zeros > 0, np.minimum(left[first], 0), left[first])
    high = np.where(zeros > 0, np.maximum(right[last], 0), right[last])
    edges = np.linspace(low, high, VALUE_BUCKETS + 1, axis=1)

    # For each edge, the last occupied bin that begins at or before it, and so the number of values below it.
    rows = np.arange(len(edges))
    cells = rows[:, None] * BINS + np.searchsorted(EDGES, edges, "right") - 1
    at = (np.searchsorted(bins.rows * BINS + bins.places, cells, "right") - 1).clip(first[:, None], last[:, None])
    share = ((edges - left[at]) / (right - left)[at]).clip(0, 1)
    below = (np.cumsum(bins.counts) - bins.counts)[at] + (share * bins.counts[at]).round()
    counts = np.diff(below)
    counts[rows, ((edges <= 0).sum(1) - 1).clip(0, VALUE_BUCKETS - 1)] += zeros
    return Buckets(np.full(len(edges), VALUE_BUCKETS), edges[:, :-1].ravel(), edges[:, 1:].ravel(), counts.ravel())


def _by_octave(bins: Bins, first: Ints) -> Buckets:
    """Exact counts of log2 of the magnitude, one bucket an octave."""
    from_zero = bins.places - len(EDGES) // 2
    octaves = np.where(from_zero < 0, -1 - from_zero, from_zero) // BINS_PER_OCTAVE - _FLOAT32_BIAS
    lowest, highest = (extreme.reduceat(octaves, first) for extreme in (np.minimum, np.maximum))
    sizes = highest - lowest + 1
    shift = np.cumsum(sizes) - sizes - lowest  # from a row's octave to its place among all buckets
    counts = np.bincount(octaves + shift[bins.rows], bins.counts).astype(np.float64, copy=False)
    left = np.arange(len(counts), dtype=np.float64) - np.repeat(shift, sizes)
    return Buckets(sizes, left, left + 1, counts)
