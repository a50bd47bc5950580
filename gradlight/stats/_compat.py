"""The private names of torch and numba that the kernels use."""

import contextlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the process that compiles numba's kernel does without torch
    from torch import Tensor


def foreach_copy_(targets: "list[Tensor]", sources: "list[Tensor]") -> None:
    import torch

    torch._foreach_copy_(targets, sources)


def end_to_end(tensors: "list[Tensor]") -> "Tensor":
    """A flat copy of their values. Flattening each one in Python would take twice as long."""
    import torch

    joined = torch._C._nn.flatten_dense_tensors(tensors)
    return joined if tensors[1:] else joined.clone()


def cache_if_possible(compiled: Any) -> Any:
    """Has numba keep a function's code on disk. Where its own `cache=True` would raise, this compiles again."""
    with contextlib.suppress(Exception):  # no folder is writable
        compiled.enable_caching()
        compiled._cache = _ForgivingCache(compiled._cache)
    return compiled


class _ForgivingCache:
    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, *arguments: Any) -> Any:
        with contextlib.suppress(Exception):
            return self._cache.load_overload(*arguments)
        with contextlib.suppress(Exception):
            self._cache.flush()  # so that the new code can replace what is damaged
        return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            self._cache.save_overload(*arguments)
