"""Operations whose backward is not the derivative of their forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradlight.autograd.units import current_scale

Rule = Callable[[Tensor], Tensor]


class _TraceableRewrite(torch.autograd.Function):
    """Forward copies, so that the result can be changed in place. Backward applies the rule in true units."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, rule: Rule, scale: float | Tensor | None) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.rule, ctx.scale = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Always a copy: the rule may work in place, and other nodes may hold the same gradient.
        true = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=ctx.scale is None)
        result = ctx.rule(true if ctx.scale is None else true / ctx.scale)
        if not isinstance(result, Tensor) or result.shape != grad.shape:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise ValueError(f"{ctx.rule!r} must return a tensor of shape {tuple(grad.shape)}, not {found}.")
        result = result.to(true)
        return (result if ctx.scale is None else result * ctx.scale).to(grad.dtype), None, None


class RewriteFunction(_TraceableRewrite):
    """Adds forward-mode differentiation, which torch.compile cannot trace. Rules do not apply to it."""

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return tangent


def rewrite(x: Tensor, rule: Rule) -> Tensor:
    """Returns a copy of `x`. In backward, the gradient of `x` is `rule(grad)`.

    The rule is called at backward time, so it can use values that exist only after forward. It gets the gradient
    in float32 or wider, divided by the `gradient_scale` of this forward.

    It works with checkpointing and double backward, whose second pass goes through the rule again. A rule with no state
    also works under `torch.func` and `torch.compile(fullgraph=True)`.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"rewrite takes a tensor, but got {type(x).__name__}.")
    check_rule(rule)
    function = _TraceableRewrite if torch.compiler.is_compiling() else RewriteFunction
    return function.apply(x, rule, current_scale())  # type: ignore[no-any-return]


def check_rule(rule: object) -> None:
    if isinstance(rule, type):
        raise TypeError(f"a rule must be an instance, such as {rule.__name__}(...), and not the class.")
    if not callable(rule):
        raise TypeError(f"a rule must be a function from gradient to gradient, but got {rule!r}.")


class _TraceableStraightThrough(torch.autograd.Function):
    """Has the second input's value, and gives its gradient to the first."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing is saved."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class StraightThroughFunction(_TraceableStraightThrough):
    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return tangent


def straight_through(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Returns exactly `fn(x)`, with the gradient of the identity. An integer or boolean result gets x's dtype."""
    if not callable(fn) or not isinstance(x, Tensor):
        raise TypeError("straight_through takes a function, and then a tensor.")
    value = fn(x.detach().clone())  # it may work in place
    if not isinstance(value, Tensor) or value.shape != x.shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"straight_through's function must keep the shape {tuple(x.shape)}, but gave {found}.")
    value = value.detach() if value.is_floating_point() or value.is_complex() else value.to(x.dtype)
    function = _TraceableStraightThrough if torch.compiler.is_compiling() else StraightThroughFunction
    return function.apply(x, value)  # type: ignore[no-any-return]
