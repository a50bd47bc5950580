"""Every private torch or Lightning attribute that this layer uses."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities.core import rank_zero
from torch import Tensor

if TYPE_CHECKING:
    Callback = pl.Callback
else:
    _logger = rank_zero.log
    import pytorch_lightning

    rank_zero.log = _logger  # that import takes over the logger of Lightning's messages, which users configure

    class Callback(pl.Callback, pytorch_lightning.Callback):
        """Lightning ships under two names, and each one's Trainer accepts only its own callbacks."""


def is_a(value: object, *class_names: str) -> bool:
    """isinstance by name, which holds for both of Lightning's packages."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def logger_step(trainer: pl.Trainer) -> int:
    """The x-axis of `self.log`. Unlike `global_step`, it moves once a batch however many optimizers step."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def accumulating(trainer: pl.Trainer) -> bool:
    """During a batch: whether the optimizer steps only after a later one."""
    return trainer.fit_loop._should_accumulate()


def collective_timeout(trainer: pl.Trainer) -> timedelta | None:
    return getattr(trainer.strategy, "_timeout", None)


def loss_scale(scaler: torch.amp.GradScaler) -> Tensor | None:
    """The scale on its device, or None before the first backward. `get_scale` would wait for the device."""
    return scaler._scale


def has_unscaled(scaler: torch.amp.GradScaler, optimizer: Any) -> bool:
    """Whether the scale is out of this optimizer's gradients. A fused optimizer's never is before its step."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def share_overflow(scaler: torch.amp.GradScaler, device: torch.device, group: Any) -> Any:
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


def logs_hyperparameters(source: Any) -> bool:
    return source is not None and bool(source._log_hyperparams and source.hparams)


def attached_trainer(module: pl.LightningModule) -> pl.Trainer | None:
    return vars(module).get("_trainer")


def note_trainer(module: pl.LightningModule, trainer: pl.Trainer | None) -> None:
    module._trainer = trainer


def forks(strategy: DDPStrategy) -> bool:
    """Whether the ranks are children of the process that called the Trainer, as in a notebook."""
    return strategy._start_method != "popen"


def use_ddp_group(strategy: DDPStrategy, group: Any) -> None:
    strategy._ddp_kwargs["process_group"] = group


@contextlib.contextmanager
def replaced(target: object, name: str, value: object) -> Iterator[None]:
    """Shadows a method of one object for a while, where Lightning offers no hook."""
    own = vars(target)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
