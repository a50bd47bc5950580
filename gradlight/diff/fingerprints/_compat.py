"""Every private torch attribute that fingerprints use."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor begins, in each dimension."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]


def may_use_tf32(model: nn.Module, device: torch.device) -> bool:
    """Matrix products, convolutions and recurrent layers each have a flag, and cuDNN's two are on by default."""
    weights = [weight for weight in model.parameters() if not is_lazy(weight)]
    on_cuda = device.type == "cuda" or any(weight.is_cuda for weight in weights)
    if not on_cuda or all(weight.dtype is torch.float64 for weight in weights):
        return False
    cudnn: Any = torch.backends.cudnn
    flags, is_old = [torch.backends.cuda.matmul], not hasattr(cudnn, "conv")  # before torch 2.9, cuDNN has one flag
    if cudnn.enabled:
        has_filters = any(weight.ndim > 2 and len(weight) > 1 for weight in weights)  # they may go to `F.conv2d`
        if has_filters or any(isinstance(part, nn.modules.conv._ConvNd) for part in model.modules()):
            flags.append(cudnn if is_old else cudnn.conv)
        if any(isinstance(part, nn.RNNBase) for part in model.modules()):
            flags.append(cudnn if is_old else cudnn.rnn)
    return any(flag.allow_tf32 if is_old else flag.fp32_precision == "tf32" for flag in flags)
