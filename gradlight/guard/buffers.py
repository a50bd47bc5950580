"""A copy of what a forward pass may change: buffers, such as BatchNorm's, and every `State`."""

import contextlib
import functools
import itertools
import logging
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradlight.autograd.state import State, snapshot
from gradlight.engine._compat import copy_all, copy_all_if, largest_values, own_buffers
from gradlight.engine.layout import local
from gradlight.model._compat import version
from gradlight.model.hooks import ModuleHook
from gradlight.model.names import named_modules
from gradlight.stats import memory
from gradlight.stats.columns import NONFINITE
from gradlight.stats.kernels import may_have_changed
from gradlight.stats.summary import Table, alike
from gradlight.stats.tally import Tally

log = logging.getLogger(__name__)

ROOM = 1 << 22  # bytes of the device that the guard's copies may take
_ORDINARY_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}
_SMALL = 1 << 12  # elements. Buffers up to this size are restored together, and larger ones in place.


def has_dense_values(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_meta


def _writable(tensor: Tensor) -> bool:
    """An expanded tensor cannot be changed in place, so it needs no copy."""
    if not has_dense_values(tensor):
        return False
    return all(stride or size < 2 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _ordinary(tensor: Tensor) -> bool:
    """Whether plain operations can restore it. They cannot write to a tensor that was made in inference mode."""
    return type(tensor) is Tensor and tensor.dtype in _ORDINARY_DTYPES and not tensor.is_inference()


def _poison(tensor: Tensor | None) -> int:
    """How many elements are NaN or +Inf. -Inf is what a mask is made of."""
    if tensor is None or not _writable(tensor) or not tensor.is_floating_point():
        return 0
    return memory.count(local(tensor), lambda part: ~(part < torch.inf))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)


def _on_host(tensor: Tensor, old: Tensor | None) -> Tensor:
    """A GPU makes the copy in its own time, and uses it only after that."""
    if type(tensor) is not Tensor or tensor.is_quantized:
        return tensor.clone()
    if old is None or old.shape != tensor.shape or not old.is_cpu:
        old = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return old.copy_(tensor, non_blocking=tensor.is_cuda)


class _Frozen(NamedTuple):
    """What a buffer that has no copy was like when it was first seen."""

    version: int
    poison: int


class Buffers:
    """The smallest buffers are copied on their device, up to `room` bytes. Any other, such as a quantized layer's
    weight, is taken to be frozen. Once it is seen to change, it is copied to the host."""

    def __init__(self, model: nn.Module, room: float = math.inf) -> None:
        self._model, self._room = model, room
        self._frozen: dict[Tensor, _Frozen] = {}
        self._frozen_rows: dict[str, list[list[float]]] = {}  # a change through `.data` shows only in the statistics
        self._changing: set[Tensor] = set()  # of those that there is no room for
        modules = {module: name for name, module in named_modules(model)}
        self._tables = [(f"{modules[m]}." if modules.get(m) else "", own_buffers(m)) for m in model.modules()]
        self._states = [module for module in model.modules() if isinstance(module, State)]
        self._originals: dict[tuple[int, str], Tensor] = {}
        self._copies: dict[Tensor, Tensor] = {}
        self._undo: list[Callable[[], None]] = []
        self._harmless: dict[str, float] = {}  # by buffer: its count of non-finite elements, if those are no fault

    def _places(self) -> list[tuple[str, dict[str, Tensor | None], str, Tensor]]:
        tables = filter(operator.itemgetter(1), self._tables)  # most modules have no buffer
        return [(prefix, table, name, t) for prefix, table in tables for name, t in table.items() if t is not None]

    def hooks(self) -> Iterator[ModuleHook]:
        """A lazy module makes its buffers just before its first forward, so they are copied then."""
        for module in self._model.modules():
            if lazy := [tensor for tensor in module.buffers(recurse=False) if is_lazy(tensor)]:
                yield ModuleHook(module, functools.partial(self._materialized, lazy), before=True)

    def _materialized(self, tensors: Sequence[Tensor], *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._copies |= {t: t.detach().clone() for t in tensors if t not in self._copies and _writable(t)}

    @torch.no_grad()
    def save(self) -> None:
        self._originals = {(id(table), name): tensor for _, table, name, tensor in self._places()}
        present, large = self._by_room(dict.fromkeys(filter(_writable, self._originals.values())))
        kept = {t: copy for t in present if (copy := self._copies.get(t)) is not None and copy.shape == t.shape}
        kept = {tensor: copy for tensor, copy in kept.items() if tensor not in self._changing}
        copy_all(list(kept.values()), list(kept))
        self._changing = (self._changing | self._changed()) & set(large)
        on_host = {tensor: _on_host(tensor, self._copies.get(tensor)) for tensor in self._changing}
        self._copies = {tensor: kept[tensor] if tensor in kept else tensor.clone() for tensor in present} | on_host
        before, frozen = self._frozen, [tensor for tensor in large if tensor not in self._changing]
        self._frozen = {t: before.get(t) or _Frozen(_version(t), _poison(t)) for t in frozen}
        if any(tensor.is_floating_point() for tensor in self._frozen.keys() - before.keys()):
            table = self.read().table()
            self._frozen_rows = {key: [row] for key, row in zip(table.keys, table.rows.tolist(), strict=True)}
        self._undo = [snapshot(state) for state in self._states]

    def _by_room(self, tensors: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Those that fit, and the rest."""
        ordered = sorted(tensors, key=lambda tensor: tensor.nbytes)
        fitting = sum(used <= self._room for used in itertools.accumulate(tensor.nbytes for tensor in ordered))
        return ordered[:fitting], ordered[fitting:]

    def _changed(self) -> set[Tensor]:
        """Those that were taken to be frozen, and are not."""
        return {t for t, then in self._frozen.items() if t in self._changing or _version(t) != then.version}

    def read(self) -> Tally[str]:
        """Starts to summarize the floating-point buffers. `poisoned` takes the resulting table."""
        tally: Tally[str] = Tally()
        floats = ((prefix + name, t) for prefix, _, name, t in self._places() if t.is_floating_point() and _writable(t))
        tally.add((name, local(tensor)) for name, tensor in floats)
        return tally

    def _is_as_frozen(self, name: str, row: list[float]) -> bool:
        """Unchanged values give one row with the CPU's first kernel, and one that is alike with its second."""
        known = self._frozen_rows.get(name, [])
        may_differ = len(known) == 1 and any(may_have_changed(tensor.device) for tensor in self._frozen)
        if may_differ and row != known[0] and alike(np.array(row), np.array(known[0])):
            known.append(row)
        return row in known

    def poisoned(self, now: Table[str]) -> list[str]:
        """The buffers with more NaN or +Inf than at the last `save`."""
        if self._frozen:
            rows = zip(now.keys, now.rows.tolist(), strict=True)
            moved = {name for name, row in rows if not self._is_as_frozen(name, row)}
            self._changing |= {
                t for prefix, _, name, t in self._places() if prefix + name in moved and t in self._frozen
            }
        counts = dict(zip(now.keys, now.rows[:, NONFINITE].tolist(), strict=True))
        suspects = {name for name, count in counts.items() if count != self._harmless.get(name, 0)}
        found = []
        for prefix, table, name, tensor in self._places() if suspects else ():
            if prefix + name in suspects:
                original = self._originals.get((id(table), name))
                if _poison(tensor) > (0 if original is None else self._saved_poison(original)):
                    found.append(prefix + name)
                else:
                    self._harmless[prefix + name] = counts[prefix + name]
        return found

    def _saved_poison(self, tensor: Tensor) -> int:
        if tensor in self._frozen:
            return self._frozen[tensor].poison
        return _poison(self._copies.get(tensor))

    def poisoned_now(self) -> list[str]:
        """This waits for the device."""
        return self.poisoned(now.table()) if (now := self.read()) else []

    @torch.no_grad()
    def restore(self) -> None:
        """A buffer that has appeared or grown is likely a cache, whose module remembers its size. It stays, unless
        it is poisoned."""
        lost = self._changed()
        for prefix, table, name, tensor in self._places():
            if tensor in lost:
                log.warning(
                    "gradlight: the large buffer %s%s had not changed before, so it has no copy to restore.",
                    prefix,
                    name,
                )
            original = self._originals.get((id(table), name))
            if tensor is not original and (
                (original is not None and original.shape == tensor.shape) or _poison(tensor)
            ):
                table[name] = original
        self._copy_back()

    def _copy_back(self) -> None:
        for tensor, copy in self._copies.items():
            # Through .data, so that a graph which saved the tensor for a later backward does not notice.
            (tensor.data if tensor.shape == copy.shape else tensor.resize_(copy.shape)).copy_(copy)
        for undo in self._undo:
            undo()

    # For a step that the device skips by itself. None of these makes the host wait for the device.

    def restorable_on(self, device: torch.device) -> bool:
        """Whether the device can undo all that has changed since the last `save`. It cannot undo Python's values."""
        places = {(id(table), name): tensor for _, table, name, tensor in self._places()}
        if self._states or self._changing or self._changed() or places.keys() != self._originals.keys():
            return False
        if any(tensor is not self._originals[place] for place, tensor in places.items()):
            return False
        if not all(_ordinary(t) and t.device == device for t in self._frozen if t.is_floating_point()):
            return False
        return all(_ordinary(t) and t.device == device and t.shape == copy.shape for t, copy in self._copies.items())

    @torch.no_grad()
    def read_poison(self) -> Tally[str]:
        """One number for each buffer, which is not finite if that has gained its first NaN or +Inf since `save`."""
        clean = {t: t.new_zeros(1) for t, then in self._frozen.items() if t.is_floating_point() and not then.poison}
        places = ((prefix + name, t) for prefix, _, name, t in self._places() if t in self._copies or t in clean)
        floats = {name: tensor for name, tensor in places if tensor.is_floating_point() and tensor.numel()}
        tally: Tally[str] = Tally()
        if floats:
            now = largest_values(list(floats.values())).clamp(min=0)
            before = largest_values([clean[t] if t in clean else self._copies[t] for t in floats.values()])
            tally.add(zip(floats, now.masked_fill(~(before < torch.inf), 0), strict=True))
        return tally

    @torch.no_grad()
    def restore_if(self, condition: Tensor) -> None:
        small, saved = [], []
        for tensor, copy in self._copies.items():
            if 0 < tensor.numel() <= _SMALL:
                small.append(tensor.data)
                saved.append(copy)
            else:
                torch.where(condition, copy, tensor, out=tensor.data)
        copy_all_if(condition, small, saved)

    @contextlib.contextmanager
    def as_saved(self) -> Iterator[None]:
        """Within this, the model is as it was at the last `save`."""
        now, places = Buffers(self._model, self._room), self._places()
        now._changing = set(self._copies)
        now.save()
        self.restore()
        try:
            yield
        finally:
            for _, table, name, tensor in places:
                table[name] = tensor
            with torch.no_grad():
                now._copy_back()
