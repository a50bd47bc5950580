"""Shadowing an attribute of one object for a while, where a library offers no hook."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(target: object, name: str, value: object) -> Iterator[None]:
    """If other code has wrapped the value meanwhile, as a scheduler wraps an optimizer's `step`, its wrapper stays."""
    own = vars(target)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        if own.get(name) is value or getattr(own.get(name), "__wrapped__", None) is None:
            own.pop(name, None)
            own.update(before)


@contextlib.contextmanager
def wrapped_method(target: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of the method go to `wrapper(method, ...)`. Copies and pickles of the target get the plain method."""
    original, active = getattr(target, name), True

    # A scheduler and a scaler both inspect `step`. They expect a bound method, whose function takes `self`.
    @functools.wraps(getattr(original, "__func__", original))
    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        if self is not target:
            return getattr(type(self), name)(self, *args, **kwargs)
        return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

    method.__name__ = name  # pickle finds a method by it
    try:
        with replaced(target, name, types.MethodType(method, target)):
            yield
    finally:
        active = False
