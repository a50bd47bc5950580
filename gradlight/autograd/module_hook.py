"""A forward hook that belongs to one module, and does not follow it into copies and pickles."""

from typing import Any

from torch import nn


class _Inert:
    """What a copy of the module gets. Users' pickles name this class, so it must stay here."""

    def __call__(self, *arguments: Any) -> None:
        return None


class ModuleHook:
    """Is called after each forward of the module, until `remove`. A result replaces the output."""

    def __init__(self, module: nn.Module, *, prepend: bool = False) -> None:
        self._handle = module.register_forward_hook(self, with_kwargs=True, prepend=prepend)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return _Inert, ()

    def remove(self) -> None:
        self._handle.remove()
