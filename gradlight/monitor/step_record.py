"""One step's numbers for all ranks, as code reads them and as an event."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from gradlight.events import encoding, tags
from gradlight.stats.columns import ABS_MAX, ABS_MEAN, BINS_PER_OCTAVE, COUNT, MEAN, NONFINITE, STD, ZEROS
from gradlight.stats.summary import Floats, Histogram, Summary, Table

VALUE_BUCKETS = 40


class StepRecord(Mapping[str, Summary]):
    """A sampled step: a mapping from the name of a parameter or tap to its gradient's `Summary`.

    `params` and `taps` hold the two apart, `scalars` has every value by its tag, and `step` is the x-axis.
    """

    def __init__(self, step: int, families: dict[str, Table[str]], others: dict[str, float]) -> None:
        self.step = step
        self._tables = {"grad": Table[str](), "tap": Table[str]()} | families
        self._others = others

    @property
    def params(self) -> dict[str, Summary]:
        return self._tables["grad"].summaries()

    @property
    def taps(self) -> dict[str, Summary]:
        return self._tables["tap"].summaries()

    @property
    def scalars(self) -> dict[str, float]:
        names, values = self._columns()
        return dict(zip(names, values.tolist(), strict=True))

    @property
    def grad_norm(self) -> float | None:
        """The global norm before clipping, or None if no parameter had a gradient."""
        return self._others.get(tags.GRAD_NORM)

    @functools.cached_property
    def _both(self) -> dict[str, Summary]:
        return self.taps | self.params

    def __getitem__(self, name: str) -> Summary:
        return self._both[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._both)

    def __len__(self) -> int:
        return len(self._both)

    def __repr__(self) -> str:
        return f"StepRecord(step={self.step}, {self._both})"

    def _columns(self) -> tuple[tuple[str, ...], Floats]:
        tables = self._tables.items()
        names = sum((_tags(family, tuple(table.keys)) for family, table in tables), ())
        others = self._others
        if len(tables) > 2:  # a signal's family, such as `weight`, may repeat a built-in tag
            others = {tag: others[tag] for tag in sorted(others.keys() - names)}
        values = [_statistics(table).ravel() for _, table in tables]
        return names + tuple(others), np.concatenate([*values, list(others.values())])


def as_event(record: StepRecord) -> bytes:
    names, values = record._columns()
    parts = [encoding.exact_scalars(names, values)]
    for family, table in record._tables.items():
        for name, summary in table.summaries().items() if table.bins else ():
            if summary.histogram is None or summary.count == summary.nonfinite:
                continue
            parts.append(encoding.histogram(f"{family}_hist/{name}", *_by_value(summary, summary.histogram)))
            if summary.histogram.counts.any():
                parts.append(encoding.histogram(f"{family}_log2/{name}", *_by_octave(summary.histogram)))
    return encoding.event(record.step, b"".join(parts))


@functools.lru_cache(maxsize=16)
def _tags(family: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{family}_{statistic}/{name}" for name in names for statistic in tags.STATISTICS)


def _statistics(table: Table[str]) -> Floats:
    """Columns in the order of `tags.STATISTICS`."""
    rows = table.rows
    described = np.column_stack([table.norms, rows[:, [MEAN, STD, ABS_MEAN, ABS_MAX]]])
    described[(rows[:, NONFINITE] > 0) & (rows[:, NONFINITE] == rows[:, COUNT])] = np.nan  # unknown, not zero
    return np.column_stack([described, rows[:, ZEROS] / np.maximum(rows[:, COUNT], 1), rows[:, NONFINITE]])


def _by_value(summary: Summary, histogram: Histogram) -> tuple[Floats, NDArray[np.int64]]:
    """Equal buckets over the values' range, which is how TensorBoard draws them."""
    counts, edges = histogram
    used = np.flatnonzero(counts)
    if not len(used):
        return np.zeros(2), np.array([summary.zeros])
    span = slice(used[0], used[-1] + 2)
    edges, below = edges[span].copy(), np.append(0, np.cumsum(counts))[span]
    if edges[0] < -summary.abs_max < edges[1]:
        edges[0] = -summary.abs_max
    if edges[-2] < summary.abs_max < edges[-1]:
        edges[-1] = summary.abs_max
    low, high = (min(edges[0], 0), max(edges[-1], 0)) if summary.zeros else (edges[0], edges[-1])
    buckets = np.linspace(low, high, VALUE_BUCKETS + 1)
    shares = np.diff(np.interp(buckets, edges, below).round()).astype(np.int64)
    shares[np.clip(np.searchsorted(buckets, 0, "right") - 1, 0, VALUE_BUCKETS - 1)] += summary.zeros
    return buckets, shares


def _by_octave(histogram: Histogram) -> tuple[Floats, NDArray[np.int64]]:
    """Exact counts of log2 of the magnitude, one bucket an octave."""
    half = len(histogram.counts) // 2
    octaves = (histogram.counts[half:] + histogram.counts[:half][::-1]).reshape(-1, BINS_PER_OCTAVE).sum(1)
    first, last = np.flatnonzero(octaves)[[0, -1]]
    return np.arange(first, last + 2) - 127.0, octaves[first : last + 1]
