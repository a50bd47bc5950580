"""Hears every call of a module, for a while, on any thread.

It wraps one method of nn.Module, and puts no hook on any module. Hooks would follow a model into its copies, make
torch.compile compile again, and turn off the fused path of a TransformerEncoderLayer.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from gradlight.model._compat import (
    MODULE_CALL,
    Cleanups,
    before_compiled_calls,
    compile_is_off,
    eager_only,
    running_compiled_calls,
)
from gradlight.model.names import ModuleNames
from gradlight.model.patching import wrapped


class _Thread(threading.local):
    running: tuple[str, nn.Module | None] = "", None
    compiled = 0  # how many compiled functions are running


class Follower(contextlib.ExitStack):
    """Follows a model within a `with` block. Compiled code is not followed: it would trace the patches, and compile
    again once they are gone. So they are taken away while it runs."""

    def __init__(self, names: ModuleNames) -> None:
        super().__init__()
        self._names, self._modules, self._lock = names, _Thread(), threading.RLock()
        self._patches = contextlib.ExitStack()
        self._compiled = 0  # the sum of all threads'
        self._following = False
        self._leave: Callable[[], None] | None = None  # for the end of a compiled call

    @property
    def running(self) -> tuple[str, nn.Module | None]:
        """The innermost of the model's modules that is running on this thread, with its name."""
        return self._modules.running

    @property
    def in_compiled_code(self) -> bool:
        return self._modules.compiled > 0

    def on_enter(self, name: str | None) -> None:
        """A module is called. It has no name if it is no part of the model."""

    def on_leave(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        """One of the model's has returned, or has raised and has no output."""

    def on_compiled(self, entering: bool) -> None:
        """A compiled function is called on this thread, or has returned."""

    def patch(self, patches: contextlib.ExitStack) -> None:
        """Adds patches of its own that compiled code must not see."""

    def __enter__(self) -> Any:
        @eager_only
        def leave() -> None:
            if self._leave is leave:  # the block may have ended, and begun again, within the compiled call
                self._count_compiled(-1)
                self.on_compiled(False)

        self.enter_context(before_compiled_calls(self._before_compiled))
        self.callback(self._stop)
        self.enter_context(_among_the_active(self))
        self._names.may_have_changed()
        self._following, self._leave, self._compiled, self._modules.compiled = True, leave, 0, 0
        # A whole step may be compiled, and end an update from within.
        running = [] if compile_is_off() else list(running_compiled_calls())
        for cleanups in running:
            cleanups.append(leave)
        self._count_compiled(len(running))
        return self

    def _stop(self) -> None:
        self._following, self._leave = False, None
        self._patches.close()

    def _count_compiled(self, change: int) -> None:
        with self._lock:
            change = max(change, -self._modules.compiled)
            self._compiled += change
            self._modules.compiled += change
            self._patches.close()
            if self._following and not self._compiled:
                self._patches.enter_context(wrapped(nn.Module, MODULE_CALL, self._call_module))
                self._patches.enter_context(wrapped(nn.Module, "compile", self._compile_in_place))
                self.patch(self._patches)

    def _before_compiled(self, cleanups: Cleanups) -> None:
        if self._leave and not compile_is_off():
            cleanups.append(self._leave)
            self._count_compiled(1)
            self.on_compiled(True)

    def _compile_in_place(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """`module.compile()` keeps the method that it finds, for good."""
        self._count_compiled(1)
        try:
            original(*args, **kwargs)
        finally:
            self._count_compiled(-1)

    def _call_module(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing() or torch.compiler.is_compiling():  # it would record what a follower does
            return original(module, *args, **kwargs)
        if not (found := self._names.find(module)):
            self.on_enter(None)
            return original(module, *args, **kwargs)
        outer, self._modules.running, output = self._modules.running, found, None
        try:
            self.on_enter(found[0])
            return (output := original(module, *args, **kwargs))
        finally:
            self._modules.running = outer
            self.on_leave(found[0], module, (args, kwargs), output)


_active: set[Follower] = set()
_recursion_limits = [0, 0]  # the program's own, and the one that is set while any follower is active


@contextlib.contextmanager
def _among_the_active(follower: Follower) -> Iterator[None]:
    """A follower adds frames to each call of a module, which must not take a recursive model past Python's limit."""
    if not _active:
        _recursion_limits[:] = sys.getrecursionlimit(), min(3 * sys.getrecursionlimit(), 2**31 - 1)
        sys.setrecursionlimit(_recursion_limits[1])
    _active.add(follower)
    try:
        yield
    finally:
        _active.discard(follower)
        if not _active and sys.getrecursionlimit() == _recursion_limits[1]:
            sys.setrecursionlimit(_recursion_limits[0])


def _stop_all() -> None:
    for follower in tuple(_active):
        follower.close()


if hasattr(os, "register_at_fork"):  # a DataLoader's worker that is forked during a check-up would stay in it for good
    os.register_at_fork(after_in_child=_stop_all)
