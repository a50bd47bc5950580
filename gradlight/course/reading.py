"""Takes an update's vitals as it runs, on the device, and turns them into numbers once they have reached the host."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlight.course.comparison import Comparison, features_of
from gradlight.course.vitals import Vitals
from gradlight.engine._compat import loss_scale
from gradlight.engine.engine import Engine
from gradlight.engine.layout import local
from gradlight.events.history import UNKNOWN
from gradlight.model._compat import is_tracing
from gradlight.model.pytree import tensors_in
from gradlight.stats.launch import is_dense
from gradlight.stats.transfer import HostCopy

INPUTS, MATCH = "the size of each batch's inputs", "the look at each loss's targets"  # names in the safety net
_MOST_INPUTS = 1 << 20  # values of a batch whose size is taken
_MOST_LOSSES = 50  # of one update, before they are added up


@dataclass
class DeviceVitals:
    """One update's vitals, on the device."""

    step: int = 0
    losses: list[Tensor] = field(default_factory=list)  # with the loss scale in them
    rate: float | Tensor = math.nan
    inputs: tuple[Tensor, int] | None = None  # their norm, and how many they are
    scale: Tensor | None = None
    stateless: bool = False
    groups: int = 0
    comparison: Comparison | None = None

    def tensors(self) -> list[Tensor]:
        others = self.rate, self.scale, self.inputs and self.inputs[0]
        return [*self.losses, *(each for each in others if isinstance(each, Tensor))]

    def loss(self, copy: HostCopy) -> float:
        if not self.losses:
            return UNKNOWN
        total = sum(copy[loss].item() for loss in self.losses) / (
            1 if self.scale is None else copy[self.scale].item() or math.nan
        )
        return total if math.isfinite(total) else math.nan

    def on_host(self, copy: HostCopy, of_comparison: HostCopy | None) -> Vitals:
        size = copy[self.inputs[0]].item() / math.sqrt(self.inputs[1]) if self.inputs else math.nan
        return Vitals(
            self.step,
            self.loss(copy),
            copy[self.rate].item() if isinstance(self.rate, Tensor) else self.rate,
            size,
            math.nan if self.scale is None else copy[self.scale].item(),
            self.stateless,
            self.groups,
            self.comparison.match(of_comparison) if self.comparison and of_comparison else None,
            bad_inputs=self.inputs is not None and not math.isfinite(size),
        )


class VitalsReader:
    """A client of the engine passes its moments on. Of accumulated batches, the first stands for the data.

    Args:
        looks_at_data: whether to take more than the loss, the rate, the loss scale and the optimizer's state.
    """

    def __init__(self, engine: Engine, looks_at_data: bool) -> None:
        self._engine, self._loop, self._looks_at_data = engine, engine.loop, looks_at_data
        self._reading = DeviceVitals()
        self._features: Tensor | None = None
        self._has_loss = self._loop.layout.stage == self._loop.layout.stages - 1

    def begin_batch(self, batch: Any) -> None:
        is_wanted = self._looks_at_data and not self._reading.losses
        if is_wanted and (found := self._engine.safety.call(INPUTS, _inputs_of, batch)):
            self._reading.inputs, self._features = found[:2], found[2]

    def before_backward(self, loss: Tensor) -> None:
        features, self._features = self._features, None
        if self._looks_at_data and not self._reading.losses:
            self._reading.comparison = self._engine.safety.call(MATCH, Comparison.behind, loss, features)

    def after_backward(self, loss: Tensor | None) -> None:
        if loss is not None and self._has_loss:
            losses, own = self._reading.losses, local(loss).real
            losses.append(own.to(torch.promote_types(own.dtype, torch.float32), copy=True).reshape(()))
            if len(losses) > _MOST_LOSSES:
                losses[:] = [sum(losses[1:], losses[0])]

    def discard_passes(self) -> None:
        self._reading.losses = []

    def at_step(self, optimizer: Optimizer) -> DeviceVitals:
        """Of the passes since the last step."""
        reading, self._reading, scaler = self._reading, DeviceVitals(), self._loop.scaler
        rate, scale = _rate_of(optimizer), loss_scale(scaler) if scaler else None
        reading.rate = rate.detach().to(torch.float32, copy=True).reshape(()) if isinstance(rate, Tensor) else rate
        reading.step, reading.stateless = self._engine.step, not getattr(optimizer, "state", True)
        reading.groups = len(optimizer.param_groups)
        reading.scale = None if scale is None else scale.clone()
        return reading


def _rate_of(optimizer: Optimizer) -> float | Tensor:
    """The highest of its groups. Of rates that are tensors, which may be on the device, the first."""
    rates = [rate for group in optimizer.param_groups if (rate := group.get("lr")) is not None]
    tensors = [rate for rate in rates if isinstance(rate, Tensor)]
    return tensors[0] if tensors else float(max(rates, default=math.nan))


def _inputs_of(batch: Any) -> tuple[Tensor, int, Tensor | None] | None:
    """Of its largest tensor: the norm of some values, their number, and a few features of each sample."""
    largest = batch if type(batch) is Tensor else max(tensors_in(batch), key=Tensor.numel, default=None)
    if largest is None or not largest.is_floating_point() or largest.layout is not torch.strided or is_tracing():
        return None
    if largest.is_nested or largest.is_meta or largest.element_size() < 2 or not largest.numel():
        return None
    if not is_dense(part := local(largest.detach())) or not part.numel():  # a subclass may have no values to copy
        return None
    features = features_of(part)
    while part.numel() > _MOST_INPUTS:
        part = part[0] if len(part) == 1 else part[: len(part) // 2]
    return torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32)), part.numel(), features
