"""Finds the hooks that a backward pass would call.

The graph does not show the hooks on intermediate tensors, `retain_grad`, or in torch 2.9 the hooks on saved tensors.
So the methods that set them are wrapped during a measured update, and leave a note.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from gradlight.autograd._compat import eager_only, in_backward
from gradlight.autograd.walk import leaf_of
from gradlight.monitor.terms._compat import Hooks, Storage, current_unpack_hook, node_hooks, storage_of, tensor_hooks

_TENSOR_HOOKS, _RETAINS = "gradlight tensor hooks", "gradlight retains grad"
_OWN_MODULES = ("gradlight.autograd.", "gradlight.monitor.")

storages: set[Storage] = set()  # the ways in which this update's forward passes have saved their tensors
_wrappers, _users = contextlib.ExitStack(), 0


def notes_of(node: Node) -> dict[Any, Any]:
    return cast(dict[Any, Any], node.metadata)


def _note_hook(tensor: Tensor) -> None:
    if tensor.grad_fn is not None:
        table = tensor_hooks(tensor)
        notes_of(tensor.grad_fn).setdefault(_TENSOR_HOOKS, {})[id(table)] = table


def _note_retained(tensor: Tensor) -> None:
    if tensor.grad_fn is not None:
        notes_of(tensor.grad_fn)[_RETAINS] = True


def note_storage(_: object = None) -> None:
    """Of the `saved_tensors_hooks` block that is open now."""
    if not in_backward():  # where a checkpoint's rerun sets hooks of its own
        storages.add(storage_of(current_unpack_hook()))


@contextlib.contextmanager
def _followed_by(kind: type, name: str, note: Callable[[Any], None]) -> Iterator[None]:
    original, inherited = getattr(kind, name), name not in vars(kind)

    @eager_only
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        note(self)
        return result

    setattr(kind, name, method)
    try:
        yield
    finally:
        if inherited:
            delattr(kind, name)
        else:
            setattr(kind, name, original)


@contextlib.contextmanager
def noting_hooks() -> Iterator[None]:
    """Several monitors may enter and leave this in any order."""
    global _users
    if not _users:
        _wrappers.callback(storages.clear)
        _wrappers.enter_context(_followed_by(Tensor, "register_hook", _note_hook))
        _wrappers.enter_context(_followed_by(Tensor, "retain_grad", _note_retained))
        _wrappers.enter_context(_followed_by(saved_tensors_hooks, "__enter__", note_storage))
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            _wrappers.close()


def retains_grad(node: Node) -> bool:
    return _RETAINS in notes_of(node)


def hooks_of(node: Node) -> list[Hooks]:
    """The tables of those hooks that `autograd.grad` calls at this node. It does not run a leaf's node."""
    if (leaf := leaf_of(node)) is not None:
        tables = [tensor_hooks(leaf)]
    else:
        tables = [*node_hooks(node), *notes_of(node).get(_TENSOR_HOOKS, {}).values()]
    return [table for table in tables if table]


def is_own(hook: Any) -> bool:
    """Whether it is a tap's or a signal's, which only look."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(_OWN_MODULES)


@contextlib.contextmanager
def emptied(table: Hooks) -> Iterator[None]:
    hooks = dict(table)
    table.clear()
    try:
        yield
    finally:
        table.update(hooks)
