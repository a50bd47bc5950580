"""One step's numbers for all ranks, as code reads them and as an event."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from gradlight.events import encoding, tags
from gradlight.monitor import histograms
from gradlight.stats.columns import ABS_MAX, ABS_MEAN, COUNT, MEAN, NONFINITE, STD, ZEROS
from gradlight.stats.summary import Floats, Summary, Table

_SOURCES = np.array([COUNT, MEAN, STD, ABS_MEAN, ABS_MAX, ZEROS, NONFINITE])  # of each of `tags.STATISTICS`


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
        return self._tables["grad"].summaries(histograms=True)

    @property
    def taps(self) -> dict[str, Summary]:
        return self._tables["tap"].summaries(histograms=True)

    @property
    def scalars(self) -> dict[str, float]:
        columns, values = self._columns()
        return dict(zip(columns.tags, values.tolist(), strict=True))

    @property
    def overview(self) -> dict[str, float]:
        """The scalars of the whole model."""
        return {tag: value for tag, value in self._others.items() if tag.startswith("overview/")}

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

    def _columns(self) -> tuple["_Columns", Floats]:
        rows = tuple([(family, tuple(table.keys)) for family, table in self._tables.items()])
        columns = _planned_columns(rows, tuple(self._others))
        values = [_statistics(table).ravel() for table in self._tables.values()]
        return columns, np.concatenate([*values, list(map(self._others.__getitem__, columns.others))])


class _Columns:
    """The tags of a record that has these rows in each family, and these other scalars."""

    def __init__(self, rows: tuple[tuple[str, tuple[str, ...]], ...], others: tuple[str, ...]) -> None:
        own = [f"{family}_{each}/{name}" for family, names in rows for name in names for each in tags.STATISTICS]
        # A signal's family, such as `weight`, may repeat a built-in tag.
        self.others = sorted(set(others).difference(own)) if len(rows) > 2 else others
        self.tags = (*own, *self.others)

    @functools.cached_property
    def encoder(self) -> encoding.Scalars:
        return encoding.scalars(self.tags)


_planned_columns = functools.lru_cache(maxsize=16)(_Columns)


def encoded_scalars(record: StepRecord) -> bytes:
    columns, values = record._columns()
    return columns.encoder.exact(values)


def encoded_histograms(record: StepRecord) -> Iterator[bytes]:
    for family, table in record._tables.items():
        yield from histograms.encoded(family, table)


def _statistics(table: Table[str]) -> Floats:
    """Columns in the order of `tags.STATISTICS`."""
    rows = table.rows
    columns = rows.take(_SOURCES, 1)
    columns[:, 0] = table.norms
    columns[:, 5] /= np.maximum(rows[:, COUNT], 1)
    if rows[:, NONFINITE].any():
        columns[(rows[:, NONFINITE] > 0) & (rows[:, NONFINITE] == rows[:, COUNT]), :5] = np.nan  # unknown, not zero
    return columns
