from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from gradlight.checks.base import Check
from gradlight.checks.finding import Finding
from gradlight.checks.run_data import RunData, during
from gradlight.events.text import Place, listed
from gradlight.model.source import built_at, user_place

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from gradlight.model.operations import Call
    from gradlight.signals.recording import CheckStep, Merged
    from gradlight.stats.summary import Table

_TOLERANCE = {"weights_apart": 1e-6, "grads_apart": 1e-3}  # copies are equal to the bit, but a summary may round
_CAUSES = {
    "bypassed": (
        "The forward pass does not go through DDP, so nothing averages the gradients: call the wrapper, and not its "
        ".module."
    ),
    "no_sync": "The last pass before the step runs under no_sync: leave that block before it.",
    "added": "Parameters were added or replaced after DDP wrapped the model: wrap it last.",
    "converted": (
        "DDP is called, and its hooks no longer fire, as when the model is moved or converted after wrapping: wrap it "
        "last."
    ),
    "": "Gradients are not averaged: call the DDP wrapper and not its .module, and change no parameter after wrapping.",
}


class ReplicasApart(Check):
    """Two replicas' weights differ by over 1e-6 of their size, or their gradients by over 1e-3, judging by their
    summary statistics. This must be so in at least two check-ups, including the latest. The message says what unhooked
    DDP: a call of its `.module`, `no_sync`, or parameters that were added or converted after wrapping. The line is the
    one that calls the model if the gradients differ, and else the optimizer's. Sharded weights are not checked, nor are
    parameters that DDP is told to ignore. Hand-written local SGD is reported, although it is intended.

    Broken:
        forward = DDP(model).module
    Healthy:
        forward = DDP(model)
    """

    kind, order, certain, needs, single = "replicas_apart", 40, True, (), True
    calls = ("layer",)
    shows = (("checkup:replicas_apart", "grads_apart"), ("checkup:replicas_apart", "weights_apart"))

    def begin_update(self, step: CheckStep) -> None:
        self._wrapper: Any = None  # that the last pass went through
        self._place: Place | None = None
        self._looked = step.layout.replicas == 1

    def on_call(self, step: CheckStep, call: Call) -> None:
        from gradlight.model._compat import running_ddp

        if call.trained and not self._looked:
            self._looked, self._wrapper, self._place = True, running_ddp(), call.place
            self._syncs = self._wrapper is None or self._wrapper.require_backward_grad_sync

    def after_backward(self, step: CheckStep) -> None:
        self._looked = step.layout.replicas == 1

    def _record_cause(self, step: CheckStep, optimizer: Optimizer) -> None:
        from gradlight.model._compat import parameters_known_to

        if self._wrapper is None:
            cause = "bypassed"
        else:
            added = set(step.trainable(optimizer)) - {*parameters_known_to(self._wrapper), *step.layout.rank_local}
            cause = "no_sync" if not self._syncs else "added" if added else "converted"
        step.record("cause", cause, at=self._place if cause in ("bypassed", "no_sync") else built_at(self._wrapper))
        self._wrapper = None

    def on_batch(self, step: CheckStep, batch: Any) -> None:
        if step.layout.replicas > 1:
            step.record("forward", 1, at=user_place())

    def on_step(self, step: CheckStep, optimizer: Optimizer) -> None:
        """Each rank sends its own summaries, and rank 0 compares them. No tensor travels."""
        if step.layout.replicas > 1 and not step.layout.sharded and "PostLocalSGD" not in type(optimizer).__name__:
            named = ((step.name_of(parameter), parameter) for parameter in step.trainable(optimizer))
            shared = [(name, p) for name, p in named if p not in step.layout.rank_local]
            step.summarize("weights_apart", shared)
            if self._place:
                self._record_cause(step, optimizer)
            step.summarize("grads_apart", ((name, p.grad) for name, p in shared if p.grad is not None))

    def on_merged(self, merged: Merged) -> None:
        layout, odd = merged.layout, set()
        for what, tolerance in _TOLERANCE.items():
            found: dict[str, float] = {}
            for rank in filter(layout.replica_of, range(layout.size)):
                first = merged.table(what, layout.rank_of(layout.stage_of(rank), 0))
                for name, difference in _differences(first, merged.table(what, rank)).items():
                    if difference > tolerance:
                        found[name] = max(found.get(name, 0), difference)
                        odd.add(layout.replica_of(rank))
            merged.record_layers(**{what: found})
        merged.record("replicas", sorted(odd) or None)

    def judge(self, run: RunData) -> Iterator[Finding]:
        if run.replicas == 1:
            return
        run.require(not run.sharded, "under sharding, ranks hold different parts of the weights")
        # Replicas that are averaged now and then come together again.
        if len(found := run.all("replicas")) < 2 or found[-1].step != run.checkup_steps[-1]:
            return
        steps, odd = [each.step for each in found], found[-1].value
        weights, grads = (run.own.by_step(what).get(steps[-1], {}) for what in _TOLERANCE)
        parts = [
            f"the {noun} of {listed(list(own))} differ by up to {max(own.values()):.2g} of their size"
            for noun, own in (("weights", weights), ("gradients", grads))
            if own
        ]
        what = f"Replica {listed(odd)} has come apart from replica 0 in {during(steps)}: {', and '.join(parts)}."
        cause = run.last("cause")
        remedy = (
            _CAUSES[cause.value if cause else ""]
            if grads
            else "Look for a learning rate, a clipping or an edit of the weights that differs between ranks, or a "
            "checkpoint loaded on one."
        )
        layers, apart = list(weights or grads), [max(own.values(), default=0.0) for own in (weights, grads)]
        forward = run.last("forward")
        bypassed = not cause or cause.value in ("bypassed", "no_sync")
        at = (
            (forward and forward.place if bypassed else None) or (cause and cause.place)
            if grads
            else run.optimizer_at(layers[0])
        )
        evidence = {"replicas": odd, "weights_apart": apart[0], "gradients_apart": apart[1]}
        yield self.finding(what, remedy, at, layers=layers, steps=steps, **evidence)

    def is_disproved(self, finding: Finding, run: RunData) -> bool:
        return True


def _differences(first: Table[str], other: Table[str]) -> dict[str, float]:
    """For each name of both, how far their summaries are apart, relative to the values' size."""
    from gradlight.stats.columns import ABS_MEAN, MEAN, STD
    from gradlight.stats.summary import alike

    first = first.only(other.keys)
    other = other.only(first.keys)
    mine, theirs = (table.rows[:, [MEAN, STD, ABS_MEAN]] for table in (first, other))
    sizes = np.maximum(np.maximum(np.abs(mine), np.abs(theirs)).max(1), 1e-300)
    apart = np.where(alike(first.rows, other.rows), 0, np.abs(mine - theirs).max(1) / sizes)
    return dict(zip(first.keys, apart.tolist(), strict=True))
