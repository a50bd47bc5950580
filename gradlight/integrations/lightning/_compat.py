"""Every private Lightning attribute that this layer uses."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities.core import rank_zero

if TYPE_CHECKING:
    Callback = pl.Callback
else:
    _logger = rank_zero.log
    import pytorch_lightning

    rank_zero.log = _logger  # that import takes over the logger of Lightning's messages, which users configure

    class Callback(pl.Callback, pytorch_lightning.Callback):
        """Lightning ships under two names, and each one's Trainer accepts only its own callbacks."""


LINK_CHECKPOINT = "_link_checkpoint"  # ModelCheckpoint's method for `save_last="link"`


def logger_step(trainer: pl.Trainer) -> int:
    """The x-axis of `self.log`. Unlike `global_step`, it moves once a batch however many optimizers step."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def accumulating(trainer: pl.Trainer) -> bool:
    """During a batch: whether the optimizer steps only after a later one."""
    return trainer.fit_loop._should_accumulate()


def collective_timeout(trainer: pl.Trainer) -> timedelta | None:
    return getattr(trainer.strategy, "_timeout", None)


def overrule_minimum_length(trainer: pl.Trainer) -> None:
    """`min_epochs` and `min_steps` would keep a run going in spite of `should_stop`."""
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def batch_index(trainer: pl.Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx


def skip_loading_data(trainer: pl.Trainer) -> None:
    """Asking a Trainer for its number of steps makes it set up its data loaders."""
    vars(trainer.fit_loop)["setup_data"] = lambda: None


def module_versions(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Each module's version, which `load_state_dict` reads."""
    return dict(getattr(state_dict, "_metadata", None) or {})


def versioned(items: Iterable[tuple[str, Any]], versions: dict[str, Any]) -> dict[str, Any]:
    """A state_dict with these `module_versions`."""
    state_dict = OrderedDict(items)
    vars(state_dict)["_metadata"] = versions
    return state_dict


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
