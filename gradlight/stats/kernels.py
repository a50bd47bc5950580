"""Which kernel serves which device."""

import functools
import logging
import math
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gradlight.stats import loading, portable
from gradlight.stats.columns import ABS_MEAN, MEAN, Partial
from gradlight.stats.summary import Floats, merge_rows

log = logging.getLogger(__name__)

# Takes tensors of one device and dtype, a positive factor to apply to their values, and whether to count bins.
Kernel = Callable[[Sequence[Tensor], float | Tensor, bool], Partial]
_FAST_DTYPES = frozenset({torch.float64, torch.float32, torch.float16, torch.bfloat16})
# Seconds spent in the portable kernel. numba takes about 10 on a new machine, 2 after that, and 110 MB.
NUMBA_PAYS_AFTER = 5.0

_refused: set[torch.device] = set()
_accelerators: set[torch.device] = set()  # that have had a tensor. Beside one, the CPU's share is never worth numba.


def _refuse(device: torch.device, compiler: str, error: Exception) -> Kernel:
    _refused.add(device)
    log.warning(
        "gradlight: statistics on %s use the slower portable kernel, as %s's failed (%r).", device, compiler, error
    )
    return portable.run


@functools.cache
def fast_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    """The best kernel for plain tensors of this kind. On the CPU, that changes once."""
    if device.type not in ("cpu", "meta"):
        _accelerators.add(device)
    if dtype not in _FAST_DTYPES or device in _refused:
        return portable.run
    if device.type == "cuda":
        return triton_if_sound(device, dtype)
    return _CpuKernel(dtype) if device.type == "cpu" else portable.run


def best_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    """The one that `fast_kernel` comes to in a long run. From now on it serves at once. This may take ten seconds."""
    kernel = fast_kernel(device, dtype)
    return kernel.load() if isinstance(kernel, _CpuKernel) else kernel


def may_have_changed(device: torch.device) -> bool:
    """Whether unchanged values on this device may give other rows than before, which are then `alike`."""
    return device.type == "cpu" and "gradlight.stats.cpu" in sys.modules


class _CpuKernel:
    """The portable kernel, until that has taken about as long as numba costs. Then numba's, as soon as it is loaded."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._seconds, self._is_loading = dtype, 0.0, False
        self._loaded: Kernel | None = None

    def __call__(self, tensors: Sequence[Tensor], scale: float | Tensor, histogram: bool) -> Partial:
        if self._loaded:
            return self._loaded(tensors, scale, histogram)
        start = time.perf_counter()
        partial = portable.run(tensors, scale, histogram)
        self._seconds += time.perf_counter() - start
        if self._seconds > NUMBA_PAYS_AFTER and not (self._is_loading or _accelerators):
            self._is_loading = True
            loading.in_background(str(self._dtype).removeprefix("torch."), self.load)
        return partial

    def load(self) -> Kernel:
        if self._loaded is None:
            try:
                from gradlight.stats import cpu, cpu_loops

                cpu_loops.compile_for(str(self._dtype).removeprefix("torch."))
                self._loaded = cpu.run
            except Exception as error:  # numba may be missing, or unable to compile
                self._loaded = _refuse(torch.device("cpu"), "numba", error)
        return self._loaded


def triton_if_sound(device: torch.device, dtype: torch.dtype) -> Kernel:
    """Tries the Triton kernel on awkward values first. That waits for the device, once for each dtype."""
    ramp = torch.arange(70_001, dtype=torch.float32, device=device)
    awkward = ramp.sin() * (ramp % 11 - 8).exp()
    awkward[:3] = awkward.new_tensor([math.nan, -math.inf, 0.0])
    tensors = [values.to(dtype) for values in (awkward, ramp[:777].cos() + 1000, ramp[:0], ramp[:1])]
    tensors.append(tensors[0][5:3000])  # it begins between two aligned addresses

    def tried(kernel: Kernel, histogram: bool) -> tuple[Floats, list[list[int]] | None]:
        rows, owners, bins = kernel(tensors, 0.25, histogram)
        merged = merge_rows(rows.cpu().numpy(), owners, len(tensors))
        return merged, None if bins is None else bins.tolist()

    try:
        from gradlight.stats import cuda

        for histogram in (False, True):
            (rows, bins), (true_rows, true_bins) = tried(cuda.run, histogram), tried(portable.run, histogram)
            allowed = 1e-5 * np.abs(true_rows)  # both kernels sum in float32
            allowed[:, MEAN] = allowed[:, ABS_MEAN]  # a mean can cancel to nearly nothing
            if bins != true_bins or not (np.abs(rows - true_rows) <= allowed).all():
                raise ArithmeticError("it disagrees with the portable kernel")
    except Exception as error:  # Triton may be missing, lack a C compiler, or not know this GPU
        return _refuse(device, "Triton", error)
    return cuda.run
