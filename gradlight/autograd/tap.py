"""Explicit taps: a point in the forward pass whose gradient is reported to whoever is listening."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gradlight.autograd._compat import run_while_tracing


class Listener(Protocol):
    """`explicit` tells `gl.tap` from a tap on a module, as the two may have the same name."""

    armed: bool

    def on_forward(self, name: str, explicit: bool, output: Tensor | None) -> None:
        """A tap ran in a forward pass. There is no output while torch.compile traces it."""

    def on_gradient(self, name: str, explicit: bool, grad: Tensor) -> None:
        """A gradient passed a tap."""


# Shared by all threads, because CUDA runs backward, and so a checkpoint's second forward, on its own.
listeners: list[Listener] = []


def _report(grad: Tensor, name: str, explicit: bool) -> None:
    for listener in tuple(listeners):
        listener.on_gradient(name, explicit, grad)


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
        _report(grad, ctx.label, True)
        return grad, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent


@torch.library.custom_op("gradlight::report", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _report_op(grad: Tensor, name: str, explicit: bool) -> Tensor:
    """Python that a compiled backward calls. It returns 1 to multiply by, or the call would be dropped."""
    _report(grad, name, explicit)
    return grad.new_ones(())


@_report_op.register_fake
def _(grad: Tensor, name: str, explicit: bool) -> Tensor:
    return grad.new_empty(())


class CompiledTap(torch.autograd.Function):
    """A tap that torch.compile can trace with no graph break."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, explicit: bool) -> Tensor:
        ctx.label, ctx.explicit = name, explicit
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * _report_op(grad.detach(), ctx.label, ctx.explicit), None, None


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
    """
    _check_name(name)
    if not isinstance(x, Tensor):
        raise TypeError(f"tap {name!r} takes a tensor, but got {type(x).__name__}.")
    differentiable = x.requires_grad and torch.is_grad_enabled()
    if torch.compiler.is_compiling():
        _note_compiled(name)
        return CompiledTap.apply(x, name, True) if differentiable else x.clone()
    for listener in tuple(listeners):
        listener.on_forward(name, True, x)
    return TapFunction.apply(x, name) if differentiable else x.clone()


class Tap(nn.Module):
    """`tap` as a module, for use in `nn.Sequential`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        _check_name(name)
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return tap(x, self.name)

    def extra_repr(self) -> str:
        return repr(self.name)
