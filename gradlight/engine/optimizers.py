"""What Lightning's hooks do not tell about an optimizer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def before_update(optimizer: Optimizer, callback: Callable[[Optimizer], None]) -> RemovableHandle:
    """Calls back when the optimizer is about to use its gradients: after backward, and after clipping."""

    def hook(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        positional = len(args) > 1 and callable(args[1])  # the first is the optimizer
        closure = args[1] if positional else kwargs.get("closure")
        if closure is None:
            callback(optimizer)
            return None

        # Without a scaler, Lightning runs forward, backward and clipping inside the step's closure.
        def then_call_back() -> Any:
            loss = closure()
            callback(optimizer)
            return loss

        if positional:
            return (args[0], then_call_back, *args[2:]), kwargs
        return args, {**kwargs, "closure": then_call_back}

    return optimizer.register_step_pre_hook(hook)
