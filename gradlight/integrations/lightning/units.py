"""How much larger than their true size the gradients of a Trainer are."""

from contextlib import AbstractContextManager

import lightning.pytorch as pl
import torch

from gradlight.autograd.units import scaled_by
from gradlight.engine._compat import loss_scale
from gradlight.engine.units import enabled


def scaler_of(trainer: pl.Trainer) -> torch.amp.GradScaler | None:
    return enabled(getattr(trainer.precision_plugin, "scaler", None))


def true_units(trainer: pl.Trainer, replicas: int) -> AbstractContextManager[None]:
    """Sets `gradient_scale` for this Trainer. It follows the scaler, which may move within a batch."""
    scaler = scaler_of(trainer)
    if scaler is None:
        return scaled_by(replicas)
    scaler.scale(torch.zeros((), device=trainer.strategy.root_device))  # a scaler makes its scale at first use
    scale = loss_scale(scaler)
    assert scale is not None
    return scaled_by(replicas, scale)
