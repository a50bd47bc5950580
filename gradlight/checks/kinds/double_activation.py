from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gradlight.checks.base import Check
from gradlight.checks.finding import Finding
from gradlight.checks.run_data import RunData, during
from gradlight.checks.symptoms import POOR_TRAINING
from gradlight.events.text import listed
from gradlight.model.living import frames

if TYPE_CHECKING:
    from torch import Tensor

    from gradlight.model.operations import Call
    from gradlight.signals.recording import CheckStep

_EXPECT_LOGITS = {
    "cross_entropy": "cross-entropy",
    "log_softmax": "cross-entropy",
    "binary_cross_entropy_with_logits": "binary cross-entropy with logits",
    "nll_loss": "nll_loss",
    "logsumexp": "Categorical(logits=...)",
}
_ACTIVATIONS = {"SoftmaxBackward": "softmax", "SigmoidBackward": "sigmoid"}
_ONLY_MOVES = re.compile(
    "(Unsafe)?View|Reshape|Transpose|TBack|Permute|(Uns|S)queeze|Clone|ToCopy|Slice|Select|IndexBack"
)


class DoubleActivation(Check):
    """The output of a softmax or sigmoid goes into cross-entropy, `nll_loss`, `Categorical(logits=...)` or BCE with
    logits. Remove the activation or, for `nll_loss`, use `log_softmax`. The line is the loss's. It misses most
    hand-written losses, and a sigmoid inside compiled code.

    Broken:
        loss = F.cross_entropy(forward(x).softmax(1), y)
    Healthy:
        loss = F.cross_entropy(forward(x).log_softmax(1), y)
    """

    kind, order, certain, needs, reach, single = "double_activation", 30, True, (), "model", True
    calls = ("softmax", "sigmoid", *_EXPECT_LOGITS)
    explains = POOR_TRAINING
    shows = tuple(("checkup:double_activation", name) for name in ("largest", "least", "row_sum"))

    def begin_update(self, step: CheckStep) -> None:
        self._activated = ""

    def on_call(self, step: CheckStep, call: Call) -> None:
        from gradlight.stats.memory import PIECE, blocks

        if call.name == "logsumexp":  # anywhere else it may pool probabilities
            callers = (frame.f_globals.get("__name__") for frame in itertools.islice(frames(), 20))
            if _activation_before(call.input) == "softmax" and "torch.distributions.categorical" in callers:
                step.record("activation", [_EXPECT_LOGITS[call.name], "softmax"], at=call, layer=self._activated)
                self._describe(step, call, -1)
        elif call.kind != "loss":
            self._activated = call.layer or (call.last_layer.name if call.last_layer else "")
        elif call.trained and not call.input.is_complex():
            loss, given = _EXPECT_LOGITS[call.name], call.input
            dim = call.argument(1, "dim") if call.name == "log_softmax" else min(given.ndim - 1, 1)
            step.record("loss", loss)
            if activation := _activation_before(given):
                step.record("activation", [loss, activation], at=call, layer=self._activated)
                self._describe(step, call, dim if activation == "softmax" else None)
            elif loss == "cross-entropy" and dim is not None and given.ndim and given.shape[dim] > 1:
                # Compiled code hides the graph, but probabilities are never negative and add up to 1.
                _, some = next(blocks(given.movedim(dim, -1), max(PIECE, given.shape[dim])))
                excess = (some.sum(-1) - 1).abs().amax().maximum(-100 * given.amin())
                step.record("unlike_probabilities", excess, at=call, layer="")
                self._describe(step, call, dim)

    def _describe(self, step: CheckStep, call: Call, dim: int | None) -> None:
        """What the loss receives. `dim` is that of the classes."""
        from gradlight.stats.memory import PIECE, blocks

        given = call.input if dim is None or not call.input.ndim else call.input.movedim(dim, -1)
        if given.numel():
            _, some = next(blocks(given, max(PIECE, *given.shape[-1:], 1)))
            numbers = {"least": some.amin(), "largest": some.amax()}
            for name, value in (numbers if dim is None else numbers | {"row_sum": some.sum(-1).mean()}).items():
                step.record(name, value, at=call, layer=self._activated)

    def judge(self, run: RunData) -> Iterator[Finding]:
        close = (each for each in run.need(self.kind).all("unlike_probabilities") if each.value < 0.01)
        found = run.all("activation") or [each._replace(value=["cross-entropy", "softmax"]) for each in close]
        if not found:
            if not run.last("loss"):  # one of these losses may have run unseen
                run.need_forward()
            return
        steps, (loss, activation) = sorted({each.step for each in found}), found[-1].value
        layers = [found[-1].layer] if found[-1].layer else run.of("outputs").layers[-1:] or run.gradients.params[-1:]
        what = (
            f"The loss, {loss}, expects {'log-probabilities' if loss == 'nll_loss' else 'logits'}, but in "
            f"{during(steps)} it gets probabilities between 0 and 1 from a {activation} after "
            f"{listed(layers) or 'the last layer'}."
        )
        remedy = f"Remove that {activation}: the loss applies its own."
        remedy = "Use log_softmax there." if loss == "nll_loss" else remedy
        evidence = {"loss": loss, "activation": activation, "checkups": len(steps)}
        received = (each for _, name in self.shows for each in run.all(name) if each.place == found[-1].place)
        evidence |= {each.name: each.value for each in received}
        yield self.finding(what, remedy, found[-1], layers=layers, steps=steps, **evidence)


def _activation_before(tensor: Tensor) -> str | None:
    """The softmax or sigmoid that made the tensor, with only reshaping in between."""
    node: Any = tensor.grad_fn
    while node is not None and _ONLY_MOVES.match(node.name()):
        node = node.next_functions[0][0]
    return None if node is None else _ACTIVATIONS.get(node.name().rstrip("0123456789"))
