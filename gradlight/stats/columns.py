"""What every kernel produces: rows of statistics, and histograms over one fixed set of bins."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # the process that compiles numba's kernel does without torch
    from torch import Tensor

# A row keeps means and not sums of squares, so that no value a float64 can hold overflows it.
COUNT, NONFINITE, ZEROS, MEAN, STD, ABS_MEAN, ABS_MAX = range(7)
COLUMNS = 7
SUMS_AGREE = 2e-6  # between two kernels, as a share of the values' root mean square

# A value's bin is the top 11 bits of its float32: sign, exponent, and two bits of mantissa. That makes
# four bins an octave, positive values first. Zeros and non-finite values are in no bin.
BIN_SHIFT = 21
BINS = 1 << (32 - BIN_SHIFT)
BINS_PER_OCTAVE = 4
FLOAT32_MAX = float(np.finfo(np.float32).max)
_FINITE_BINS = 255 * BINS_PER_OCTAVE

_starts = (np.arange(_FINITE_BINS, dtype=np.uint32) << BIN_SHIFT).view(np.float32)
_magnitudes = np.append(_starts.astype(np.float64), 2.0**128)
EDGES = np.concatenate([-_magnitudes[:0:-1], _magnitudes])
EDGES.setflags(write=False)


def ascending(bins: NDArray[np.int64]) -> NDArray[np.int64]:
    """Reorders a kernel's bins, so that count `i` lies between `EDGES[i]` and `EDGES[i + 1]`."""
    negative = bins[BINS // 2 :][:_FINITE_BINS]
    return np.concatenate([negative[::-1], bins[:_FINITE_BINS]])


class Partial(NamedTuple):
    """A kernel's answer for a list of tensors, still on their device."""

    rows: "Tensor"  # (pieces, COLUMNS): a kernel may cut a tensor into several pieces
    owners: NDArray[np.int64]  # (pieces,): each piece's place in the list
    bins: "Tensor | None"  # (tensors, BINS)
