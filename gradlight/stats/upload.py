"""Sends a kernel the small table that describes its work."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(table: NDArray[np.int64], device: torch.device) -> Tensor:
    """The host does not wait for the work that is queued, except on Apple's GPUs."""
    host = torch.from_numpy(table)
    if device.type == "cuda":
        host = host.pin_memory()
    # On mps, an asynchronous copy may read the host's memory after that has been freed.
    return host.to(device, non_blocking=device.type != "mps")
