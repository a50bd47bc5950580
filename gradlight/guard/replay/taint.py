"""Follows each NaN and Inf from the operation that made it, so that only one that does harm is blamed."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradlight.autograd._compat import OperationMode
from gradlight.autograd.pytree import tensors_in
from gradlight.comm.messages import Outgoing
from gradlight.guard.replay.site import Locator, Site


@dataclass(frozen=True)
class Origin:
    order: int
    site: Site
    what: str
    deliberate: bool = False  # an infinity that the code asked for, such as a mask
    remote: bool = False  # it came from another rank, which knows more


def _trouble(tensor: Tensor) -> str | None:
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return None
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    if values.layout is not torch.strided or values.is_nested or bool(values.isfinite().all()):
        return None
    if values.isnan().any():
        return "NaN"
    return "-Inf" if not values.is_complex() and not values.isposinf().any() else "Inf"


def _memory(tensor: Tensor) -> Any:
    return tensor if tensor.is_sparse else tensor.untyped_storage()


class Taint(OperationMode):
    """While active, every tensor with a non-finite value knows its `Origin`."""

    def __init__(self, locator: Locator) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._locator, self._order = locator, itertools.count()
        self._origins: dict[int, Origin] = {}
        self._latest: Origin | None = None
        self.culprits: list[Origin] = []

    def _set(self, tensor: Tensor, origin: Origin) -> None:
        memory = _memory(tensor)
        if id(memory) not in self._origins:
            weakref.finalize(memory, self._origins.pop, id(memory), None)
        self._origins[id(memory)] = origin

    def mark(self, tensors: Iterable[Tensor], site: Site, remote: bool = False) -> None:
        """For tensors that were there before the step, or that arrive from outside."""
        for tensor in tensors:
            if what := _trouble(tensor):
                self._set(tensor, Origin(next(self._order), site, what, what == "-Inf" and not remote, remote))

    def blame(self, tensor: Tensor | None) -> None:
        """For a loss or a gradient: if it is not finite, its origin did harm."""
        if tensor is not None and (what := _trouble(tensor)):
            unknown = Origin(next(self._order), self._locator.here("code outside torch"), what)
            self.culprits.append(self._origins.get(id(_memory(tensor)), unknown))

    def blame_latest(self) -> None:
        """For a step that raised: the last non-finite value that an operation read is likely what it refused."""
        if self._latest and not self._latest.deliberate:
            self.culprits.append(self._latest)

    def sent(self, message: Outgoing) -> None:
        """The harm may be done on the rank that receives it."""
        origins = (self._origins.get(id(_memory(tensor))) for tensor in message.tensors if _trouble(tensor))
        self.culprits += [origin for origin in origins if origin and not origin.deliberate]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        self._locator.note_operation()
        if func.namespace == "c10d" or (func.is_view and name != "lift_fresh") or "empty" in name:
            return func(*args, **kwargs)
        read = args[1:] if name in ("copy_", "fill_") else args
        troubles = [
            (what, self._origins.get(id(_memory(t)))) for t in tensors_in((read, kwargs)) if (what := _trouble(t))
        ]
        self._latest = next((origin for _, origin in troubles if origin), self._latest)
        result = func(*args, **kwargs)
        asked = name == "lift_fresh" or any(isinstance(a, float) and math.isinf(a) for a in (*args, *kwargs.values()))
        for tensor in tensors_in(result):
            if what := _trouble(tensor):
                self._set(tensor, self._origin(name, what, troubles, asked, lambda: self._locator.here(name)))
        return result

    def _origin(
        self, name: str, what: str, troubles: list[tuple[str, Origin | None]], asked: bool, here: Callable[[], Site]
    ) -> Origin:
        known = sorted(
            (origin for _, origin in troubles if origin), key=lambda origin: (origin.deliberate, origin.order)
        )
        if known:
            first = known[0]
            # A mask does its work in a softmax. If that gives NaN, the softmax had no unmasked element.
            masked_out = what == "NaN" and first.what == "-Inf" and ("softmax" in name or "attention" in name)
            if masked_out and (first.deliberate or all(seen == "-Inf" for seen, _ in troubles)):
                return Origin(next(self._order), here(), "NaN, from a row that is -Inf throughout,")
            if not first.deliberate or what != "NaN" or first.site.phase in ("batch", "weights"):
                return first
        return Origin(next(self._order), here(), what, deliberate=asked and what != "NaN")
