"""All that the tab can map of one run. A view is a kind of rows, such as parameters, and has several statistics."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradlight.checks.judging import stored_kinds
from gradlight.checks.ledger import stored
from gradlight.checks.records import Records
from gradlight.checks.registry import built_in_checks
from gradlight.events import tags
from gradlight.events.gradients import VIEWS, Gradients, Grid, merged_order, tag
from gradlight.events.reader import MISSING, Curve, Steps

MANY_PARAMETERS = 60  # with more, the map opens on blocks
_EMPTY = Grid([], np.zeros(0, np.int64), np.zeros((0, 0), np.float32))
NO_LAYER = "(model)"  # the row of the records that have none
_MORE_ROWS = {"parameters": ["not_optimized"]}
_CHECKUP = "checkup:"  # and a source of records. A signal's family is one word, so no other view begins so.


def nearest_row(names: Sequence[str], layer: str) -> str | None:
    """The layer's own row, or else the first of its parts, or else the smallest module that holds it."""
    if layer in names:
        return layer
    parts = (name for name in names if name.startswith((f"{layer}.", f"{layer}/")))
    holders = (name for name in names if layer.startswith(f"{name}."))
    return next(parts, None) or max(holders, key=len, default=None)


class Views:
    """Tables hold NaN wherever a layer had a non-finite element."""

    def __init__(self, gradients: Gradients) -> None:
        self.gradients, self._checkups = gradients, gradients.run.checkups()
        self._records = functools.cache(functools.partial(Records, self._checkups))
        self._checkup_steps = np.array([each.step for each in self._checkups], np.int64)
        self._checkup_tables = functools.cache(self._read_checkups)
        self._tables: dict[tuple[str, str], Grid] = {}

    @functools.cached_property
    def statistics(self) -> dict[str, list[str]]:
        """Those of each view that the run has."""
        gradients = self.gradients
        views = (view for view in gradients.views if view not in VIEWS or len(gradients.steps))
        found = {view: gradients.statistics(view) for view in views}
        # Of a check-up's records: those that prove a built-in kind or a finding, and all the numbers of the user's own.
        own = ((_CHECKUP + kind, name) for kind in stored_kinds(gradients.run) for name in self._records(kind).names)
        proofs = [each for check in built_in_checks() for each in check.shows]
        for entry in stored(gradients.run).values():
            proofs += [(view, name) for view, name in entry.shows if name in entry.finding.evidence]
        for view, name in dict.fromkeys([*proofs, *own]):
            if view.startswith(_CHECKUP) and self._records(view.removeprefix(_CHECKUP)).has_numbers(name):
                found.setdefault(view, []).append(name)
        return {view: statistics for view, statistics in found.items() if statistics}

    def has(self, view: str, statistic: str) -> bool:
        return statistic in self.statistics.get(view, ())

    def nearest(self, view: str, statistic: str, filtered: bool) -> tuple[str, str]:
        """The view and statistic to show. A link, or a page that was open before, may name some that the run lacks."""
        if view not in self.statistics:
            large = len(self.gradients.params) > MANY_PARAMETERS and "blocks" in self.statistics
            view = "blocks" if large and not filtered else next(iter(self.statistics), "")
        return view, statistic if self.has(view, statistic) else self.statistics.get(view, [""])[0]

    def names(self, view: str, statistic: str) -> list[str]:
        if view.startswith(_CHECKUP):
            return self._of_checkups(view, statistic).names
        if view in VIEWS:
            return self.gradients.names(view)
        written = self.gradients.run.tags()
        return [name for name in self.gradients.names(view) if tag(view, statistic, name) in written]

    def members(self, view: str, name: str) -> list[str]:
        """A block's parameters. Any other row has none."""
        return self.gradients.blocks.get(name, []) if view == "blocks" else []

    def steps(self, view: str, statistic: str) -> Steps:
        if view not in VIEWS:
            return self.table(view, statistic).steps
        return self.gradients.measured_steps if _has_checkups(view, statistic) else self.gradients.steps

    def table(self, view: str, statistic: str) -> Grid:
        """The last two are kept, as a large one takes a while to make."""
        if not self.has(view, statistic):
            return _EMPTY
        if view.startswith(_CHECKUP):
            return self._of_checkups(view, statistic)
        table = self._tables.pop((view, statistic), None) or self._read(view, statistic, self.names(view, statistic))
        self._tables = dict([*self._tables.items()][-1:]) | {(view, statistic): table}
        return table

    def curve(self, view: str, statistic: str, name: str) -> Curve | None:
        """One row, which is quick even if its table is large."""
        if not self.has(view, statistic) or name not in self.names(view, statistic):
            return None
        small = view.startswith(_CHECKUP)
        names, steps, values = self.table(view, statistic) if small else self._read(view, statistic, [name])
        return steps, values[:, names.index(name)].astype(np.float64)

    def _of_checkups(self, view: str, name: str) -> Grid:
        """Every statistic of a view has the same rows."""
        names, tables = self._checkup_tables(view)
        values, largest = tables[name], np.finfo(np.float32).max
        values = np.where(np.isfinite(values), values.clip(-largest, largest), values).astype(np.float32)
        return Grid(names, self._checkup_steps, values)

    def _read_checkups(self, view: str) -> tuple[list[str], dict[str, Any]]:
        """A check may add rows to a probe's, as `not_optimized` does for the parameters that no optimizer has."""
        source = view.removeprefix(_CHECKUP)
        sources = [self._records(each) for each in (source, *_MORE_ROWS.get(source, ()))]
        names = merged_order([self.gradients.params * (len(sources) > 1), *(each.layers for each in sources)])
        places = {name: place for place, name in enumerate(dict.fromkeys([*names, NO_LAYER]))}
        tables = {name: np.full((len(self._checkups), len(places)), MISSING) for name in self.statistics[view]}
        for records, (name, table) in itertools.product(sources, tables.items()):
            own = [places[layer] for layer in (*records.layers, NO_LAYER)]
            with np.errstate(invalid="ignore"):
                np.maximum.at(table.T, own, records.rows(name).T)
        shown = np.any([(table != MISSING).any(0) for table in tables.values()], 0)
        return list(itertools.compress(places, shown)), {name: table[:, shown] for name, table in tables.items()}

    def _read(self, view: str, statistic: str, names: list[str]) -> Grid:
        if _has_checkups(view, statistic):
            grid = self.gradients.norms(view, names)
        elif view in VIEWS:
            grid = self.gradients.grid(view, statistic, names=names)
            if (view, statistic) == ("params", "update_ratio"):  # the signal follows the optimizers' parameters only
                still = self._records("not_optimized").latest(statistic)
                grid.values[(grid.values == MISSING) & np.isin(names, list(still))] = 0
        else:  # a signal may be measured at check-ups, between the sampled steps
            grid = Grid(names, *self.gradients.run.matrix([tag(view, statistic, name) for name in names]))
        if statistic in tags.STATISTICS and statistic != "nonfinite" and self.has(view, "nonfinite"):
            suspect = np.arange(len(grid.steps))
            if view in ("params", "blocks"):  # a finite global norm clears a step
                suspect = np.flatnonzero(~np.isin(grid.steps, self._finite_steps))
            if len(suspect):
                rows, columns = np.nonzero(
                    self.gradients.grid(view, "nonfinite", grid.steps[suspect], names).values > 0
                )
                grid.values[suspect[rows], columns] = np.nan
        return grid

    @functools.cached_property
    def _finite_steps(self) -> Any:
        steps, norms = self.curves["global norm"]
        return steps[np.isfinite(norms)]

    @functools.cached_property
    def curves(self) -> dict[str, Curve]:
        """Those of the whole model, which stand above the map, at every step for which they are known."""
        gradients, at_checkups = self.gradients, self._records("parameters").rows("global_norm")[:, -1]
        return {
            "loss": _joined(gradients.curve(tags.LOSS), gradients.history[:2]),
            "global norm": _joined(gradients.curve(tags.GRAD_NORM), (self._checkup_steps, at_checkups)),
            "after clipping": gradients.curve(tags.GRAD_NORM_CLIPPED),
        }


def _has_checkups(view: str, statistic: str) -> bool:
    return view in ("params", "blocks") and statistic == "norm"


def _joined(first: Curve, second: tuple[Steps, Any]) -> Curve:
    """Where both have a step, the first counts."""
    known = second[1] != MISSING
    steps, places = np.unique(np.concatenate([first[0], second[0][known]]), return_index=True)
    return steps, np.concatenate([first[1], second[1][known]])[places]
