"""The CPU kernel: hands the compiled loops a table of addresses, on torch's number of threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradlight.stats import memory
from gradlight.stats.columns import BINS, COLUMNS, Partial
from gradlight.stats.cpu_loops import SCANNERS

PIECE = 1 << 22  # values; the cut does not depend on the number of threads, so neither do the results


def run(tensors: Sequence[Tensor], scale: float | Tensor, histogram: bool) -> Partial:
    scan = SCANNERS[str(tensors[0].dtype).removeprefix("torch.")]
    bins = np.zeros((len(tensors), BINS if histogram else 0), np.int64)
    parts = [(_scan(scan, table, float(scale), bins), table[:, 2]) for table in memory.pieces(tensors, PIECE)]
    rows, owners = map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]
    return Partial(torch.from_numpy(rows), owners, torch.from_numpy(bins) if histogram else None)


def _scan(
    scan: Callable[..., None], pieces: NDArray[np.int64], scale: float, bins: NDArray[np.int64]
) -> NDArray[np.float64]:
    rows = np.empty((len(pieces), COLUMNS))
    size = sum(pieces[:, 1].tolist())
    threads = min(torch.get_num_threads(), size // PIECE)
    if threads < 2:
        scan(pieces, scale, rows, bins)
        return rows

    def work(start: int, stop: int) -> tuple[int, NDArray[np.int64]]:
        first, last = pieces[start, 2], pieces[stop - 1, 2]
        own = np.zeros_like(bins[first : last + 1])  # two threads may share a tensor, but not its counters
        scan(pieces[start:stop] - (0, 0, first), scale, rows[start:stop], own)
        return first, own

    starts = np.cumsum(pieces[:, 1]) - pieces[:, 1]
    cuts = np.unique([*np.searchsorted(starts, np.arange(threads) * size // threads), len(pieces)])
    with ThreadPoolExecutor(threads) as pool:  # no thread outlives the call, so fork is safe
        for first, own in pool.map(work, cuts[:-1], cuts[1:]):
            bins[first : first + len(own)] += own
    return rows
