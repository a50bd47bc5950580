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
    made = optimizer(parameters)
    if scheduler is None:
        return made
    return {"optimizer": made, "lr_scheduler": {"scheduler": scheduler(made), "interval": "step"}}
