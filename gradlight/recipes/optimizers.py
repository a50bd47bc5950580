"""How the recipes take an optimizer and a scheduler from the config."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]
MakeScheduler = Callable[[Optimizer], LRScheduler]


def configure(parameters: Iterable[nn.Parameter], optimizer: MakeOptimizer, scheduler: MakeScheduler | None) -> Any:
    """What `configure_optimizers` returns. The scheduler moves at every step."""
    try:
        made = optimizer(parameters)
        schedule = None if scheduler is None else {"scheduler": scheduler(made), "interval": "step"}
    except (TypeError, ValueError) as error:
        raise ValueError(f"the optimizer or its scheduler refused an option: {error}") from error
    return {"optimizer": made, "lr_scheduler": schedule} if schedule else made
