"""Leaving a step out: the optimizer does not run, and the buffers go back."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradlight.autograd.state import State, snapshot
from gradlight.engine.optimizers import before_update
from gradlight.integrations.lightning._compat import copy_all, replaced


class _Skip(Exception):
    pass


@contextlib.contextmanager
def skippable(optimizer: Optimizer, skip: Callable[[Optimizer], bool]) -> Iterator[None]:
    """The optimizer's step ends, just before it would change anything, if `skip` says so.

    Zeroing the gradients would still apply momentum and weight decay, and removing them upsets a scaler.
    """
    step = optimizer.step

    def check(optimizer: Optimizer) -> None:
        if skip(optimizer):
            raise _Skip

    @functools.wraps(step)  # a scheduler and a scaler both inspect this, and expect a bound method
    def guarded(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(_Skip):
            return step(*args, **kwargs)
        return None

    with before_update(optimizer, check), replaced(optimizer, "step", types.MethodType(guarded, optimizer)):
        yield


def _writable(tensor: Tensor) -> bool:
    """An expanded tensor cannot be changed in place, so it needs no copy."""
    if is_lazy(tensor) or tensor.layout is not torch.strided:
        return False
    return all(stride or size < 2 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


class Buffers:
    """A copy of what a forward pass may change: buffers, such as BatchNorm's, and every `State`."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [(m, name) for m in model.modules() for name, _ in m.named_buffers(recurse=False)]
        self._states = [module for module in model.modules() if isinstance(module, State)]
        self._originals: list[Tensor | None] = []
        self._copies: dict[Tensor, Tensor] = {}
        self._undo: list[Callable[[], None]] = []

    @torch.no_grad()
    def save(self) -> None:
        self._originals = [getattr(module, name, None) for module, name in self._places]
        present = [tensor for tensor in self._originals if tensor is not None and _writable(tensor)]
        kept = {t: copy for t in present if (copy := self._copies.get(t)) is not None and copy.shape == t.shape}
        copy_all(list(kept.values()), list(kept))
        self._copies = {tensor: kept[tensor] if tensor in kept else tensor.clone() for tensor in present}
        self._undo = [snapshot(state) for state in self._states]

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name), original in zip(self._places, self._originals, strict=True):
            setattr(module, name, original)
        for tensor, copy in self._copies.items():
            # Through .data, so that a graph which saved the tensor for a later backward does not notice.
            (tensor.data if tensor.shape == copy.shape else tensor.resize_(copy.shape)).copy_(copy)
        for undo in self._undo:
            undo()

    @contextlib.contextmanager
    def as_saved(self, model: nn.Module) -> Iterator[None]:
        """Within this, the model is as it was at the last `save`."""
        now = Buffers(model)
        now.save()
        self.restore()
        try:
            yield
        finally:
            now.restore()
