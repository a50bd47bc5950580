"""The heat map of one run or of two, and what a click on it shows.

Where a column covers several steps it takes the value furthest from zero, so a one-step spike stays visible.
"""

import base64
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradlight.board.tab import histograms, meanings
from gradlight.board.tab.views import Views, nearest_row
from gradlight.events.gradients import Grid, merged_order, peak_places
from gradlight.events.reader import MISSING, Curve, Steps

MOST_COLUMNS, MOST_LOSSES = 2000, 400
OVER_ZERO = 2.0**127  # stands for the ratio of a number to zero
_NEVER_NEGATIVE = ("norm", "std", "abs_mean", "abs_max", "frac", "nonfinite", "ratio")  # how such names end


def _packed(values: Any) -> str:
    """JSON has no NaN, and is slow for a million numbers. The first axis is the run."""
    with np.errstate(over="ignore"):
        return base64.b64encode(np.ascontiguousarray(values, "<f4").tobytes()).decode()


def _peak(values: Any, signed: bool) -> Any:
    """Along the first axis. NaN wins over any number, and any number over MISSING."""
    high = values.max(0, initial=MISSING)
    if not signed:
        return high
    low = values.min(0, initial=0, where=values != MISSING)
    return np.where((low < 0) & (-low > high), low, high)


def _nearest(steps: Steps, wanted: Steps) -> Steps:
    """For each wanted step, the place of the nearest of `steps`, or -1 if it lies before or after all of them."""
    if not len(steps):
        return np.full(len(wanted), -1)
    after = steps.searchsorted(wanted).clip(max=len(steps) - 1)
    before = (after - 1).clip(min=0)
    places = np.where(wanted - steps[before] <= steps[after] - wanted, before, after)
    return np.where((wanted < steps[0]) | (wanted > steps[-1]), -1, places)


def _ratio(values: Any, base: Any) -> Any:
    """Of magnitudes. What is missing or not finite on either side stays so."""
    with np.errstate(all="ignore"):
        ratios = np.where(values == base, 1, np.minimum(np.abs(values / base), OVER_ZERO))
    ratios = np.where((values == MISSING) | (base == MISSING), MISSING, ratios)
    return np.where((values < np.inf) & (base < np.inf), ratios, np.nan)


