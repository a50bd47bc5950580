"""Every private torch attribute that the engine and its clients use."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlight.engine.patching import replaced


def runs_step_hooks(optimizer: Optimizer) -> bool:
    """False for the many wrappers that skip `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and getattr(type(optimizer).step, "hooked", False)


def step_hook_count(optimizer: Optimizer) -> int:
    return len(vars(optimizer).get("_optimizer_step_pre_hooks", ()))


def loss_scale(scaler: torch.amp.GradScaler) -> Tensor | None:
    """The scale on its device, or None before the first backward. `get_scale` would wait for the device."""
    return scaler._scale


def has_unscaled(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> bool:
    """Whether the scale is out of this optimizer's gradients. A fused optimizer's never is before its step."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def forget_overflow(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
    """After the optimizer's step: keeps the scaler's next `update` from lowering the scale for its sake."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    for flag in state["found_inf_per_device"].values() if state else ():
        flag.zero_()


def share_overflow(
    scaler: torch.amp.GradScaler, device: torch.device, group: Any
) -> contextlib.AbstractContextManager[None]:
    """A context in which an overflow on one rank of the group counts on all, so that they skip together."""
    check = scaler._unscale_grads_

    def shared(*arguments: Any) -> dict[torch.device, Tensor]:
        found = torch.zeros((), dtype=torch.float32, device=device)
        for flag in check(*arguments).values():
            found += flag.to(device)
        torch.distributed.all_reduce(found, torch.distributed.ReduceOp.MAX, group)
        return {device: found}

    return replaced(scaler, "_unscale_grads_", shared)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In a few kernel launches, however many tensors there are."""
    if targets:
        torch._foreach_copy_(targets, sources)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of buffers, which includes those that are None."""
    return module._buffers
