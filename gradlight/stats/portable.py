"""The kernel for any device, in plain torch operations. It never waits for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradlight.stats.columns import BIN_SHIFT, BINS, COLUMNS, FLOAT32_MAX, Partial
from gradlight.stats.memory import chunks, in_memory_order

CHUNK = 1 << 17


def run(tensors: Sequence[Tensor], scale: float | Tensor, histogram: bool) -> Partial:
    device = tensors[0].device
    wide = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
    pieces = [
        (owner, chunk)
        for owner, tensor in enumerate(tensors)
        if tensor.numel()
        for chunk in chunks(in_memory_order(tensor), CHUNK)
    ]
    rows = torch.empty((len(pieces), COLUMNS), dtype=wide, device=device)
    bins = torch.zeros((len(tensors), BINS), dtype=torch.int64, device=device) if histogram else None
    for row, (owner, chunk) in zip(rows, pieces, strict=True):
        values = chunk.to(wide).reshape(-1)
        finite = values.isfinite()
        values = values.where(finite, 0.0)
        torch.stack(_statistics(values, finite, scale), out=row)
        if bins is not None:
            bits = (values * scale).clamp_(-FLOAT32_MAX, FLOAT32_MAX).float().view(torch.int32)
            bins[owner].index_add_(0, (bits >> BIN_SHIFT) & (BINS - 1), (values != 0).long())
    return Partial(rows, np.array([owner for owner, _ in pieces], np.int64), bins)


def _statistics(values: Tensor, finite: Tensor, scale: float | Tensor) -> list[Tensor]:
    """A row's columns, from values whose non-finite ones have been set to zero."""
    count = values.new_full((), len(values))
    n = finite.sum(dtype=values.dtype)
    zeros = n - values.count_nonzero()
    abs_max = values.abs().max()
    unit = abs_max.clamp(min=torch.finfo(values.dtype).tiny)
    values = values / unit
    divisor = n.clamp(min=1)
    mean = values.sum() / divisor
    abs_mean = values.abs().sum() / divisor
    std = (values.sub_(mean).mul_(finite).square_().sum() / divisor).sqrt()
    unit = unit * scale
    return [count, count - n, zeros, mean * unit, std * unit, abs_mean * unit, abs_max * scale]
