"""A finding, and the numbers that all kinds start from."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradlight.diagnosis.checkups import Checkups, median
from gradlight.events.gradients import Gradients, Grid, thinned
from gradlight.events.reader import MISSING
from gradlight.events.text import listed

MOST_STEPS = 1000  # lasting conditions are judged on an even sample of the steps
CERTAIN = (
    "not_optimized",
    "stale_gradient",
    "no_update",
    "replicas_apart",
    "same_data",
    "eval_mode",
    "double_activation",
)


@dataclass(frozen=True)
class Finding:
    kind: str
    layers: list[str]  # parameters, modules or taps, where it starts
    steps: list[int]  # those of an episode, or the first and last of a lasting condition
    message: str  # one line, which ends with the remedy
    evidence: dict[str, Any] = field(default_factory=dict)
    remedy: str = ""
    certain: bool = False  # a fact about the program, and not a judgement of a curve


def finding(kind: str, layers: list[str], steps: list[int], what: str, remedy: str, **evidence: Any) -> Finding:
    return Finding(kind, layers, steps, f"{what} {remedy}", _plain(evidence), remedy, kind in CERTAIN)


def _plain(value: Any) -> Any:
    """Data that JSON can hold."""
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


class NotChecked(Exception):
    """The run holds too little to tell. The message says why."""


class Sampled:
    """A run's sampled steps and its check-ups. With `final`, no more of either will come."""

    def __init__(self, gradients: Gradients, final: bool) -> None:
        self.gradients, self.final, self.checkups = gradients, final, Checkups(gradients.run)
        self.steps = thinned(gradients.steps, MOST_STEPS)
        self.grid = functools.cache(self._grid)
        self.usual = functools.cache(self._usual)

    def need(self, key: str, least: int = 1) -> Checkups:
        """The check-ups, if enough of them have this entry."""
        if not len(self.checkups):
            raise NotChecked("the run has no check-ups, which come with diagnose=True")
        if (count := sum(key in note for note in self.checkups.notes)) < least:
            raise NotChecked(
                "the run is too short" if count or len(self.checkups) < least else "it could not be measured"
            )
        if key == "params":
            self.need_gradients()
        return self.checkups

    def need_forward(self) -> None:
        """The check-ups must have seen all of the forward pass."""
        forward = self.need("forward").having("forward")
        if compiled := [name or "the model" for _, each in forward[:1] for name in each["compiled"]]:
            raise NotChecked(f"torch.compile hides what runs inside {listed(compiled)}")
        if not any(each["operations"] for _, each in forward):
            raise NotChecked("no forward pass was seen. In a plain loop, call run.batch(batch) before it")

    def need_gradients(self) -> None:
        if not self.gradients.has_rows:
            raise NotChecked("no layer's gradient was sampled")

    def _grid(self, view: str, statistic: str) -> Grid:
        return self.gradients.grid(view, statistic, self.steps)

    def _usual(self, view: str, statistic: str) -> dict[str, float]:
        """Each layer's median over the steps at which it has a finite value."""
        names, _, values = self.grid(view, statistic)
        medians: Any = median(np.where(np.isfinite(values), values, np.nan), 0)
        return {name: usual for name, usual in zip(names, medians.tolist(), strict=True) if not math.isnan(usual)}

    def at(self, step: int, view: str, statistic: str) -> dict[str, float]:
        names, _, values = self.gradients.grid(view, statistic, np.array([step]))
        return {name: float(value) for name, value in zip(names, values[0], strict=True) if value != MISSING}

    def siblings(self, name: str) -> list[str]:
        """The parameters of the same module, or a tap by itself."""
        if name not in self.gradients.params:
            return [name]
        module_of = self.gradients.module_of
        return [other for other in self.gradients.params if module_of(other) == module_of(name)]

    def in_forward_order(self, names: list[str]) -> list[str]:
        """Parameters as their modules ran. One whose module was not seen stays behind the one before it."""
        place, places = -1, {}
        for name in self.gradients.params:
            places[name] = place = self.checkups.depth.get(self.gradients.module_of(name), place)
        return sorted(names, key=lambda name: places.get(name, -1))

    def parameters_of(self, module: str) -> list[str]:
        return [name for name in self.gradients.params if self.gradients.module_of(name) == module]

    def largest(self, most: int = 3) -> list[str]:
        norms = self.usual("params", "norm")
        return sorted(norms, key=lambda name: -norms[name])[:most]


def span(steps: Any) -> list[int]:
    return sorted({int(steps[0]), int(steps[-1])})


def during(steps: Any) -> str:
    return f"steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {steps[0]}"
