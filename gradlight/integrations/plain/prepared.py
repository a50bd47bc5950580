"""Optimizers that Fabric or accelerate has wrapped. The wrapper knows the loss scaler and the precision."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from gradlight.integrations.kinds import is_a
from gradlight.integrations.plain._compat import fabric_precision

_HALVES = {"fp16": torch.float16, "16-mixed": torch.float16, "bf16": torch.bfloat16, "bf16-mixed": torch.bfloat16}


class Prepared(NamedTuple):
    optimizer: Optimizer  # the one inside, which the scaler knows, and which steps only when there is an update
    scaler: torch.amp.GradScaler | None = None
    autocast: torch.dtype | None = None  # both libraries enter it inside the model's forward, where no hook sees it
    accumulating: Callable[[], bool] = lambda: False


def unprepared(optimizer: Any) -> Prepared:
    if is_a(optimizer, "AcceleratedOptimizer"):
        half, state = _HALVES.get(optimizer.accelerator_state.mixed_precision), optimizer.gradient_state
        inner = unprepared(optimizer.optimizer).optimizer  # it may have been prepared twice
        return Prepared(inner, optimizer.scaler, half, lambda: not state.sync_gradients)
    if is_a(optimizer, "_FabricOptimizer"):
        plugin = fabric_precision(optimizer)
        return Prepared(optimizer.optimizer, getattr(plugin, "scaler", None), _HALVES.get(plugin.precision))
    return Prepared(optimizer)
