"""Checks the kernel that serves one device and dtype against float64, and times it."""

import importlib.util
import logging
import logging.handlers
import math
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gradlight.selftest._compat import foreach_norm
from gradlight.selftest.check import Failed, Skipped, require
from gradlight.stats.kernels import Kernel, best_kernel
from gradlight.stats.summary import Summary
from gradlight.stats.tally import summarize

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
TOLERANCE = 1e-5  # what `Summary` promises
_NAMES = {"cpu": "numba", "cuda": "Triton"}  # by the kernel's module


def check(device: torch.device, dtype: torch.dtype) -> str:
    if (device.type, dtype) == ("mps", torch.float64):
        raise Skipped("mps has no float64")
    kernel = _serving(device, dtype)
    module = kernel.__module__.rpartition(".")[2]
    name, cases, worst = _NAMES.get(module, module), _cases(device, dtype), 0.0
    for histogram in (False, True):
        for (case, tensor), summary in zip(cases.items(), summarize(cases.values(), histogram), strict=True):
            try:
                worst = max(worst, _largest_error(summary, tensor, histogram))
            except Failed as error:
                raise Failed(f"the {name} kernel is wrong on {case}: {error}") from None
    scalars, histograms = _speed(kernel, device, dtype)
    return f"{name}, within {worst:.0e}; {scalars:.2f} x _foreach_norm, {histograms:.2f} x with histograms"


def _serving(device: torch.device, dtype: torch.dtype) -> Kernel:
    """A fast kernel that is installed and then refused is a failure, although a run would go on without it."""
    warnings, log = logging.handlers.BufferingHandler(100), logging.getLogger("gradlight.stats")
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)
    try:
        kernel = best_kernel(device, dtype)
    finally:
        log.removeHandler(warnings)
    if warnings.buffer and importlib.util.find_spec("triton" if device.type == "cuda" else "numba"):
        raise Failed(warnings.buffer[0].getMessage().removeprefix("gradlight: "))
    return kernel


def _cases(device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    noise = torch.randn(100_003, dtype=torch.float64)
    huge, tiny = {torch.float16: (1e4, 1e-6), torch.float64: (1e200, 1e-200)}.get(dtype, (1e20, 1e-25))
    spoiled = noise.clone()
    spoiled[[0, 777, -1]] = spoiled.new_tensor([math.nan, math.inf, -math.inf])
    values = {
        "ordinary values": noise,
        "five million values": noise.repeat(50),
        f"values near {huge:g}": noise * huge,
        f"values near {tiny:g}": noise * tiny,
        "values of many sizes": noise * torch.logspace(-6, 3, len(noise)),
        "a large mean with a small spread": noise + 1000,
        "mostly zeros": noise.where(noise > 2, 0),
        "NaN and Inf": spoiled,
        "one value": noise[0],
        "no values": noise[:0],
    }
    cases = {name: tensor.to(dtype).to(device) for name, tensor in values.items()}
    ordinary = cases["ordinary values"]
    cases |= {f"a view from element {start}": ordinary[start : 9000 + 2 * start] for start in (1, 2, 3, 7)}
    matrix = ordinary[:60_000].view(200, 300)
    return cases | {"a transposed matrix": matrix.T, "a view with gaps": matrix[::2, 5:]}


def _largest_error(summary: Summary, tensor: Tensor, histogram: bool) -> float:
    """Relative to numpy in float64. It raises if a count is wrong or the error is too large."""
    everything = tensor.cpu().double().numpy().ravel()
    values = everything[np.isfinite(everything)]
    counts = {"count": len(everything), "nonfinite": len(everything) - len(values), "zeros": int((values == 0).sum())}
    for name, count in counts.items():
        require(getattr(summary, name) == count, f"{name} is {getattr(summary, name)}, and should be {count}")
    if not len(values):
        return 0.0
    if histogram:
        found = summary.histogram
        require(found and np.array_equal(found.counts, _histogram(values, found.edges)), "the histogram differs")
    top = np.abs(values).max()
    expected = {"mean": values.mean(), "std": (values / top).std() * top, "abs_mean": np.abs(values).mean()}
    worst = 0.0
    for name, value in (expected | {"abs_max": top}).items():
        # A mean can cancel to nearly nothing, so its error is measured against the size of the values.
        error = abs(getattr(summary, name) - value) / (expected["abs_mean"] if name == "mean" else value or top)
        require(error <= TOLERANCE, f"{name} is {getattr(summary, name):.8g}, and should be {value:.8g}")
        worst = max(worst, float(error))
    return worst


def _histogram(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Values are binned as float32, and a bin holds the edge that is nearer to zero."""
    largest = np.finfo(np.float32).max
    sizes = np.minimum(np.abs(values), largest).astype(np.float32)
    negative, positive = (np.histogram(sizes[side], edges[len(edges) // 2 :])[0] for side in (values < 0, values > 0))
    return np.concatenate([negative[::-1], positive])


def _speed(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """The kernel's time over `_foreach_norm`'s, without and with histograms, on more data than a cache holds."""
    total, repeats = (64 << 20, 1) if device.type == "cpu" else (512 << 20, 4)
    tensors = [torch.randn(total // 64 // dtype.itemsize, dtype=dtype, device=device) for _ in range(64)]
    synchronize = torch.get_device_module(device).synchronize

    def seconds(function: Callable[..., object], *arguments: object) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            function(tensors, *arguments)
        synchronize()
        return time.perf_counter() - start

    rounds = [(seconds(foreach_norm), seconds(kernel, 1.0, False), seconds(kernel, 1.0, True)) for _ in range(5)]
    scalars, histograms = (statistics.median(times[place] / times[0] for times in rounds) for place in (1, 2))
    return scalars, histograms
