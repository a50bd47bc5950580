"""What the tab asks about one run. Long runs are reduced by their maxima, so a one-step spike stays visible."""

import base64
import dataclasses
import functools
from typing import Any

import numpy as np

from gradlight.diagnosis import Diagnosis, diagnose
from gradlight.diagnosis.base import Finding
from gradlight.events import tags
from gradlight.events.gradients import Gradients, tag
from gradlight.events.reader import MISSING, Run, Steps

MOST_COLUMNS = 2000
Query = dict[str, str]


def _packed(values: Any) -> str:
    """JSON has no NaN, and is slow for a million numbers."""
    return base64.b64encode(np.ascontiguousarray(values, "<f4").tobytes()).decode()


def _magnitudes(values: Any) -> Any:
    return np.abs(values, out=values, where=values != MISSING)


class Answers:
    def __init__(self, run: Run) -> None:
        self.run, self._gradients = run, Gradients(run)
        self._whole = functools.lru_cache(maxsize=2)(self._values)

    @functools.cached_property
    def _diagnosis(self) -> Diagnosis | None:
        return None if self.run.behind else diagnose(self._gradients)

    def overview(self, query: Query) -> Any:
        gradients = self._gradients
        kept = ("step", "kind", "message", "layers", "path", "earlier")
        findings = self._diagnosis.findings if self._diagnosis else []
        return {
            "loading": self.run.behind,
            "sampled": len(gradients.steps),
            "last": int(gradients.steps[-1]) if len(gradients.steps) else None,
            "views": {view: gradients.statistics(view) for view in gradients.views if gradients.statistics(view)},
            "params": len(gradients.params),
            "findings": [self._placed(finding) for finding in findings],
            "damage": self.run.damage,
            "not_checked": self._diagnosis.not_checked if self._diagnosis else {},
            "incidents": [{key: each[key] for key in kept} | {"view": "params"} for each in gradients.incidents],
        }

    def _placed(self, finding: Finding) -> dict[str, Any]:
        """With the view and the row that show it. A module is shown by its first parameter."""
        params, taps = self._gradients.params, self._gradients.taps
        rows = (row for name in finding.layers for row in (*params, *taps) if row == name or row.startswith(f"{name}."))
        row = finding.layers[0] if finding.layers[:1] and finding.layers[0] in taps else next(rows, None)
        return dataclasses.asdict(finding) | {"view": "params" if row is None or row in params else "taps", "row": row}

    def _values(self, view: str, statistic: str, steps: Steps | None = None, names: list[str] | None = None) -> Any:
        """Magnitudes, with NaN wherever the layer had a non-finite element."""
        if view not in self._gradients.views or statistic not in self._gradients.statistics(view):
            raise ValueError(f"there is no {statistic} of {view}")
        _, steps, values = self._gradients.grid(view, statistic, steps, names)
        if view != "replicas" and statistic in tags.STATISTICS and statistic != "nonfinite":
            all_steps, norms = self._norms
            suspect = np.flatnonzero(~np.isin(steps, all_steps[np.isfinite(norms)]))
            if view not in ("params", "blocks"):  # the global norm says nothing of these
                suspect = np.arange(len(steps))
            counts = self._gradients.grid(view, "nonfinite", steps[suspect], names).values
            rows, columns = np.nonzero(counts > 0)
            values[suspect[rows], columns] = np.nan
        return _magnitudes(values)

    @functools.cached_property
    def _norms(self) -> Any:
        return self._gradients.curve(tags.GRAD_NORM)

    def _window(self, query: Query) -> slice:
        steps = self._gradients.steps
        first, last = float(query.get("from") or -np.inf), float(query.get("to") or np.inf)
        return slice(np.searchsorted(steps, first), np.searchsorted(steps, last, "right"))

    def _columns(self, query: Query) -> tuple[Steps, Any]:
        """The window's steps, and where each column begins among them."""
        steps = self._gradients.steps[self._window(query)]
        count = min(len(steps), max(int(query.get("columns", 600)), 1), MOST_COLUMNS)
        return steps, np.arange(count) * len(steps) // max(count, 1)

    @staticmethod
    def _reduced(values: Any, starts: Any) -> Any:
        """(columns, ...) maxima. NaN wins over any number, and any number over MISSING."""
        return np.array([part.max(0) for part in np.split(values, starts[1:])]) if len(starts) else values[:0]

    def _rows(self, query: Query) -> tuple[list[str], list[int]]:
        names, wanted = (
            self._gradients.names(query["view"] if query["view"] in self._gradients.views else "params"),
            query.get("filter", "").lower(),
        )
        places = [place for place, name in enumerate(names) if wanted in name.lower()]
        return [names[place] for place in places], places

    def heat_map(self, query: Query) -> Any:
        gradients, (names, places), (steps, starts) = self._gradients, self._rows(query), self._columns(query)
        values = self._reduced(self._whole(query["view"], query["statistic"])[self._window(query)], starts)
        stages = {gradients.block_of(name): stage for name, stage in gradients.stages.items()} | gradients.stages
        replicas = self._reduced(gradients.grid("replicas", "norm", steps).values, starts)
        return {
            "names": names,
            "stages": [stages.get(name, 0) if query["view"] != "replicas" else 0 for name in names],
            "firsts": steps[starts].tolist(),
            "lasts": steps[np.append(starts[1:], len(steps))[: len(starts)] - 1].tolist(),
            "values": _packed(values[:, places].T),
            "norm": _packed(self._reduced(self.run.matrix([tags.GRAD_NORM], steps)[1], starts)),
            "replicas": dict(zip(gradients.replicas, map(_packed, replicas.T), strict=True)),
        }

    def flow(self, query: Query) -> Any:
        """Every layer at one step: of those between `from` and `to`, the one where `name`, or any, is largest."""
        (names, places), window = self._rows(query), self._window(query)
        steps, values = (
            self._gradients.steps[window],
            self._whole(query["view"], query["statistic"])[window][:, places],
        )
        if not values.size:
            return {"step": None, "values": ""}
        judged = values[:, names.index(query["name"])] if query.get("name") in names else values.max(1)
        return {"step": int(steps[judged.argmax()]), "values": _packed(values[judged.argmax()])}

    def layer(self, query: Query) -> Any:
        view, name, (steps, starts) = query["view"], query["name"], self._columns(query)
        shown = [s for s in self._gradients.statistics(view) if s not in ("mean", "std", "nonfinite", "weight_norm")]
        curves = {s: _packed(self._reduced(self._values(view, s, steps, [name]), starts)) for s in shown}
        histograms = {}
        for kind in ("hist", "log2") if view not in ("blocks", "replicas") else ():
            if places := self.run.histogram_places(tag(view, kind, name)):
                step, *where = min(places, key=lambda place: abs(place[0] - int(query["step"])))
                buckets = self.run.histograms_at(*where)[tag(view, kind, name)]  # type: ignore[arg-type]
                histograms[kind] = {"step": step, "buckets": buckets.tolist()}
        return {"steps": steps[starts].tolist(), "curves": curves, "histograms": histograms}
