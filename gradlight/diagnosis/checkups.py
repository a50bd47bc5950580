"""A run's check-ups as tables of check-ups by layers."""

import functools
import math
from typing import Any

import numpy as np

from gradlight.events.gradients import Grid, merged_order
from gradlight.events.reader import MISSING, Run, Steps

FRESH_TAIL = 1.25  # see `look_fresh`


class Checkups:
    """If the weights have become NaN for good, the check-ups from there on are left out: they show only its effects."""

    def __init__(self, run: Run) -> None:
        found = run.checkups()
        while len(found) > 1 and _has_nan_weights(found[-1][1]):
            found.pop()
        self.steps: Steps = np.array([step for step, _ in found], np.int64)
        self.notes: list[dict[str, Any]] = [content for _, content in found]
        self.names, self.grid = functools.cache(self._names), functools.cache(self._grid)
        self.known = functools.cache(self._known)

    def __len__(self) -> int:
        return len(self.notes)

    @property
    def span(self) -> int:
        """How many updates they cover."""
        return int(self.steps[-1] - self.steps[0]) + 1 if len(self) else 0

    @property
    def from_the_start(self) -> bool:
        """False for a run that was first watched after a resume. Hugging Face numbers the first update 1."""
        return bool(self.steps[0] <= 1)

    def having(self, key: str) -> list[tuple[int, Any]]:
        """The (step, value) of those in which this entry is there and not empty."""
        return [(int(step), note[key]) for step, note in zip(self.steps, self.notes, strict=True) if note.get(key)]

    def series(self, key: str) -> Any:
        """One number of each, or NaN."""
        return np.array([math.nan if note.get(key) is None else note[key] for note in self.notes], np.float64)

    def _names(self, section: str) -> list[str]:
        lists = dict.fromkeys(tuple(note[section]["names"]) for note in self.notes if section in note)
        return merged_order([list(names) for names in lists])

    def _grid(self, section: str, column: str) -> Grid:
        names = self.names(section)
        places, values = {name: place for place, name in enumerate(names)}, np.full((len(self), len(names)), MISSING)
        if names and all(note.get(section, {}).get("names") == names for note in self.notes):
            values[:] = [[MISSING if v is None else v for v in note[section][column]] for note in self.notes]
            return Grid(names, self.steps, values)
        for row, note in zip(values, self.notes, strict=True):
            if (own := note.get(section)) and own["names"]:
                listed = [MISSING if value is None else value for value in own[column]]
                row[[places[name] for name in own["names"]]] = listed
        return Grid(names, self.steps, values)

    def _known(self, section: str, column: str) -> Any:
        """The same values, with NaN for all that is missing or not finite."""
        values = self.grid(section, column).values
        return np.where(np.isfinite(values), values, np.nan)

    def latest(self, section: str, column: str) -> dict[str, Any]:
        tables = (note[section] for note in self.notes if section in note)
        return {name: value for own in tables for name, value in zip(own["names"], own[column], strict=True)}

    @functools.cached_property
    def look_fresh(self) -> bool:
        """Whether the run began with random weights. Pretraining leaves a few far larger than any initialiser's."""
        tails = self.known("params", "tail")[0][self.grid("params", "matrix").values[0] == 1] if len(self) else []
        return not np.mean(np.greater(tails, FRESH_TAIL)) > 0.25

    @functools.cached_property
    def against_guessing(self) -> float:
        """The latest losses over that of a model that knows nothing, or NaN if the loss function does not tell."""
        return float(median(self.series("against_guessing")[-4:]))

    @functools.cached_property
    def depth(self) -> dict[str, int]:
        """For each module with weights that was seen to run, its place in the forward pass."""
        return {name: place for place, name in enumerate(self.names("layers"))}


def _has_nan_weights(note: dict[str, Any]) -> bool:
    return any(weight is not None and math.isnan(weight) for weight in note.get("params", {}).get("weight", ()))


def median(values: Any, axis: int = -1) -> Any:
    """Of those that are not NaN. It is many times faster than numpy's on small tables."""
    ordered, counts = np.sort(values, axis), np.expand_dims((~np.isnan(values)).sum(axis), axis)
    if not ordered.shape[axis]:
        return np.full(counts.shape, np.nan).squeeze(axis)
    low, high = (np.take_along_axis(ordered, np.maximum(place, 0), axis) for place in ((counts - 1) // 2, counts // 2))
    return ((low + high) / 2).squeeze(axis)
