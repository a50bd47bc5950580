"""Summaries on the host: one at a time for people, and a table at a time for speed."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gradlight.stats.columns import ABS_MAX, ABS_MEAN, COLUMNS, COUNT, EDGES, MEAN, NONFINITE, STD, ZEROS, ascending

Key = TypeVar("Key", bound=Hashable)
Floats = NDArray[np.float64]


class Histogram(NamedTuple):
    """Counts of the finite, non-zero values. Every histogram has the same edges, four an octave."""

    counts: NDArray[np.int64]
    edges: Floats


@dataclass(frozen=True)
class Summary:
    """Statistics of a tensor, or of several laid end to end.

    `count` is all elements; `zeros` and `nonfinite` are counts. The rest describe the finite elements, and
    are 0 when there are none. `std` is the population's.
    """

    count: int
    nonfinite: int
    zeros: int
    mean: float
    std: float
    abs_mean: float
    abs_max: float
    histogram: Histogram | None = field(default=None, repr=False, compare=False)

    @property
    def norm(self) -> float:
        """The L2 norm of the finite elements."""
        return math.sqrt(self.count - self.nonfinite) * math.hypot(self.mean, self.std)

    def merge(self, other: "Summary") -> "Summary":
        """The summary of both tensors laid end to end. It has a histogram if both do."""
        rows = np.array([(s.count, s.nonfinite, s.zeros, s.mean, s.std, s.abs_mean, s.abs_max) for s in (self, other)])
        histogram = None
        if self.histogram and other.histogram:
            histogram = Histogram(self.histogram.counts + other.histogram.counts, EDGES)
        return _summary(_merge_rows(rows, np.zeros(2, np.int64), 1)[0], histogram)

    def __str__(self) -> str:
        return (
            f"norm={self.norm:.4g} mean={self.mean:.4g} std={self.std:.4g} abs_mean={self.abs_mean:.4g} "
            f"abs_max={self.abs_max:.4g} zeros={self.zeros} nonfinite={self.nonfinite} count={self.count}"
        )


def _summary(row: Floats, histogram: Histogram | None) -> Summary:
    count, nonfinite, zeros, mean, std, abs_mean, abs_max = row.tolist()
    return Summary(int(count), int(nonfinite), int(zeros), mean, std, abs_mean, abs_max, histogram)


def _merge_rows(rows: Floats, groups: NDArray[np.int64], size: int) -> Floats:
    """Merges the rows of each group, in units of the group's largest value so that squares stay in range."""

    def total(values: Floats) -> Floats:
        return np.bincount(groups, values, size).astype(np.float64, copy=False)

    merged = np.zeros((size, COLUMNS))
    for column in (COUNT, NONFINITE, ZEROS):
        merged[:, column] = total(rows[:, column])
    np.maximum.at(merged[:, ABS_MAX], groups, rows[:, ABS_MAX])
    finite = np.maximum(merged[:, COUNT] - merged[:, NONFINITE], 1)
    weight = (rows[:, COUNT] - rows[:, NONFINITE]) / finite[groups]
    merged[:, MEAN] = total(weight * rows[:, MEAN])
    merged[:, ABS_MEAN] = total(weight * rows[:, ABS_MEAN])
    unit = np.where(merged[:, ABS_MAX] > 0, merged[:, ABS_MAX], 1.0)
    within = rows[:, STD] / unit[groups]
    between = rows[:, MEAN] / unit[groups] - (merged[:, MEAN] / unit)[groups]
    merged[:, STD] = unit * np.sqrt(total(weight * (within**2 + between**2)))
    return merged


@dataclass
class Table(Generic[Key]):
    """Many summaries as one array. A key may have several rows until `merged` is called."""

    keys: list[Key] = field(default_factory=list)
    rows: Floats = field(default_factory=lambda: np.zeros((0, COLUMNS)))
    bins: dict[Key, NDArray[np.int64]] = field(default_factory=dict)

    @staticmethod
    def merged(tables: Iterable["Table[Key]"]) -> "Table[Key]":
        """One row for each key, in the order the keys first appear."""
        places: dict[Key, int] = {}
        groups: list[int] = []
        rows = [np.zeros((0, COLUMNS))]
        bins: dict[Key, NDArray[np.int64]] = {}
        for table in tables:
            groups += [places.setdefault(key, len(places)) for key in table.keys]
            rows.append(table.rows)
            for key, counts in table.bins.items():
                bins[key] = bins[key] + counts if key in bins else counts
        stacked = np.concatenate(rows)
        if len(places) < len(groups):
            stacked = _merge_rows(stacked, np.array(groups, np.int64), len(places))
        return Table(list(places), stacked, bins)

    def take(self, places: Sequence[int]) -> "Table[Key]":
        keys = [self.keys[place] for place in places]
        return Table(keys, self.rows[list(places)], {key: self.bins[key] for key in keys if key in self.bins})

    def only(self, keys: Iterable[Key]) -> "Table[Key]":
        """The rows of those of `keys` that are here, in that order."""
        places = {key: place for place, key in enumerate(self.keys)}
        return self.take([places[key] for key in keys if key in places])

    @property
    def norms(self) -> Floats:
        finite = self.rows[:, COUNT] - self.rows[:, NONFINITE]
        norms: Floats = np.sqrt(finite) * np.hypot(self.rows[:, MEAN], self.rows[:, STD])
        return norms

    @property
    def global_norm(self) -> float:
        """The norm over all rows, or NaN if any element is not finite."""
        return math.nan if self.rows[:, NONFINITE].any() else math.hypot(*self.norms.tolist())

    def summaries(self) -> dict[Key, Summary]:
        histograms = {key: Histogram(ascending(counts), EDGES) for key, counts in self.bins.items()}
        return {key: _summary(row, histograms.get(key)) for key, row in zip(self.keys, self.rows, strict=True)}
