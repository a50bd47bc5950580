"""Gives a row to each parameter that gets gradients and is in no optimizer."""

from torch import Tensor
from torch.optim import Optimizer

from gradlight.engine.units import unscale
from gradlight.signals.base import BuiltInSignal

MOST_BYTES = 1 << 23  # of stray gradients that are copied in a sampled update


class StrayGradients(BuiltInSignal):
    """No optimizer clears their gradients, so an update's own is a difference. One that is too large to copy has
    a row only in the updates that begin without it."""

    name = "stray gradients"

    def begin_update(self) -> None:
        self._before: dict[Tensor, Tensor] | None = None
        self._too_large: set[Tensor] = set()
        self._unscale: float | Tensor = 1.0

    def before_backward(self, loss: Tensor) -> None:
        if self._before is not None:
            return
        self._before, room = {}, MOST_BYTES
        for parameter in sorted(self.context.strays, key=Tensor.numel):
            if parameter.grad is None:
                continue
            if (room := room - parameter.numel() * parameter.element_size()) >= 0:
                self._before[parameter] = parameter.grad.clone()
            else:
                self._too_large.add(parameter)

    def on_step(self, optimizer: Optimizer) -> None:
        self._unscale = unscale(self.loop.scaler)  # the scale may have moved by the end of the update

    def end_update(self) -> None:
        before, self._before, labels = self._before, None, self.context.labels
        if before is None or not self.context.strays:
            return
        now = (
            (p, p.grad, before.get(p)) for p in self.context.strays if p.grad is not None and p not in self._too_large
        )
        parts = self.layout.own_parts((p, grad if old is None else old.neg_().add_(grad)) for p, grad, old in now)
        self.context.sample.tallies["stray"].add(((labels[p], part) for p, part in parts), scale=self._unscale)
