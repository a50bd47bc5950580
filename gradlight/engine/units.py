"""How much larger than their true size the gradients of a Trainer are."""

from contextlib import AbstractContextManager
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from gradlight.autograd.units import scaled_by
from gradlight.integrations.lightning import _compat


def scaler_of(trainer: pl.Trainer) -> torch.amp.GradScaler | None:
    scaler: torch.amp.GradScaler | None = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def unscale(trainer: pl.Trainer, optimizer: Any = None) -> float | Tensor:
    """What to multiply by to undo the loss scale: of gradients in flight, or of those an optimizer holds."""
    scaler = scaler_of(trainer)
    scale = None if scaler is None else _compat.loss_scale(scaler)
    if scaler is None or scale is None or (optimizer is not None and _compat.has_unscaled(scaler, optimizer)):
        return 1.0
    return scale.double().reciprocal() if scale.device.type != "mps" else scale.reciprocal()


def true_units(trainer: pl.Trainer, replicas: int) -> AbstractContextManager[None]:
    """Sets `gradient_scale` for this Trainer. It follows the scaler, which may move within a batch."""
    scaler = scaler_of(trainer)
    if scaler is None:
        return scaled_by(replicas)
    scaler.scale(torch.zeros((), device=trainer.strategy.root_device))  # a scaler makes its scale at first use
    scale = _compat.loss_scale(scaler)
    assert scale is not None
    return scaled_by(replicas, scale)
