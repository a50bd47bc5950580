"""Summaries on the host: one at a time for people, and a table at a time for speed."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gradlight.stats.bins import Bins, Ints
from gradlight.stats.columns import (
    ABS_MAX,
    ABS_MEAN,
    BINS,
    COLUMNS,
    COUNT,
    EDGES,
    MEAN,
    NONFINITE,
    STD,
    SUMS_AGREE,
    ZEROS,
)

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
    are 0 when there are none. `norm` is the L2 norm, and `std` is the population's.

    They are within 1e-5 of float64. `histogram`, if asked for, has `counts` and `edges`.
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
        return _summary(merge_rows(rows, np.zeros(2, np.int64), 1)[0].tolist(), histogram)

    def __str__(self) -> str:
        return (
            f"norm={self.norm:.4g} mean={self.mean:.4g} std={self.std:.4g} abs_mean={self.abs_mean:.4g} "
            f"abs_max={self.abs_max:.4g} zeros={self.zeros} nonfinite={self.nonfinite} count={self.count}"
        )


def _summary(row: list[float], histogram: Histogram | None) -> Summary:
    count, nonfinite, zeros, mean, std, abs_mean, abs_max = row
    return Summary(int(count), int(nonfinite), int(zeros), mean, std, abs_mean, abs_max, histogram)


def alike(first: Floats, second: Floats) -> NDArray[np.bool_]:
    """For each pair of rows, whether they may describe the same values. Each kernel rounds its sums in its own way."""
    counted, summed = [COUNT, NONFINITE, ZEROS, ABS_MAX], [MEAN, STD, ABS_MEAN]
    allowed = SUMS_AGREE * np.hypot(first[..., [MEAN]], first[..., [STD]])
    is_close = np.abs(first - second)[..., summed] <= allowed
    same: NDArray[np.bool_] = (first == second)[..., counted].all(-1) & is_close.all(-1)
    return same


@functools.lru_cache(maxsize=64)
def _order_if_distinct(groups: bytes) -> Ints | None:
    listed = np.frombuffer(groups, np.int64)
    return np.argsort(listed) if np.bincount(listed).max(initial=1) == 1 else None


def merge_rows(rows: Floats, groups: Ints, size: int) -> Floats:
    """Merges the rows of each group, in units of the group's largest value so that squares stay in range."""
    if len(groups) == size and (order := _order_if_distinct(groups.tobytes())) is not None:
        return rows.take(order, 0)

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
    # From one of the group's own means, so that equal ones leave a spread of exactly 0.
    means, anchor = rows[:, MEAN] / unit[groups], np.zeros(size)
    anchor[groups[weight > 0]] = means[weight > 0]
    between = means - anchor[groups]
    between -= total(weight * between)[groups]
    merged[:, STD] = unit * np.sqrt(total(weight * (within**2 + between**2)))
    return merged


@functools.lru_cache(maxsize=64)
def numbered(keys: tuple[Any, ...]) -> tuple[list[Any], Ints]:
    """The distinct keys in the order they first appear, and the place among them of each one given."""
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    return list(places), np.array([places[key] for key in keys], np.int64)


@dataclass
class Table(Generic[Key]):
    """Many summaries as one array. A key may have several rows until `merged` is called.

    Tables share their lists of keys, so those are never changed.
    """

    keys: list[Key] = field(default_factory=list)
    rows: Floats = field(default_factory=lambda: np.zeros((0, COLUMNS)))
    bins: Bins | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled monitor holds its last tables. In version 1 they had a kernel's counts for each key."""
        vars(self).update(state)
        if isinstance(old := state["bins"], dict):
            counts = [old.get(key, np.zeros(BINS, np.int64)) for key in self.keys]
            self.bins = Bins.of_kernel(np.array(counts)) if old else None

    @staticmethod
    def merged(tables: Iterable["Table[Key]"]) -> "Table[Key]":
        """One row for each key, in the order the keys first appear."""
        parts = [Table[Key](), *tables]
        keys, groups = numbered(tuple(key for part in parts for key in part.keys))
        targets = np.split(groups, np.cumsum([len(part.keys) for part in parts[:-1]], dtype=np.int64))
        bins = Bins.joined([part.bins and part.bins.moved(own) for part, own in zip(parts, targets, strict=True)])
        rows = merge_rows(np.concatenate([part.rows for part in parts]), groups, len(keys))
        return Table(keys, rows, bins and bins.summed())

    def take(self, places: Sequence[int]) -> "Table[Key]":
        taken = Table([self.keys[place] for place in places], self.rows[list(places)])
        if self.bins is not None:
            targets = np.full(len(self.keys), -1)
            targets[list(places)] = np.arange(len(places))
            taken.bins = self.bins.moved(targets).summed()
        return taken

    def only(self, keys: Iterable[Key]) -> "Table[Key]":
        """The rows of those of `keys` that are here, in that order."""
        if keys == self.keys or (keys := list(keys)) == self.keys:
            return self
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

    def summaries(self, histograms: bool = False) -> dict[Key, Summary]:
        """With `histograms`, each row that was counted into bins gets its own, at 16 kB a row."""
        rows = self.rows.tolist()
        found: list[Histogram | None] = [None] * len(rows)
        if histograms and self.bins is not None:
            for at, (row, counts) in enumerate(zip(rows, self.bins.dense(len(rows)), strict=True)):
                if counts.any() or row[ZEROS] + row[NONFINITE] == row[COUNT]:
                    found[at] = Histogram(counts, EDGES)
        return dict(zip(self.keys, map(_summary, rows, found), strict=True))
