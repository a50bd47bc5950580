"""Taps on a module's outputs. They are tensor hooks, which leave the values and the graph as they are."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradlight.model._compat import (
    allow_for_a_hook,
    compiled_call,
    forward_hook_count,
    inside_transform,
    version,
    view_base,
)
from gradlight.model.hooks import AroundCompiledCall, ModuleHook
from gradlight.model.pytree import map_tensors, tensors_in
from gradlight.taps.compiled_tap import compiled_tap, tap_number
from gradlight.taps.listeners import Listener


class Owner(Listener, Protocol):
    """What a module's tap needs of `Taps`."""

    wants_outputs: bool
    run: Callable[..., Any]
    sink: Callable[[str, Tensor], None]
    unfinished: dict[str, "ModuleTap"]


class ModuleTap:
    """While the taps are armed, reports every tensor that the module returns, and then its gradient."""

    def __init__(self, name: str, module: nn.Module, taps: Owner) -> None:
        self._name, self._module, self._taps = name, module, taps
        self._leaves: dict[Tensor, RemovableHandle] = {}
        self._views: list[tuple[Tensor, int]] = []
        self._number = tap_number(name, explicit=False)
        allow_for_a_hook()
        hook = AroundCompiledCall if compiled_call(module) else ModuleHook
        self._forward_hook: ModuleHook | AroundCompiledCall | None = hook(module, self._after_forward)

    def set_resting(self, resting: bool) -> None:
        """Even an idle hook sends each call of the module down torch's slow path. Beside other hooks it stays, to keep
        its place among them, and it comes back ahead of those that were added meanwhile."""
        if not resting:
            self._forward_hook = self._forward_hook or ModuleHook(self._module, self._after_forward, prepend=True)
        elif isinstance(self._forward_hook, ModuleHook) and forward_hook_count(self._module) == 1:
            self._forward_hook.remove()
            self._forward_hook = None

    def _after_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if torch.compiler.is_compiling():
            if not torch.is_grad_enabled():
                return None
            return map_tensors(lambda t: compiled_tap(t, self._number) if t.requires_grad else t, output)
        if self._taps.armed:
            self._taps.run(self._report, (args, kwargs), output)
        return None

    def _report(self, inputs: Any, output: Any) -> None:
        targets = {}
        for tensor in (output,) if isinstance(output, Tensor) else dict.fromkeys(tensors_in(output)):
            if (is_transformed := inside_transform(tensor)) or self._taps.wants_outputs:
                self._taps.on_forward(self._name, False, tensor)
            if tensor.requires_grad and not is_transformed and torch.is_grad_enabled():
                target = tensor if view_base(tensor) is None else _target(tensor, inputs)
                targets[id(target)] = target
        for target in targets.values():
            self._hook(target)

    def _hook(self, tensor: Tensor) -> None:
        # Reading grad_fn also refreshes a view that was changed through an alias; without that,
        # register_hook crashes the process.
        if tensor.grad_fn is None:
            if tensor not in self._leaves:  # a leaf outlives the step, and keeps its hooks
                self._leaves[tensor] = tensor.register_hook(self._fire)
                self._taps.unfinished[self._name] = self
            return
        tensor.register_hook(self._fire)
        if view_base(tensor) is not None:
            witness = tensor.detach()  # shares the version counter
            if not witness.is_nested:
                witness.data = witness.new_empty(0)  # but keeps no memory alive
            self._views.append((witness, version(witness)))
            self._taps.unfinished[self._name] = self

    def _fire(self, grad: Tensor | None) -> None:
        if grad is not None and self._taps.armed and not inside_transform(grad):
            self._taps.run(self._taps.sink, self._name, grad)

    def finish(self) -> bool:
        """Ends a step. False if a hooked view was changed in place, which makes autograd bypass the hook."""
        intact = all(version(witness) == before for witness, before in self._views)
        for handle in self._leaves.values():
            handle.remove()
        self._leaves, self._views = {}, []
        return intact

    def remove(self) -> None:
        self.finish()
        if self._forward_hook:
            self._forward_hook.remove()
        del self._module  # a graph that is still alive holds this tap


def _target(output: Tensor, inputs: Any) -> Tensor:
    """The tensor to hook. A base keeps its hooks through in-place changes, where a view loses them.

    The base has the view's gradient if it has the same elements and the module itself made it, as with
    nn.Linear on 3-D input.
    """
    base = view_base(output)
    if (
        base is None
        or output.is_nested
        or base.grad_fn is None
        or (base.numel(), base.dtype) != (output.numel(), output.dtype)
    ):
        return output
    if any(stride == 0 and size > 1 for stride, size in zip(output.stride(), output.shape, strict=True)):
        return output
    borrowed = any(base is given or base is view_base(given) for given in tensors_in(inputs))
    return output if borrowed else base
