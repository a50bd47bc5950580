"""A tap inside code that torch.compile traces. It causes no graph break, and no graph of its own."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from gradlight.model._compat import run_while_tracing, traces_for_cuda_graphs
from gradlight.taps.listeners import listeners, report

log = logging.getLogger(__name__)

_numbered: list[tuple[str, bool]] = []
_OUTSIDE_CUDA_GRAPHS: dict[str, Any] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)


def tap_number(name: str, explicit: bool) -> Tensor:
    """Stands for the tap in compiled code, in this process only.

    torch.compile makes a graph for each value of a string, but one for all values of a tensor. So blocks that differ
    only in their taps' names share a graph.
    """
    if (name, explicit) not in _numbered:
        _numbered.append((name, explicit))
    with torch.inference_mode(False):
        return torch.tensor([_numbered.index((name, explicit))], device="cpu")


@torch.library.custom_op("gradlight::report", mutates_args=(), **_OUTSIDE_CUDA_GRAPHS)
def _report(grad: Tensor, number: Tensor | None, name: str) -> Tensor:
    """Python that a compiled backward calls. It returns 1 to multiply by, or the call would be dropped."""
    report(grad, *((name, True) if number is None else _numbered[int(number)]))
    return grad.new_ones(())


@_report.register_fake
def _(grad: Tensor, number: Tensor | None, name: str) -> Tensor:
    return grad.new_empty(())


class _CompiledTap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, number: Tensor | None, name: str) -> Tensor:
        ctx.save_for_backward(number)
        ctx.label = name
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * _report(grad.detach(), ctx.saved_tensors[0], ctx.label), None, None


@run_while_tracing
def _can_split() -> bool:
    """Whether this torch can keep the report out of a CUDA graph, which would replay without it."""
    if not _OUTSIDE_CUDA_GRAPHS:
        _say_too_old()
    return bool(_OUTSIDE_CUDA_GRAPHS)


@functools.cache
def _say_too_old() -> None:
    log.warning("gradlight: taps in code that is compiled into CUDA graphs need torch 2.8 or later, and are left out.")


def compiled_tap(x: Tensor, tap: Tensor | str) -> Tensor:
    """A copy of `x` whose gradient is reported, for a `tap_number` or an explicit tap's name.

    A call to Python splits a CUDA graph. So where those are used, the steps that nobody listens to get a graph with no
    tap in it, at the price of compiling twice.
    """
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x.clone()
    if traces_for_cuda_graphs() and not (any(listener.armed for listener in listeners) and _can_split()):
        return x.clone()
    tapped: Tensor = _CompiledTap.apply(x, *((None, tap) if isinstance(tap, str) else (tap, "")))
    return tapped
