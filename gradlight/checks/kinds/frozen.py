from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from gradlight.checks.base import Check
from gradlight.checks.finding import Finding
from gradlight.checks.probes.initial import VALUES, is_as_drawn
from gradlight.checks.run_data import RunData, during, steps_of
from gradlight.events.text import listed
from gradlight.model.loading import first_values
from gradlight.model.ops import upstream_of
from gradlight.model.source import built_at

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from gradlight.signals.recording import CheckStep, Merged

MOST_MATRICES = 48  # that are read at a check-up: the last ones, and some from all over the model


class _Matrix(NamedTuple):
    state: str  # zero, random or trained
    is_last: bool
    has_bias: bool
    size: float


class Frozen(Check):
    """A layer that the trained pass runs through is frozen, although its weights are still exactly as an initialiser
    drew them: a new head, or a backbone that was never loaded. Or it is frozen at zero, as an adapter's second half
    starts. Or all is frozen. The line calls that layer. One random layer at the start is taken for fixed features. It
    knows torch's default, Xavier and Kaiming initialisations, and a normal one of 0.02.

    Broken:
        model[5].requires_grad_(False)
    Healthy:
        model[0].requires_grad_(False)
    """

    kind, order, certain, needs, reach, single = "frozen", 16, True, ("forward",), "model", True
    explains = ("slow_updates", "dead", "starved_term", "no_update", "weight_decay")

    def before_backward(self, step: CheckStep, loss: Tensor) -> None:
        from gradlight.model.operations import is_readable

        root = step.flow.of(loss)
        layers = [op for op in root.upstream() if op.weights]  # the last comes first
        if all(weight.needs_grad for op in layers for weight in op.weights):
            return
        trained = [
            op for op in root.trained() if any(each.name == "parameter" and each.needs_grad for each in op.inputs)
        ]
        # A teacher's layers pass no gradient, and feed nothing that is trained.
        used = {*root.trained(), *upstream_of(trained)}
        layers = [op for op in layers if op in used and op.name != "embedding"]
        frozen = {w.parameter: op for op in layers for w in op.weights if not w.needs_grad and w.parameter is not None}
        uses = Counter(w.parameter for op in layers for w in op.weights)  # a reservoir is used at every time step
        known = [
            p
            for p in frozen
            if uses[p] <= 3 and is_readable(p) and p.is_floating_point() and step.name_of(p) != "(outside the module)"
        ]
        chosen = known[:16] + known[16 :: len(known) // (MOST_MATRICES - 16) + 1]
        step.summarize("weights", [(step.name_of(p), first_values(p, VALUES)) for p in chosen])
        for parameter in chosen:
            op = frozen[parameter]
            biases = [each.parameter for each in op.inputs if each.name == "parameter" and len(each.shape) == 1]
            bias = biases[0].detach().any() if biases and biases[0] is not None and is_readable(biases[0]) else None
            size = first_values(parameter, VALUES).abs().float().mean()  # a summary's last digits depend on the kernel
            facts = tuple(parameter.shape), op is layers[0], bias, size, op.place
            step.keep("layers", (step.name_of(parameter), *facts))

    def on_step(self, step: CheckStep, optimizer: Optimizer) -> None:
        step.record("trainable", len(step.trainable()), at=built_at(optimizer))

    def on_merged(self, merged: Merged) -> None:
        weights, layers = merged.table("weights", 0).summaries(), {name: rest for name, *rest in merged.kept("layers")}
        for name, (shape, is_last, bias, size, place) in layers.items():
            if own := weights.get(name):
                state = "zero" if not own.abs_max else "random" if is_as_drawn(own, shape, bool(bias)) else "trained"
                merged.record(
                    "state", list(_Matrix(state, is_last, bias is not None, float(size))), layer=name, at=place
                )

    def judge(self, run: RunData) -> Iterator[Finding]:
        states, counts = run.need(self.kind).by_step("state"), run.all("trainable")
        if len(counts) >= 2 and not any(each.value for each in counts):
            what = (
                f"Nothing is trained in {during(steps_of(counts))}: no parameter of the optimizer requires a gradient."
            )
            remedy = "Unfreeze what should learn. peft loads an adapter frozen, unless you pass is_trainable=True."
            yield self.finding(what, remedy, counts[-1], steps=steps_of(counts))
            return
        if not states or (not run.final and run.span < 20) or max(states) != run.checkup_steps[-1]:
            return
        first, last = (
            {name: _Matrix(*own) for name, own in states[step].items()} for step in (min(states), max(states))
        )
        # A GAN freezes each half in turn, and a moving average changes with no gradient.
        still = {
            n: own
            for n, own in last.items()
            if n not in run.gradients.counts and math.isclose(first.get(n, own).size, own.size)
        }
        zero, random = [name for name in still if still[name].state == "zero"], _left_random(run, still)
        if layers := zero or random:
            what = (
                f"{listed(layers)} are frozen in {during(states)}, but are still "
                f"{'all zeros' if zero else 'as random as their initialiser left them'}."
            )
            remedy = "Set requires_grad=True on them before you make the optimizer, or load their weights."
            yield self.finding(
                what, remedy, run.own.place(layers[0]), layers=layers, steps=states, matrices=len(layers)
            )

    def is_disproved(self, finding: Finding, run: RunData) -> bool:
        return True  # they were frozen only at first


def _left_random(run: RunData, frozen: dict[str, _Matrix]) -> list[str]:
    random, own = [name for name in frozen if frozen[name].state == "random"], run.of("parameters")
    if any(each.state == "trained" for each in frozen.values()):  # some adapters keep a random half, with no bias
        return [name for name in random if frozen[name].is_last or frozen[name].has_bias]
    if ((own.values("weight_norm")[0] == 0) & (own.table("matrix")[0] == 1)).any():  # adapters on a model for testing
        return []
    return random if len({*map(run.gradients.module_of, random)}) > 1 or any(frozen[n].is_last for n in random) else []
