"""Built-in rules for `gl.rewrite` and `gl.GradientRules`. Their attributes are read at backward time."""

import math
import numbers
from typing import Any, TypeGuard

import torch
from torch import Tensor

__all__ = ["Clip", "Replace", "Reverse", "Scale", "Stop"]


class _Rule:
    def __init__(self, **options: Any) -> None:
        self._initial = options

    def state_dict(self) -> dict[str, Any]:
        """The attributes that code has changed. After a resume, the others are as the new run gives them."""
        now = {name: getattr(self, name) for name in self._initial}
        changed = {
            name: value for name, value in now.items() if value is not self._initial[name] or torch.is_tensor(value)
        }
        return {
            name: value if torch.is_tensor(value) or type(value) is int else float(value)
            for name, value in changed.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Like a module's, it fills a tensor in place, which so keeps its device and whoever else holds it."""
        for name, saved in state.items():
            own = getattr(self, name, None)
            if _alike(own, saved):
                own.detach().copy_(saved)
            else:
                setattr(self, name, saved)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._initial)})"


def _alike(own: Any, saved: Any) -> TypeGuard[Tensor]:
    tensors = isinstance(own, Tensor) and isinstance(saved, Tensor)
    return tensors and (own.shape, own.dtype) == (saved.shape, saved.dtype) and own.is_contiguous()


def _beside(grad: Tensor, value: float | Tensor) -> float | Tensor:
    """A checkpoint is loaded on the CPU, and a rule is no module that would follow the model to its device."""
    return value.to(grad.device, non_blocking=not grad.is_cpu) if isinstance(value, Tensor) else value


def _check_number(rule: _Rule, name: str, value: Any) -> None:
    if not isinstance(value, Tensor) and (not isinstance(value, numbers.Real) or not math.isfinite(value)):
        raise ValueError(f"{type(rule).__name__}'s {name} must be a finite number, but got {value!r}.")


class Scale(_Rule):
    """Multiplies the gradient by `factor`."""

    def __init__(self, factor: float | Tensor) -> None:
        super().__init__(factor=factor)
        _check_number(self, "factor", factor)
        self.factor = factor

    def __call__(self, grad: Tensor) -> Tensor:
        return grad * _beside(grad, self.factor)


class Reverse(Scale):
    """Multiplies the gradient by `-factor`, as in domain-adversarial training."""

    def __init__(self, factor: float | Tensor = 1.0) -> None:
        super().__init__(factor)

    def __call__(self, grad: Tensor) -> Tensor:
        return grad * -_beside(grad, self.factor)


class Stop(_Rule):
    """Gives zeros, even for NaN. Unlike `detach`, it leaves what came before in the graph, as DDP expects."""

    def __init__(self) -> None:
        super().__init__()

    def __call__(self, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)


class Clip(_Rule):
    """Shrinks each sample's gradient to a norm of at most `max_norm`, so the layout does not change the result.

    A non-finite gradient stays non-finite, so that a scaler or a guard still sees it.
    """

    def __init__(self, max_norm: float, batch_dim: int = 0) -> None:
        super().__init__(max_norm=max_norm, batch_dim=batch_dim)
        _check_number(self, "max_norm", max_norm)
        if max_norm <= 0 or type(batch_dim) is not int:
            raise ValueError(f"Clip needs a positive max_norm and an integer batch_dim, not {max_norm}, {batch_dim!r}.")
        self.max_norm, self.batch_dim = max_norm, batch_dim

    def __call__(self, grad: Tensor) -> Tensor:
        if not -grad.ndim <= self.batch_dim < grad.ndim:
            raise ValueError(f"{self!r} got a gradient of shape {tuple(grad.shape)}, which has no such dimension.")
        if not grad.numel():
            return grad
        samples = grad.unsqueeze(-1)  # leaves a dimension to reduce even when each sample is one number
        others = [dim for dim in range(samples.ndim) if dim != self.batch_dim % grad.ndim]
        max_norm: Any = _beside(grad, self.max_norm)
        # Norms are taken in units of the largest value, because squares of 1e20 overflow.
        unit = samples.detach().abs().amax(others, keepdim=True).clamp(min=max_norm)
        norms = torch.linalg.vector_norm(samples / unit, dim=others, keepdim=True)
        limit: Tensor = max_norm / unit
        return (samples * (limit / torch.maximum(norms, limit))).squeeze(-1)


class Replace(_Rule):
    """Ignores the incoming gradient and gives `value`. Set `rule.value` before each backward, which uses it up.

    The loss must still depend on the result, or backward never reaches it.
    """

    def __init__(self) -> None:
        super().__init__(value=None)
        self.value: Tensor | None = None
        self._used = False

    def __repr__(self) -> str:
        return "Replace()"

    def __call__(self, grad: Tensor) -> Tensor:
        if self.value is None:
            why = "was used up already; one value cannot serve several forwards, so give each its own Replace"
            raise RuntimeError(
                f"Replace has no value. It {why if self._used else 'was never set'}. Set rule.value before each "
                "backward."
            )
        if not isinstance(self.value, Tensor) or self.value.shape != grad.shape:
            found = f"has shape {tuple(self.value.shape)}" if isinstance(self.value, Tensor) else "is not a tensor"
            raise ValueError(f"Replace's value {found}, but the gradient has shape {tuple(grad.shape)}.")
        value, self.value, self._used = self.value, None, True
        return value.to(grad, copy=True)
