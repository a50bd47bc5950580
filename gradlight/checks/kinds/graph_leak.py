from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gradlight.checks.base import Check
from gradlight.checks.finding import Finding
from gradlight.checks.run_data import TOO_SHORT, RunData, during, steps_of
from gradlight.events.text import Place
from gradlight.model.source import user_place

if TYPE_CHECKING:
    from torch import Tensor

    from gradlight.model.operations import Call
    from gradlight.signals.recording import CheckStep

LEAST_AGE, LEAST_GRAPHS = 20, 3  # updates that a graph must have outlived its own by, and how many such there must be
_NOTE = "gradlight witness"


class _Witness:
    """It lives as long as the autograd node in whose notes it is kept."""


class GraphLeak(Check):
    """The graphs of three check-ups are still alive 20 updates later, so memory grows with every step. The line takes a
    tensor from an earlier update, as `total += loss` or a state that is never detached does. If you only append to a
    list, it is that of `backward`. A Function that keeps its output on `ctx` is reported at once, at the line that
    applies it.

    Broken:
        total = 0
        optimizer.step(); total += loss
    Healthy:
        total = 0
        optimizer.step(); total += loss.detach()
    """

    kind, order, certain, needs, single = "graph_leak", 270, True, (), True
    shows = (("checkup:graph_leak", "oldest"),)

    def __init__(self) -> None:
        self._witnesses: list[tuple[int, weakref.ref[_Witness]]] = []
        self._collected = False

    def begin_update(self, step: CheckStep) -> None:
        from gradlight.model._compat import next_sequence_number

        self._witnessed, self._first_node = False, next_sequence_number()
        self._backward_at: Place | None = None

    def on_call(self, step: CheckStep, call: Call) -> None:
        """Whatever keeps a later part of the graph keeps the first layer's node too."""
        if not self._witnessed and call.op and call.op.needs_grad and call.op.weights and (node := call.output.grad_fn):
            self._witness(step, node)
        if call.op and any(each.name == "function" for each in call.op.inputs):
            for argument in call.args:
                self._look_at_ctx(step, argument)

    def _witness(self, step: CheckStep, node: Any) -> None:
        witness = node.metadata[_NOTE] = node.metadata.get(_NOTE) or _Witness()
        self._witnesses, self._witnessed = [*self._witnesses[-15:], (step.number, weakref.ref(witness))], True

    def before_backward(self, step: CheckStep, loss: Tensor) -> None:
        self._backward_at = user_place()
        if not self._witnessed and loss.grad_fn:
            self._witness(step, loss.grad_fn)
        self._look_at_ctx(step, loss)
        if len(self._alive(step, 2)) >= 2:
            step.context.look_early = True  # a total is usually added up after the optimizer's step

    def _look_at_ctx(self, step: CheckStep, tensor: Any) -> None:
        """The output and its node then hold each other, and only Python's collector frees them."""
        from gradlight.model._compat import custom_function

        node = getattr(tensor, "grad_fn", None)
        if node and (function := custom_function(node)) and any(each is tensor for each in vars(node).values()):
            step.record("on_ctx", function.__name__, at=step.flow.of(tensor).place)

    def _alive(self, step: CheckStep, age: int) -> list[int]:
        return [made for made, witness in self._witnesses if step.number - made >= age and witness() is not None]

    def end_update(self, step: CheckStep) -> None:
        if len(self._alive(step, LEAST_AGE)) >= LEAST_GRAPHS and not self._collected:  # they may only be garbage
            self._collected = True
            gc.collect()
            self._collected = len(self._alive(step, LEAST_AGE)) >= LEAST_GRAPHS
        if len(alive := self._alive(step, LEAST_AGE)) >= LEAST_GRAPHS:
            step.record("oldest", step.number - alive[0], at=self._backward_at)
        if len(self._alive(step, 2)) >= 2:
            old = (op for op in step.flow.ops for each in op.inputs if 0 <= each.number < self._first_node)
            if first := next((op for op in old if op.needs_grad), None):
                step.record("carried", first.name, at=first.place)

    def judge(self, run: RunData) -> Iterator[Finding]:
        if kept := run.need(self.kind).all("on_ctx"):
            what = (
                f"{kept[-1].value} keeps its own output on ctx, so each step's graph stays in memory until Python's "
                "garbage collector next runs."
            )
            yield self.finding(what, "Use ctx.save_for_backward.", kept[-1], steps=steps_of(kept))
            return
        if not (seen := run.all("oldest")):
            run.require(run.span > LEAST_AGE, TOO_SHORT)
            return
        what = f"Graphs pile up in {during(steps_of(seen))}: one from {seen[-1].value} updates earlier is still alive."
        if cause := run.last("carried"):
            what += " This line takes a tensor from an earlier update, with its graph."
            remedy = "Detach what you carry from one update to the next, such as a total of losses or a hidden state."
        else:
            remedy = "Detach the losses and outputs that you keep, or keep loss.item()."
        yield self.finding(what, remedy, (cause or seen[-1]).place, steps=steps_of(seen), age=seen[-1].value)
