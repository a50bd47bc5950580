"""Collects summaries on the tensors' devices, and brings them to the host together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradlight.stats import portable
from gradlight.stats.columns import COLUMNS, COUNT, ZEROS, Partial
from gradlight.stats.kernels import fast_kernel
from gradlight.stats.summary import Key, Summary, Table
from gradlight.stats.transfer import HostCopy

Name = TypeVar("Name", bound=Hashable)


class Tally(Generic[Key]):
    """Tensors added under one key are summarized as if laid end to end. Adding never waits for a device."""

    def __init__(self) -> None:
        self._keys: list[Key] = []
        self._partials: list[tuple[list[Key], Partial]] = []
        self._implicit_zeros: list[tuple[Key, int]] = []
        self._dropped: set[Key] = set()

    def __bool__(self) -> bool:
        return bool(self._keys)

    @torch.no_grad()
    def add(self, items: Iterable[tuple[Key, Tensor]], *, scale: float | Tensor = 1.0, histogram: bool = False) -> None:
        """Reads the tensors now, as if multiplied by `scale`, which is positive."""
        groups: dict[tuple[torch.device, torch.dtype, bool], tuple[list[Key], list[Tensor]]]
        groups = defaultdict(lambda: ([], []))
        for key, tensor in items:
            if tensor.is_nested:
                tensor = tensor.contiguous().values()
            elif tensor.layout is not torch.strided:
                size, tensor = _stored_values(tensor)
                self._implicit_zeros.append((key, (size - tensor.numel()) * (1 + tensor.is_complex())))
            if tensor.is_complex():
                tensor = torch.view_as_real(tensor.resolve_conj())
            plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg()
            keys, tensors = groups[tensor.device, tensor.dtype, plain]
            keys.append(key)
            tensors.append(tensor)
            self._keys.append(key)
        for (device, dtype, plain), (keys, tensors) in groups.items():
            kernel = fast_kernel(device, dtype) if plain else portable.run
            factor = scale.to(device) if isinstance(scale, Tensor) else scale
            self._partials.append((keys, kernel(tensors, factor, histogram)))

    def extend(self, other: "Tally[Key]") -> None:
        self._keys += other._keys
        self._partials += other._partials
        self._implicit_zeros += other._implicit_zeros
        self._dropped |= other._dropped

    def without(self, key: Key) -> "Tally[Key]":
        """Leaves this key's row out of the table."""
        if key in self._keys:
            self._dropped.add(key)
        return self

    def renamed(self, name: Callable[[Key], Name]) -> "Tally[Name]":
        """The same summaries under other keys, which may coincide."""
        other: Tally[Name] = Tally()
        other._keys = list(map(name, self._keys))
        other._partials = [(list(map(name, keys)), partial) for keys, partial in self._partials]
        other._implicit_zeros = [(name(key), size) for key, size in self._implicit_zeros]
        return other

    def tensors(self) -> list[Tensor]:
        """What must reach the host before `table` can be called."""
        return [t for _, partial in self._partials for t in (partial.rows, partial.bins) if t is not None]

    def table(self, copy: HostCopy | None = None) -> Table[Key]:
        """One row for each key. Waits for the device; `copy` is a transfer of `tensors()` begun earlier."""
        copy = copy or HostCopy(self.tensors())
        tables = []
        for keys, (rows, owners, bins) in self._partials:
            tables.append(Table([keys[owner] for owner in owners.tolist()], copy[rows].astype(np.float64)))
            if bins is not None:
                tables += [Table(bins={key: counts}) for key, counts in zip(keys, copy[bins], strict=True)]
        order = list(dict.fromkeys(self._keys))
        if order != [key for table in tables for key in table.keys]:
            tables.insert(0, Table(order, np.zeros((len(order), COLUMNS))))
        for key, size in self._implicit_zeros:
            tables.append(Table([key], np.zeros((1, COLUMNS))))
            tables[-1].rows[0, [COUNT, ZEROS]] = size
        merged = Table.merged(tables)
        return merged.only(key for key in order if key not in self._dropped) if self._dropped else merged


def _stored_values(sparse: Tensor) -> tuple[int, Tensor]:
    """A sparse tensor's size, and its values with repeated indices summed. The original stays as it is."""
    return sparse.numel(), (sparse.coalesce() if sparse.is_sparse else sparse).values()


def summarize(tensors: Tensor | Iterable[Tensor], histogram: bool = False) -> list[Summary]:
    """One `Summary` for each tensor, from one read of its values and one transfer to the host.

    Sparse tensors are never made dense. A complex element counts as two real ones.
    """
    listed: Sequence[Tensor] = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for place, tensor in enumerate(listed):
        if not isinstance(tensor, Tensor):
            hint = " Leave out parameters whose .grad is None." if tensor is None else ""
            raise TypeError(f"summarize takes tensors, but item {place} is {type(tensor).__name__}.{hint}")
        if tensor.is_meta or tensor.is_nested or hasattr(tensor, "placements"):
            raise ValueError(
                f"summarize cannot read item {place}: a meta, nested or distributed tensor has no plain "
                "values. Pass its .values(), .to_local() or .full_tensor()."
            )
    tally: Tally[int] = Tally()
    tally.add(enumerate(listed), histogram=histogram)
    return list(tally.table().summaries().values())
