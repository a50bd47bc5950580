"""How much larger than their true size a loss scale makes the gradients."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlight.engine._compat import has_unscaled, loss_scale


def enabled(scaler: torch.amp.GradScaler | None) -> torch.amp.GradScaler | None:
    return scaler if scaler is not None and scaler.is_enabled() else None


def unscale(scaler: torch.amp.GradScaler | None, optimizer: Optimizer | None = None) -> float | Tensor:
    """What to multiply by to undo the loss scale: of gradients in flight, or of those an optimizer holds."""
    scale = None if scaler is None else loss_scale(scaler)
    if scaler is None or scale is None or (optimizer is not None and has_unscaled(scaler, optimizer)):
        return 1.0
    return scale.double().reciprocal() if scale.device.type != "mps" else scale.reciprocal()
