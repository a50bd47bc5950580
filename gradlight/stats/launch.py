"""From tensors of any kind to as few kernel launches as possible, and from their results to the host's arrays."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradlight.stats import portable
from gradlight.stats._compat import end_to_end
from gradlight.stats.bins import Bins, Ints
from gradlight.stats.columns import BINS, COLUMNS, COUNT, ZEROS, Partial
from gradlight.stats.kernels import fast_kernel
from gradlight.stats.summary import Floats
from gradlight.stats.transfer import HostCopy

# A tensor this small takes less room than a kernel's counters for it. So its values travel to the host in their place.
SMALL = BINS // 2
HISTOGRAMS = 256  # in one launch, as each has 16 kB of counters

# Tensors share a launch only if they agree in all of these.
_TRAITS: list[Callable[[Tensor], Any]] = [
    *map(operator.attrgetter, ("layout", "is_nested", "device", "dtype")),
    type,
    Tensor.is_neg,
]


class _SmallValues(NamedTuple):
    values: Tensor  # the tensors laid end to end
    sizes: Ints
    scale: Tensor


class Launch(NamedTuple):
    """What one kernel launch has left on the device."""

    partial: Partial
    small: _SmallValues | None = None
    zeros: int = 0  # that a sparse tensor does not store
    histograms: HostCopy | None = None  # They are large, so they leave the device at once.

    @property
    def rows(self) -> Tensor:
        return self.partial.rows

    def with_rows(self, rows: Tensor) -> "Launch":
        return self._replace(partial=self.partial._replace(rows=rows))

    def on_host(self, copy: HostCopy) -> tuple[Floats, Ints, Bins | None]:
        """The rows, the tensor that each belongs to, and the tensors' histograms."""
        rows, owners, counts = self.partial
        own_rows, bins = copy[rows], None
        if (sent := self.histograms) and self.small:
            bins = Bins.of_values(sent[self.small.values], self.small.sizes, sent[self.small.scale].item())
        elif sent and counts is not None:
            bins = Bins.of_kernel(sent[counts])
        if self.zeros:
            own_rows, owners = np.vstack([own_rows, np.zeros(COLUMNS)]), np.append(owners, 0)
            own_rows[-1, [COUNT, ZEROS]] = self.zeros
        return own_rows, owners, bins


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor: no subclass, and neither sparse nor nested."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values as real numbers, for a fast kernel to read."""
    return is_dense(tensor) and not tensor.is_complex() and not tensor.is_neg()


def launches(tensors: Sequence[Tensor], scale: float | Tensor, histogram: bool) -> list[tuple[Ints, Launch]]:
    """Each launch comes with the places of the tensors that it read."""
    sizes = tuple(map(Tensor.numel, tensors)) if histogram else None
    made = []
    with torch.set_grad_enabled(False):
        for places, listed in _plan(sizes, *[tuple(map(trait, tensors)) for trait in _TRAITS]):
            group = list(map(tensors.__getitem__, listed))
            is_strided = group[0].layout is torch.strided and not group[0].is_nested
            made.append((places, (_launch if is_strided else _launch_on_stored_values)(group, scale, histogram)))
    return made


@functools.lru_cache(maxsize=64)
def _plan(sizes: tuple[int, ...] | None, *traits: tuple[Any, ...]) -> list[tuple[Ints, list[int]]]:
    """The places of the tensors that share each launch, as an array and as a list. Histograms need the `sizes`."""
    groups = defaultdict(list)
    for place, kind in enumerate(zip(*traits, strict=True)):
        groups[(*kind, sizes and sizes[place] <= SMALL)].append(place)
    shared = []
    for (layout, is_nested, *_), places in groups.items():
        most = 1 if is_nested or layout is not torch.strided else HISTOGRAMS if sizes else len(places)
        shared += [places[start : start + most] for start in range(0, len(places), most)]
    return [(np.array(places), places) for places in shared]


def _launch(tensors: list[Tensor], scale: float | Tensor, histogram: bool) -> Launch:
    """The tensors are dense, and all of one kind."""
    if tensors[0].is_complex():
        tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
    first = tensors[0]
    kernel = fast_kernel(first.device, first.dtype) if (plain := is_plain(first)) else portable.run
    factor = scale.to(first.device) if isinstance(scale, Tensor) else scale
    is_small = histogram and plain and first.numel() <= SMALL
    partial = kernel(tensors, factor, histogram and not is_small)
    if partial.bins is not None:
        copy = HostCopy([partial.bins])
        return Launch(partial._replace(bins=copy.release(partial.bins)), histograms=copy)
    if not is_small:
        return Launch(partial)
    values = end_to_end(tensors)
    values = values if values.dtype is torch.float64 else values.float()
    factor = factor if isinstance(factor, Tensor) else torch.tensor(factor, dtype=torch.float64, device="cpu")
    copy, sizes = HostCopy([values, factor]), np.array(list(map(Tensor.numel, tensors)))
    return Launch(partial, _SmallValues(copy.release(values), sizes, copy.release(factor)), histograms=copy)


def _launch_on_stored_values(tensors: list[Tensor], scale: float | Tensor, histogram: bool) -> Launch:
    """For one nested or sparse tensor. Repeated indices are summed first, and the original stays as it is."""
    (tensor,) = tensors
    if tensor.is_nested:
        return _launch([tensor.contiguous().values()], scale, histogram)
    values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    zeros = (tensor.numel() - values.numel()) * (2 if tensor.is_complex() else 1)
    return _launch([values], scale, histogram)._replace(zeros=zeros)
