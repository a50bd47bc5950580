"""Quantisation-aware training: the default model with 4-bit weights and activations in its MLPs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import gradlight as gl
from gradlight.recipes.language_model import LanguageModel
from gradlight.recipes.transformer import Block

LEVELS = 7  # on each side of zero
SPREAD = 4.0  # the range, in root mean squares


def _on_grid(x: Tensor, limit: Tensor) -> Tensor:
    step = limit.clamp(min=1e-8) / LEVELS
    return ((x / step).round().clamp(-LEVELS, LEVELS) * step).to(x.dtype)


class QuantizeActivation(torch.autograd.Function):
    """Rounds within a running range that is kept in `state`. The gradient passes only inside that range."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, state: gl.State) -> Tensor:
        if state.training:
            state.updates += 1
            seen = SPREAD * x.to(state.limit.dtype).square().mean().sqrt()
            state.limit = state.limit.lerp(seen, max(1 / state.updates, 0.05))
        ctx.save_for_backward(x.abs() <= state.limit)
        return _on_grid(x, state.limit)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (inside,) = ctx.saved_tensors
        return grad * inside, None


class QuantizedLinear(nn.Linear):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.range = gl.State(limit=torch.tensor(1.0), updates=0)

    def forward(self, x: Tensor) -> Tensor:
        # Rounding has no gradient, so without the estimator these weights would never learn.
        weight = gl.straight_through(lambda w: _on_grid(w, w.abs().amax(1, keepdim=True)), self.weight)
        return functional.linear(QuantizeActivation.apply(x, self.range), weight, self.bias)


class QuantizedLanguageModel(LanguageModel):
    def block(self) -> nn.Module:
        return Block(self.width, self.heads, linear=QuantizedLinear)
