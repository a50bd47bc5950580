"""Every private attribute of another library that this layer uses."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BROADCAST_STATES, BROADCAST_IGNORES = "_sync_module_states", "params_and_buffers_to_ignore"  # a function, its argument


def graph_is_retained() -> bool:
    """Inside a backward pass: whether it runs with `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def store_of(group: Any) -> Any:
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def hide_from_ddp(root: nn.Module, names: list[str]) -> None:
    """Adds to what DDP leaves alone. In one place, DDP puts a dot before the name of a parameter of the root itself."""
    listed = {*getattr(root, "_ddp_params_and_buffers_to_ignore", ()), *names}
    listed.update(f".{name}" for name in names if "." not in name)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(root, sorted(listed))


def trainer_of(module: nn.Module) -> Any:
    """The Lightning Trainer that is running the module, or None."""
    trainer: Any = vars(module).get("_trainer")
    return trainer if hasattr(trainer, "strategy") and getattr(trainer.state, "status", None) == "running" else None
