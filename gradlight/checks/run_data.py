"""What a check judges: a run's sampled steps and its check-ups, from the events alone."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gradlight.checks.arrays import mean, median
from gradlight.checks.records import Records
from gradlight.events import tags
from gradlight.events.gradients import Gradients, Grid, thinned
from gradlight.events.reader import MISSING, Steps
from gradlight.events.records import Checkup, Record
from gradlight.events.text import Place, listed

MOST_STEPS = 1000  # lasting conditions are judged on an even sample of the steps
FRESH_TAIL = 1.25  # see `looks_fresh`
TOO_SHORT = "the run is too short"
FORWARD = "the look at the forward pass"  # its name in the safety net

Result = TypeVar("Result")


class NotChecked(Exception):
    """The run holds too little to tell. The message says why."""


class RunData:
    """Of a long run, 32 check-ups are kept: the first, the latest, and some in between.

    Attributes:
        final: False while the run trains. A check should then hold back what a few more steps may clear up.
    """

    # `checkup_steps` leaves out those after the weights have become NaN for good, which show only its effects.
    # `all_checkups` and `of_all` have them too. `sampled_steps` are those that `grid` and `usual` cover. `own` has the
    # check's records, `off` why each part was switched off, and `left_out` the steps that were not measured.
    def __init__(self, gradients: Gradients, final: bool) -> None:
        self.gradients, self.final = gradients, final
        self.all_checkups = gradients.run.checkups()
        judged = self.all_checkups.copy()
        while len(judged) > 1 and _has_nan_weights(judged[-1]):
            judged.pop()
        self.checkup_steps: Steps = np.array([each.step for each in judged], np.int64)
        self.sampled_steps = thinned(gradients.steps, MOST_STEPS)
        # A check that failed in an earlier attempt may have been mended.
        began = max((step for step, _ in gradients.run.notes(tags.ATTEMPT, replaced=False)), default=0)
        notes = gradients.run.notes(tags.UNCHECKED, replaced=False)
        failures = [(step, note) for step, note in notes if note.get("failed", True)]
        self.left_out = {note["part"]: note["reason"] for _, note in notes if not note.get("failed", True)}
        self.off = {
            n["part"]: n["reason"] for at, n in failures if at >= began or not n["part"].startswith("the check")
        }
        ended = gradients.run.notes(tags.END, replaced=False)
        ends = [Checkup.decoded(step, end["records"]) for step, end in ended if "records" in end]
        self.of = functools.cache(functools.partial(Records, judged, ends=ends))
        self.of_all = functools.cache(functools.partial(Records, self.all_checkups, ends=ends))
        self.grid, self.usual = functools.cache(self._grid), functools.cache(self._usual)
        self.own, self._derived = self.of(""), dict[Any, Any]()

    def as_seen_by(self, kind: str) -> "RunData":
        view = object.__new__(RunData)
        vars(view).update(vars(self), own=self.of(kind))
        return view

    def last(self, name: str) -> Record | None:
        """The latest record of this name, or None. It has `step`, `name`, `layer`, `value`, `file` and `line`."""
        return self.own.last(name)

    def all(self, name: str) -> list[Record]:
        """All of its records of this name, oldest first."""
        return self.own.all(name)

    def derived(self, function: "Callable[[RunData], Result]") -> Result:
        """What several checks work out from the run, which is then worked out once."""
        if function not in self._derived:
            self._derived[function] = function(self)
        result: Result = self._derived[function]
        return result

    # What a check needs

    def require(self, condition: object, reason: str) -> None:
        """Otherwise the kind is listed as not checked, with this reason."""
        if not condition:
            raise NotChecked(reason)

    def need(self, source: str, least: int = 1) -> Records:
        """A probe's or a signal's records, if it has been at work in that many check-ups."""
        self.require(len(self.checkup_steps), "the run has no check-ups, which come with diagnose=True")
        failed = {f"the {part} {source}" for part in ("check", "signal")} & self.off.keys()
        self.require(not failed, "it could not be measured")
        self.require(np.count_nonzero(self.of("run").series("updates")) >= least, TOO_SHORT)
        return self.of(source)

    def need_gradients(self) -> None:
        self.require(self.gradients.has_rows, "no layer's gradient was sampled")

    def need_forward(self) -> None:
        """The latest check-up must have seen all of the pass that was trained."""
        hidden = self.need("run").by_step("hidden").get(int(self.checkup_steps[-1]), {})
        self.require(FORWARD not in self.off, "it could not be measured")
        for reason in hidden.values():
            parts = listed([name or "the model" for name in hidden if hidden[name] == reason])
            self.require(reason != "nothing", "no check-up that can be judged saw a forward pass")
            raise NotChecked(f"{reason} hides what runs inside {parts}")

    # Facts of the run

    @property
    def span(self) -> int:
        """How many updates the check-ups cover."""
        return int(self.checkup_steps[-1] - self.checkup_steps[0]) + 1 if len(self.checkup_steps) else 0

    @property
    def last_step(self) -> int:
        return int(
            max(
                [
                    *self.sampled_steps[-1:],
                    *self.gradients.history.steps[-1:],
                    *(each.step for each in self.all_checkups[-1:]),
                ],
                default=0,
            )
        )

    @property
    def from_the_start(self) -> bool:
        """False for a run that was first watched after a resume. Hugging Face numbers the first update 1."""
        return bool(self.checkup_steps[0] <= 1)

    @property
    def looks_fresh(self) -> bool:
        """Whether the run began with random weights. Pretraining leaves a few far larger than any initialiser's."""
        parameters = self.of("parameters")
        return not mean(parameters.values("tail")[0][parameters.table("matrix")[0] == 1] > FRESH_TAIL) > 0.25

    @property
    def losses(self) -> Any:
        """For each check-up, the mean loss of the updates just before it."""
        return self.of("run").series("recent_loss")

    @property
    def against_guessing(self) -> float:
        """The latest losses over that of a model that knows nothing, or NaN if the loss function does not tell."""
        return float(median(self.of("losses").series("against_guessing")[-4:]))

    @property
    def replicas(self) -> int:
        return int(self.need("run").series("replicas")[-1])

    @property
    def sharded(self) -> bool:
        return bool(self.need("run").series("sharded")[-1])

    @property
    def incidents(self) -> list[dict[str, Any]]:
        """The guard's bad steps, without those that were trained again after a resume."""
        of_steps = (each for each in self.gradients.incidents if each["kind"] not in ("exception", "divergence"))
        return [each for each in of_steps if not each["earlier"]]

    # Sampled steps

    def _grid(self, view: str, statistic: str) -> Grid:
        return self.gradients.grid(view, statistic, self.sampled_steps)

    def _usual(self, view: str, statistic: str) -> dict[str, float]:
        """Each layer's median over the steps at which it has a finite value."""
        names, _, values = self.grid(view, statistic)
        medians: Any = median(np.where(np.isfinite(values), values, np.nan), 0)
        return {name: usual for name, usual in zip(names, medians.tolist(), strict=True) if not math.isnan(usual)}

    def at(self, step: int, view: str, statistic: str) -> dict[str, float]:
        names, _, values = self.gradients.grid(view, statistic, np.array([step]))
        return {name: float(value) for name, value in zip(names, values[0], strict=True) if value != MISSING}

    def largest(self, most: int = 3) -> list[str]:
        """The parameters with the largest gradients."""
        norms = self.usual("params", "norm")
        return sorted(norms, key=lambda name: -norms[name])[:most]

    # Layers

    def siblings(self, name: str) -> list[str]:
        """The parameters of the same module, or a tap by itself."""
        return self.parameters_of(self.gradients.module_of(name)) if name in self.gradients.params else [name]

    def parameters_of(self, module: str) -> list[str]:
        return [name for name in self.gradients.params if self.gradients.module_of(name) == module]

    def with_parameters(self, *modules: str) -> list[str]:
        return list(dict.fromkeys(name for each in modules if each for name in (each, *self.parameters_of(each))))

    def in_forward_order(self, names: list[str]) -> list[str]:
        """Parameters as their modules ran. One whose module was not seen stays behind the one before it."""
        ran = {name: place for place, name in enumerate(self.of("outputs").layers)}
        place, places = -1, {}
        for name in self.gradients.params:
            places[name] = place = ran.get(self.gradients.module_of(name), place)
        return sorted(names, key=lambda name: places.get(name, -1))

    def called_at(self, layer: str) -> Place | None:
        """The line that calls this module, or this parameter's."""
        return self.of("outputs").place(layer) or self.of("outputs").place(layer.rpartition(".")[0] or "(model)")

    def optimizer_at(self, parameter: str = "") -> Place | None:
        """The line that built this parameter's optimizer, or else the first one."""
        return self.of("parameters").place(parameter) or self.of("parameters").place("")


def _has_nan_weights(checkup: Checkup) -> bool:
    return any(map(math.isnan, checkup.column("parameters", "weight_norm").values))


def steps_of(records: list[Record]) -> list[int]:
    return sorted({each.step for each in records})


def during(steps: Any) -> str:
    first, *others = steps
    return f"steps {first} to {others[-1]}" if others else f"step {first}"


def at_steps(steps: list[int]) -> str:
    return f"at step{'s' if len(steps) > 1 else ''} {listed(steps)}"
