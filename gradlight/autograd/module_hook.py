"""A forward hook that belongs to one module, and does not follow it into copies and pickles."""

from collections.abc import Callable
from typing import Any

from torch import nn


class _Inert:
    """What a copy of the module gets. Users' pickles name this class, so it must stay here."""

    def __call__(self, *arguments: Any) -> None:
        return None


class ModuleHook:
    """Calls `function(args, kwargs, output)` after each forward, until `remove`. A result replaces the output.

    With `before`, it calls `function(args, kwargs)` before each forward instead.
    """

    def __init__(
        self, module: nn.Module, function: Callable[..., Any], *, before: bool = False, prepend: bool = False
    ) -> None:
        self._function = function
        # Through the base class, because a TorchScript module refuses hooks although it runs them.
        register: Any = nn.Module.register_forward_pre_hook if before else nn.Module.register_forward_hook
        self._handle = register(module, self, with_kwargs=True, prepend=prepend)

    def __call__(self, module: nn.Module, *call: Any) -> Any:
        return self._function(*call)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Inert, ()

    def remove(self) -> None:
        self._handle.remove()

    def __enter__(self) -> "ModuleHook":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
