"""Hearing of a backward pass that the user's own code starts.

torch has no hook that is given the loss, and none that runs after DDP and FSDP have finished but not at the end of
each reentrant checkpoint. `Tensor.backward` looks up `torch.autograd.backward` at every call, so that is wrapped.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradlight.autograd._compat import eager_only, in_backward
from gradlight.autograd.pytree import tensors_in
from gradlight.engine.patching import replaced


@contextlib.contextmanager
def intercepted_backward(around: Callable[[Tensor], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Within this, each outermost backward pass runs inside `around(loss)`."""
    original = torch.autograd.backward
    active = [around]  # emptied at the end, as other code may keep the wrapper, and through it the whole run

    @eager_only
    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        loss = next(tensors_in(tensors), None) if active and not in_backward() else None
        with contextlib.nullcontext() if loss is None else active[0](loss):
            original(tensors, *args, **kwargs)

    try:
        with replaced(torch.autograd, "backward", backward):
            yield
    finally:
        active.clear()
