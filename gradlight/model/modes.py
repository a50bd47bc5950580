"""Keeps gradlight's own operations out of torch's modes, and its own mode out of the way of the user's."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from gradlight.model._compat import (
    dispatch_modes,
    function_modes,
    pop_function_modes,
    push_function_modes,
    without_dispatch_modes,
)

Result = TypeVar("Result")


class _Thread(threading.local):
    set_aside: list[Any] | None = None  # the function modes, while `outside_modes` holds them


_thread = _Thread()


def outside_modes(function: Callable[..., Result], *arguments: Any) -> Result:
    """A mode may count operations or cache their results, as selective checkpointing's does."""
    if not (function_modes() or dispatch_modes()):
        return function(*arguments)
    outer, _thread.set_aside = _thread.set_aside, pop_function_modes()
    try:
        with without_dispatch_modes():
            return function(*arguments)
    finally:
        push_function_modes(_thread.set_aside)
        _thread.set_aside = outer


def _edit(change: Callable[[list[Any]], list[Any]]) -> bool:
    """Returns whether this thread's function modes have changed."""
    if (modes := _thread.set_aside) is not None:
        changed = _thread.set_aside = change(modes)
    else:
        push_function_modes(changed := change(modes := pop_function_modes()))
    return len(changed) != len(modes)


def add_mode(mode: Any) -> None:
    """Below the user's, as each of those removes the top one when its block ends. torch's default device is a mode that
    must stay at the very bottom."""

    def added(modes: list[Any]) -> list[Any]:
        at = int(bool(modes) and type(modes[0]).__name__ == "DeviceContext")
        return [*modes[:at], mode, *modes[at:]]

    _edit(added)


def remove_mode(mode: Any) -> bool:
    """False if it is not on. That includes the time in which it handles a call, after which torch puts it back."""
    return _edit(lambda modes: [each for each in modes if each is not mode])
