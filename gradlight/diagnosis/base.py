"""A finding, and the numbers that all kinds start from."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradlight.events.gradients import Gradients, Grid, thinned
from gradlight.events.reader import MISSING

MOST_STEPS = 1000  # lasting conditions are judged on an even sample of the steps


@dataclass(frozen=True)
class Finding:
    kind: str
    layers: list[str]  # parameters or taps, where it starts
    steps: list[int]  # those of an episode, or the first and last of a lasting condition
    message: str


class Sampled:
    def __init__(self, gradients: Gradients) -> None:
        self.gradients = gradients
        self.steps = thinned(gradients.steps, MOST_STEPS)
        self.grid = functools.cache(self._grid)

    def _grid(self, view: str, statistic: str) -> Grid:
        return self.gradients.grid(view, statistic, self.steps)

    def usual(self, view: str, statistic: str) -> dict[str, float]:
        """Each layer's median over the steps at which it has a finite value."""
        names, _, values = self.grid(view, statistic)
        medians: Any = np.nanmedian(np.where(np.isfinite(values), values, np.nan), 0) if len(values) else []
        return {name: float(median) for name, median in zip(names, medians, strict=False) if not np.isnan(median)}

    def at(self, step: int, view: str, statistic: str) -> dict[str, float]:
        names, _, values = self.gradients.grid(view, statistic, np.array([step]))
        return {name: float(value) for name, value in zip(names, values[0], strict=True) if value != MISSING}

    def siblings(self, name: str) -> list[str]:
        """The parameters of the same module, or a tap by itself."""
        if name not in self.gradients.params:
            return [name]
        module_of = self.gradients.module_of
        return [other for other in self.gradients.params if module_of(other) == module_of(name)]

    def largest(self, most: int = 3) -> list[str]:
        norms = self.usual("params", "norm")
        return sorted(norms, key=lambda name: -norms[name])[:most]


def span(steps: Any) -> list[int]:
    return sorted({int(steps[0]), int(steps[-1])})


def during(steps: Any) -> str:
    return f"steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {steps[0]}"
