"""Explicit taps: a point in the forward pass whose gradient is reported to whoever is listening."""

from typing import Any

import torch
from torch import Tensor, nn

from gradlight.model._compat import run_while_tracing
from gradlight.taps.compiled_tap import compiled_tap, tap_number
from gradlight.taps.listeners import listeners, report


class TapFunction(torch.autograd.Function):
    """Forward copies, so that the result can be changed in place. Backward reports. Nothing is saved."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, name: str) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.label = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        report(grad, ctx.label, True)
        return grad, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent


@run_while_tracing
def _note_compiled(name: str) -> bool:
    """Compiled code does not call the listeners in forward, so they learn of its taps while it is traced."""
    for listener in tuple(listeners):
        listener.on_forward(name, True, None)
    return True


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"a tap's name must be a non-empty string, but got {name!r}.")


def tap(x: Tensor, name: str) -> Tensor:
    """Returns a copy of `x`, and reports the gradient that passes through that copy under `name`.

    `record` and `GradientMonitor` receive the report. The graph is the same whether or not one listens.

    A tap on a module makes no copy, and covers every tensor in the output. If the module returns its own input, the
    gradient includes that tensor's other uses. A tap that cannot be right, as under `vmap`, warns once and reports
    nothing. An explicit tap with a tapped module's name is reported as `NAME:tap`. Copies and pickles of a watched
    model have no module taps.

    Taps cause no graph break. Inside compiled code a tap copies its tensor, so rounding may change. Code with CUDA
    graphs is compiled twice, with taps and without, which needs torch 2.8. Before torch 2.9, each new watch compiles
    again.
    """
    _check_name(name)
    if not isinstance(x, Tensor):
        raise TypeError(f"tap {name!r} takes a tensor, but got {type(x).__name__}.")
    if torch.compiler.is_compiling():
        _note_compiled(name)
        return compiled_tap(x, name)
    for listener in tuple(listeners):
        listener.on_forward(name, True, x)
    return TapFunction.apply(x, name) if x.requires_grad and torch.is_grad_enabled() else x.clone()


class Tap(nn.Module):
    """`tap` as a module, for use in `nn.Sequential`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        _check_name(name)
        self.name = name

    def __setattr__(self, attribute: str, value: Any) -> None:
        super().__setattr__(attribute, value)
        if attribute == "name":
            self._number = tap_number(value, explicit=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call,unused-ignore]
        self._number = tap_number(self.name, explicit=True)  # another process has other numbers

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and isinstance(x, Tensor):
            return compiled_tap(x, self._number)
        return tap(x, self.name)

    def extra_repr(self) -> str:
        return repr(self.name)
