"""Where a Trainer's gradient statistics go."""

import contextlib
import logging
import os
import time
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loggers import Logger

from gradlight.guard.options import absolute
from gradlight.integrations.kinds import is_a
from gradlight.integrations.lightning._compat import logs_hyperparameters
from gradlight.integrations.trackers import Mlflow, Tracker, Wandb

log = logging.getLogger(__name__)


def event_folders(trainer: pl.Trainer, cwd: str) -> list[str]:
    """Each TensorBoard logger's folder or, with none, one that is announced. A relative path starts from `cwd`."""
    folders = [absolute(str(logger.log_dir), cwd) for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")]
    if folders or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return folders
    with contextlib.suppress(OSError):
        folders = [absolute(logger.log_dir, cwd) for logger in trainer.loggers if logger.log_dir][:1]
    if not folders:
        name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"
        folders = [absolute(f"{trainer.default_root_dir}/gradlight_logs/{name}", cwd)]
    log.warning("gradlight: there is no TensorBoard logger, so event files go to %s", folders[0])
    return folders


def logger_folder(trainer: pl.Trainer) -> str | None:
    return next(filter(None, (logger.log_dir for logger in trainer.loggers)), None)


def incident_folder(trainer: pl.Trainer, cwd: str) -> str:
    return absolute(f"{logger_folder(trainer) or trainer.default_root_dir}/incidents", cwd)


def other_loggers(trainer: pl.Trainer) -> list[Logger]:
    """The loggers that take scalars through `log_metrics`."""
    others = [logger for logger in trainer.loggers if not is_a(logger, "TensorBoardLogger", "DummyLogger")]
    return others if trainer.is_global_zero else []


def trackers_of(trainer: pl.Trainer) -> list[Tracker]:
    trackers: list[Tracker] = []
    loggers: list[Any] = other_loggers(trainer)
    for logger in loggers:
        with contextlib.suppress(Exception):  # one that cannot begin its run has said so at its first scalars
            if is_a(logger, "WandbLogger"):
                trackers.append(Wandb(logger.experiment))
            elif is_a(logger, "MLFlowLogger"):
                trackers.append(Mlflow(logger.experiment, logger.run_id))
    return trackers


def hyperparameters(trainer: pl.Trainer) -> dict[str, Any]:
    """What to show in the HParams tab, or nothing where Lightning fills that tab itself."""
    sources = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    if any(map(logs_hyperparameters, sources)):
        return {}
    facts = {
        "model": type(sources[0]).__name__,
        "precision": str(trainer.precision),
        "ranks": trainer.world_size,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "gradient_clip_val": trainer.gradient_clip_val,
        "batch_size": getattr(sources[1], "batch_size", None),
        **sources[0].hparams,
    }
    for optimizer in trainer.optimizers[:1]:
        facts |= {"optimizer": type(optimizer).__name__, "lr": getattr(optimizer, "defaults", {}).get("lr")}
    return {name: value for name, value in facts.items() if type(value) in (bool, int, float, str)}
