"""Every private torch attribute that the measuring of loss terms uses."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import Node

Hooks = dict[int, Callable[..., Any]]  # torch's own table, so a change to it takes effect
Storage = Literal["kept", "recomputed", "unknown"]


def tensor_hooks(tensor: Tensor) -> Hooks:
    return tensor._backward_hooks or {}


def node_hooks(node: Node) -> Iterator[Hooks]:
    """torch does not list a node's hooks, but the handle of a new one leads to the table that holds them all."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            table = handle.hooks_dict_ref()
        yield table or {}


def unwrapped_node(node: Node) -> Node:
    """An in-place operation on a view hides its node inside a CopySlices, which older releases cannot open."""
    return getattr(node, "_wrapped_node", None) or node


def ddp_of(node: Any) -> Any:
    """The wrapper whose outputs this node passes on, or None if it is another kind of node."""
    return node.ddp_weakref() if type(node).__name__ == "_DDPSinkBackward" else None


def current_unpack_hook() -> Callable[..., Any] | None:
    """That of the innermost `saved_tensors_hooks` block."""
    if top := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return hooks[1] if (hooks := top(False)) else None
    try:  # Before torch 2.8, a block shows only in that hooks cannot be forbidden inside it.
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        return lambda _: None


def storage_of(unpack_hook: Callable[..., Any] | None) -> Storage:
    """How a saved tensor with this hook comes back in backward."""
    origin = getattr(unpack_hook, "__module__", None), getattr(unpack_hook, "__name__", None)
    if unpack_hook is None or origin == ("torch.autograd.graph", "unpack_from_cpu"):
        return "kept"
    if origin != ("torch.utils.checkpoint", "unpack_hook"):
        return "unknown"
    # A selective checkpoint has a context that hands out each cached result only once.
    recompute = getattr(_closure(unpack_hook).get("frame"), "recompute_fn", None)
    plain = isinstance(_closure(recompute).get("recompute_context"), contextlib.nullcontext)
    return "recomputed" if plain else "unknown"


def _closure(function: Any) -> dict[str, Any]:
    """The variables that a nested function shares with the one that made it."""
    found = {}
    if inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it was never assigned
                found[name] = cell.cell_contents
    return found