class Map:
    """The rows and steps that a query asks for, of the runs as they are now. The first run decides the view.

    It also decides the x-axis. A run that counts its updates from another number is shifted to match.

    Args:
        apart: steps that get a column to themselves.
    """

    def __init__(self, runs: Sequence[Views], query: dict[str, str], apart: Sequence[int] = ()) -> None:
        self._runs, self._query, wanted = runs, query, query.get("filter", "").lower()
        self._view, self._statistic = runs[0].nearest(query.get("view", ""), query.get("statistic", ""), bool(wanted))
        self._shifts = [runs[0].gradients.counts_from - run.gradients.counts_from for run in runs]
        tables = (run.table(self._view, self._statistic) for run in runs)
        self._tables = [own._replace(steps=own.steps + shift) for own, shift in zip(tables, self._shifts, strict=True)]
        self._names = [  # a filter that begins with ^ matches only at a name's start
            name
            for name in merged_order([table.names for table in self._tables])
            if not wanted or any(wanted in f"^{each.lower()}" for each in (name, *self._members(name)))
        ]
        self._layer = nearest_row(self._names, query["name"]) if "name" in query else None
        steps = functools.reduce(np.union1d, (table.steps for table in self._tables))
        first, last = self._zoom = float(query.get("from", -np.inf)), float(query.get("to", np.inf))
        self._steps = steps[steps.searchsorted(first) : steps.searchsorted(last, "right")]
        count = min(len(self._steps), max(int(query.get("columns", 600)), 1), MOST_COLUMNS)
        alone = np.flatnonzero(np.isin(self._steps, apart))
        bounds = np.unique(np.r_[np.arange(count + 1) * len(self._steps) // max(count, 1), alone, alone + 1])
        self._firsts, self._lasts = self._steps[bounds[:-1]], self._steps[bounds[1:] - 1]
        self.counts: list[int] = np.diff(bounds).tolist()  # of each column's steps

    def _members(self, name: str) -> list[str]:
        return list(dict.fromkeys(member for run in self._runs for member in run.members(self._view, name)))

    def _within(self, steps: Steps, values: Any) -> tuple[Steps, Any]:
        """The points at the map's steps. A large table is copied only if it has other steps among them."""
        if not len(self._steps):
            return steps[:0], values[:0]
        window = slice(steps.searchsorted(self._steps[0]), steps.searchsorted(self._steps[-1], "right"))
        steps, values = steps[window], values[window]
        if np.array_equal(steps, self._steps) or (shown := np.isin(steps, self._steps)).all():
            return steps, values
        return steps[shown], values[shown]

    def _in_columns(self, steps: Steps, values: Any, statistic: str) -> Any:
        (steps, values), signed = self._within(steps, values), not statistic.endswith(_NEVER_NEGATIVE)
        parts = np.split(values, steps.searchsorted(self._firsts))[1:]
        return np.array([_peak(part, signed) for part in parts]).reshape(len(parts), *values.shape[1:])

    def _in_rows(self, names: list[str], values: Any) -> Any:
        """From a last axis with these names, to one with the map's."""
        places = {name: place for place, name in enumerate(names)}
        padded = np.concatenate([values, np.full((*values.shape[:-1], 1), MISSING, values.dtype)], -1)
        return padded[..., [places.get(name, -1) for name in self._names]]

    def _shifted(self, curves: Sequence[Curve | None]) -> list[Curve | None]:
        """From one curve for each run."""
        return [curve and (curve[0] + shift, curve[1]) for curve, shift in zip(curves, self._shifts, strict=True)]

    def _curves(self, curves: Sequence[tuple[Steps, Any] | None], statistic: str) -> str:
        absent = np.full(len(self._firsts), MISSING)
        return _packed([self._in_columns(*curve, statistic) if curve else absent for curve in curves])

    def _strips(self) -> dict[str, str]:
        """The whole model's curves, at the map's own steps."""
        curves = [run.curves for run in self._runs]
        shown = (name for name in curves[0] if any((own[name][1] != MISSING).any() for own in curves))
        return {name: self._curves(self._shifted([own[name] for own in curves]), name) for name in shown}

    def _losses(self) -> list[dict[str, Any]]:
        """Each run's loss at all its updates, also between and after the columns. Of too many, the peaks."""
        found = []
        for run, shift in zip(self._runs, self._shifts, strict=True):
            steps, values = run.curves["loss"]
            shown = np.flatnonzero((steps + shift >= self._zoom[0]) & (steps + shift <= self._zoom[1]))
            peaks = shown[peak_places(np.abs(values[shown]), MOST_LOSSES)]
            found.append({"steps": (steps[peaks] + shift).tolist(), "values": _packed(values[peaks])})
        return found

    def _cells(self, table: Grid) -> tuple[Any, list[int | None]]:
        """A column in which this run was not measured borrows its nearest step, which is given too."""
        cells = self._in_columns(table.steps, table.values, self._statistic)
        nearest = _nearest(table.steps, self._firsts)
        is_empty = table.steps.searchsorted(self._firsts) == table.steps.searchsorted(self._lasts, "right")
        borrows = is_empty & (nearest >= 0)
        cells[borrows] = table.values[nearest[borrows]]
        steps = [int(table.steps[at]) if lent else None for at, lent in zip(nearest, borrows, strict=True)]
        return self._in_rows(table.names, cells).T, steps

    def _ratios(self) -> dict[str, str]:
        """Each cell's ratio at the step where it is furthest from 1, and the step of each run that it is from."""
        ratios, steps, rows = [], [], np.arange(len(self._names))
        for part in np.split(self._steps, self._steps.searchsorted(self._firsts))[1:]:
            tables = [(table, _nearest(table.steps, part)) for table in self._tables]
            own = _ratio(*(self._in_rows(table.names, _taken(table.values, at)) for table, at in tables))
            with np.errstate(all="ignore"):
                peaks = np.where(own == MISSING, -1, np.abs(np.log(own))).argmax(0)
            ratios.append(own[peaks, rows])
            steps.append([part[peaks], *(_taken(table.steps, at[peaks]) for table, at in tables)])
        return {"values": _packed(np.transpose(ratios)), "steps": _packed(np.transpose(steps, (1, 2, 0)))}

    def heat_map(self) -> dict[str, Any]:
        gradients = self._runs[0].gradients
        stages = {gradients.block_of(name): stage for name, stage in gradients.stages.items()} | gradients.stages
        cells, borrowed = zip(*map(self._cells, self._tables), strict=True)
        _, steps, replicas = gradients.grid("replicas", "norm")
        has_ratios = self._query.get("colour") == "ratio" and len(self._runs) > 1 and len(self._steps)
        return {
            "view": self._view,
            "statistic": self._statistic,
            "meaning": meanings.meaning(self._view, self._statistic),
            "names": self._names,
            "labels": meanings.labels(self._runs[0], self._view, self._statistic, self._names),
            "stages": [stages.get(name, 0) if "replicas" not in self._view else 0 for name in self._names],
            "steps": len(self._steps),
            "firsts": self._firsts.tolist(),
            "lasts": self._lasts.tolist(),
            "values": _packed(cells),
            "borrowed": borrowed,
            "ratios": self._ratios() if has_ratios else None,
            "strips": self._strips(),
            "losses": self._losses(),
            "replicas": {
                name: self._curves([(steps, replicas[:, at])], "norm") for at, name in enumerate(gradients.replicas)
            },
        }

    def flow(self) -> dict[str, Any]:
        """Every row at one step: of those between `from` and `to`, the one where the chosen row, or any, peaks. That is
        sought in the second run if `peak` is "versus"."""
        if not len(self._steps) or not self._names:
            return {"step": None, "layer": self._layer, "values": ""}
        names, steps, values = self._tables[-1 if self._query.get("peak") == "versus" else 0]
        steps, values = self._within(steps, values)
        judged = {self._layer or ""}.intersection(names) or set(self._names)
        values = values[:, [place for place, name in enumerate(names) if name in judged]]
        sizes = np.where(values == MISSING, -1, np.abs(values)).max(1, initial=-1)
        step = int(steps[sizes.argmax()] if len(steps) else self._steps[-1])
        rows = [self._in_rows(table.names, _at(table.steps, table.values, step)) for table in self._tables]
        return {"step": step, "layer": self._layer, "values": _packed(rows)}

    def layer(self) -> dict[str, Any]:
        """Every statistic of the chosen row: its curve, and its value at `step`. And the nearest histograms, unless
        they would pass for those of a step that was not measured, or is not finite."""
        if self._layer is None:
            return {}
        view, name, step = self._view, self._layer, int(self._query["step"])
        statistics, is_sound = {}, [False] * len(self._runs)
        for statistic in self._runs[0].statistics.get(view, ()):
            if any(curves := self._shifted([run.curve(view, statistic, name) for run in self._runs])):
                values = [_at(*curve, step) if curve else MISSING for curve in curves]
                measured = [bool(curve and step in curve[0]) for curve in curves]
                own = {"curves": self._curves(curves, statistic), "values": _packed(values), "measured": measured}
                statistics[statistic] = own
                is_sound = list(np.isfinite(values)) if statistic == self._statistic else is_sound
        runs = zip(self._runs, self._shifts, strict=True)
        found = (histograms.nearest(run, view, name, step, shift) for run, shift in runs)
        return {
            "name": name,
            "members": self._members(name),
            "firsts": self._firsts.tolist(),
            "lasts": self._lasts.tolist(),
            "statistics": statistics,
            "histograms": [
                {kind: each for kind, each in own.items() if sound or each["step"] == step}
                for own, sound in zip(found, is_sound, strict=True)
            ],
        }


def _taken(values: Any, places: Steps) -> Any:
    """Along the first axis. The place -1 gives MISSING."""
    taken = np.full((len(places), *values.shape[1:]), MISSING)
    taken[places >= 0] = values[places[places >= 0]]
    return taken


def _at(steps: Steps, values: Any, step: int) -> Any:
    """The values of this step, or MISSING if it is not among the steps."""
    return values[steps.searchsorted(step) : steps.searchsorted(step, "right")].max(0, initial=MISSING)
