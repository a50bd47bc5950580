"""Reading a tensor of any strides without copying more than a bounded part of it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Item = TypeVar("Item")

COPY = 1 << 19  # values copied at a time from a tensor with gaps
PIECE = 1 << 20  # values that are converted or compared at a time
LEAST_BYTES = 512  # that a tensor takes on a GPU


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view that is contiguous whenever the tensor has no gaps or overlaps, as channels_last has none."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def chunks(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most `limit` elements that cover the tensor once."""
    if tensor.numel() <= limit:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(limit)
    elif (row_size := tensor.numel() // len(tensor)) <= limit:
        yield from tensor.split(limit // row_size)
    else:
        for row in tensor:
            yield from chunks(row, limit)


def blocks(tensor: Tensor, limit: int, dim: int = 0) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """As `chunks`, but each view keeps all dimensions, and comes with the index of its first element."""
    if tensor.numel() <= limit:
        yield (0,) * tensor.ndim, tensor
        return
    step = max(limit * tensor.shape[dim] // tensor.numel(), 1)
    for number, part in enumerate(tensor.split(step, dim)):
        for start, block in blocks(part, limit, dim + 1):
            yield (*start[:dim], number * step, *start[dim + 1 :]), block


def every(tensor: Tensor, stride: int, limit: int) -> Iterator[Tensor]:
    """`tensor.flatten()[::stride]`, at most `limit` values at a time. Flattening itself might copy all of it."""
    if tensor.is_contiguous():
        yield from chunks(tensor.view(-1)[::stride], limit)
        return
    for start in range(0, tensor.numel(), step := stride * limit):
        yield tensor.take(torch.arange(start, min(start + step, tensor.numel()), stride, device=tensor.device))


def count(tensor: Tensor, test: Callable[[Tensor], Tensor]) -> int:
    """How many elements pass the test. This waits for the device."""
    return int(sum(test(chunk).count_nonzero() for chunk in chunks(tensor, PIECE)))


def batched(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Runs of items whose sizes add up to the limit at most. A larger item comes alone."""
    batch, used = list[Item](), 0
    for item in items:
        if (used := used + size(item)) > limit and batch:
            yield batch
            batch, used = [], size(item)
        batch.append(item)
    if batch:
        yield batch


def pieces(tensors: Sequence[Tensor], limit: int) -> Iterator[NDArray[np.int64]]:
    """Tables of (address, length, owner) that cover tensors of one dtype, for kernels that read memory directly.

    One table holds all the tensors without gaps. A tensor with gaps comes as copies of a part at a time, each of
    which lives only until the next table is asked for.
    """
    addresses, width = list(map(Tensor.data_ptr, tensors)), tensors[0].element_size()
    sizes: list[int | None] = list(map(Tensor.numel, tensors))
    is_simple = list(map(Tensor.is_contiguous, tensors))
    for owner in () if all(is_simple) and all(addresses) else range(len(tensors)):
        # Autograd's lazy zeros have no address.
        if addresses[owner] and (is_simple[owner] or in_memory_order(tensors[owner]).is_contiguous()):
            continue
        tensor, sizes[owner] = in_memory_order(tensors[owner]), None
        buffer = torch.empty(min(tensor.numel(), COPY), dtype=tensor.dtype, device=tensor.device)
        for chunk in chunks(tensor, COPY):
            copy = buffer[: chunk.numel()].view(chunk.shape).copy_(chunk)
            yield cut((copy.numel(),), limit, width) + np.array([copy.data_ptr(), 0, owner])
    table = cut(tuple(sizes), limit, width).copy()
    table[:, 0] += np.array(addresses, np.int64)[table[:, 2]]
    yield table


@functools.lru_cache(maxsize=64)
def cut(sizes: tuple[int | None, ...], limit: int, width: int) -> NDArray[np.int64]:
    """Rows of (offset in bytes, length, owner), none of them longer than `limit` values of `width` bytes. A size of
    None gets no row."""
    rows = np.array([(0, size, owner) for owner, size in enumerate(sizes) if size is not None], np.int64).reshape(-1, 3)
    counts = np.maximum(-(-rows[:, 1] // limit), 1)
    rows = rows.repeat(counts, 0)
    offsets = (np.arange(len(rows)) - (np.cumsum(counts) - counts).repeat(counts)) * limit
    rows[:, 0], rows[:, 1] = offsets * width, np.minimum(rows[:, 1] - offsets, limit)
    return rows
