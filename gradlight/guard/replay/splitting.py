"""Finding the samples in a batch, and making another batch from some of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradlight.autograd.pytree import fold, map_where, rebuilt
from gradlight.guard.packing import PLAIN
from gradlight.guard.unpacking import SharedOffsets


class CannotSplit(Exception):
    """Its message continues "the batch cannot be split into samples, as"."""


def _is_column(value: Any) -> bool:
    """Whether it may have one entry for each sample."""
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return type(value) in (list, tuple) and bool(value) and all(type(each) in PLAIN for each in value)


def _length(column: Any) -> int:
    return int(column.size(0)) if isinstance(column, Tensor) else len(column)


class Splitter:
    """Samples lie along dimension 0 of the tensors, arrays and lists that agree on their number.

    Attributes:
        size: the number of samples.
    """

    def __init__(self, batch: Any) -> None:
        leaves: list[Any] = []
        fold(batch, leaves.append, lambda *_: None, lambda part: _is_column(part) or isinstance(part, PackedSequence))
        for leaf in leaves:
            if not (_is_column(leaf) or type(leaf) in PLAIN or isinstance(leaf, Tensor | np.ndarray | Enum | PurePath)):
                raise CannotSplit(f"it holds a {type(leaf).__name__}")
        lengths = Counter(_length(leaf) for leaf in leaves if _is_column(leaf))
        if len(lengths) > 1:
            del lengths[1]  # broadcast to all samples
        fields = list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, Sequence) else []
        own = {_length(part) if _is_column(part) or type(part) in (list, tuple) else 0 for part in fields}
        # A detector's batch is a list of images and a list of targets, whose tensors have lengths of their own.
        self._by_field = len(lengths) > 1 and len(fields) > 1 and len(own) == 1 and 0 not in own
        if not lengths:
            raise CannotSplit("it holds no tensor with a dimension")
        ((self.size, count),) = [(own.pop(), lengths.total())] if self._by_field else lengths.most_common(1)
        if 2 * count <= lengths.total():
            raise CannotSplit("its tensors differ in their length along dimension 0")

    def take(self, batch: Any, rows: list[int]) -> Any:
        """The batch with those samples, in that order. They may repeat."""
        offsets = SharedOffsets()
        if not self._by_field:
            return map_where(self._per_sample, lambda column: _take(column, rows, offsets), batch)
        fields = list(batch.items() if isinstance(batch, Mapping) else enumerate(batch))
        return rebuilt(batch, fields, [(key, _take(column, rows, offsets)) for key, column in fields])

    def _per_sample(self, value: Any) -> bool:
        return _is_column(value) and _length(value) == self.size


def _take(column: Any, rows: list[int], offsets: SharedOffsets) -> Any:
    if isinstance(column, np.ndarray):
        return column[rows]
    if not isinstance(column, Tensor):
        return type(column)(column[row] for row in rows)
    return _take_rows(column.detach(), rows, offsets).requires_grad_(column.requires_grad)


def _take_rows(tensor: Any, rows: list[int], offsets: SharedOffsets) -> Any:
    if tensor.is_nested:
        parts = tensor.unbind()
        nested: Any = torch.nested.nested_tensor([parts[row] for row in rows], layout=tensor.layout)
        return offsets.jagged(nested.values(), nested.offsets()) if tensor.layout is torch.jagged else nested
    index = torch.tensor(rows, dtype=torch.int64, device=tensor.device)
    if tensor.layout is torch.strided:
        return tensor[index]
    return tensor.to_sparse().index_select(0, index).coalesce().to_sparse(layout=tensor.layout)
