"""Finds the hooks that a backward pass would call.

The graph does not show the hooks on intermediate tensors, `retain_grad`, or up to torch 2.9 the hooks on saved tensors.
So the methods that set them are wrapped during a measured update, and leave a note.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from gradlight.autograd.walk import leaf_of
from gradlight.loss_terms._compat import Hooks, Storage, current_unpack_hook, node_hooks, storage_of, tensor_hooks
from gradlight.model._compat import eager_only, in_backward
from gradlight.model.patching import wrapped

_TENSOR_HOOKS, _RETAINS = "gradlight tensor hooks", "gradlight retains grad"
_OWN_MODULES = ("gradlight.taps.", "gradlight.signals.", "gradlight.diff.", "gradlight.loss_terms.")

storages: set[Storage] = set()  # the ways in which this update's forward passes have saved their tensors


def notes_of(node: Node) -> dict[Any, Any]:
    return cast(dict[Any, Any], node.metadata)


def _note_hook(tensor: Tensor) -> None:
    if tensor.grad_fn is not None:
        table = tensor_hooks(tensor)
        notes_of(tensor.grad_fn).setdefault(_TENSOR_HOOKS, {})[id(table)] = table


def _note_retained(tensor: Tensor) -> None:
    if tensor.grad_fn is not None:
        notes_of(tensor.grad_fn)[_RETAINS] = True


def note_storage(block: saved_tensors_hooks | None = None) -> None:
    """Of the block that has just been entered, or else of the one that is open now."""
    if not in_backward():  # where a checkpoint's rerun sets hooks of its own
        storages.add(storage_of(block.unpack_hook if block else current_unpack_hook()))


def _followed_by(note: Callable[[Any], None], original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(owner, *args, **kwargs)
    note(owner)
    return result


@contextlib.contextmanager
def noting_hooks() -> Iterator[None]:
    with (
        wrapped(Tensor, "register_hook", functools.partial(_followed_by, _note_hook), eager_only),
        wrapped(Tensor, "retain_grad", functools.partial(_followed_by, _note_retained), eager_only),
        wrapped(saved_tensors_hooks, "__enter__", functools.partial(_followed_by, note_storage), eager_only),
    ):
        yield
    if not hasattr(Tensor.retain_grad, "__wrapped__"):  # no other monitor is measuring
        storages.clear()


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
