"""Where a Trainer's gradient statistics go."""

import contextlib
import logging
import os
import time
import weakref
from typing import Any, ClassVar

import lightning.pytorch as pl
from lightning.pytorch.loggers import Logger

from gradlight.board.stock_tabs import findings_event
from gradlight.events.writer import EventWriter
from gradlight.integrations.lightning._compat import is_a, logs_hyperparameters

log = logging.getLogger(__name__)


def _event_folders(trainer: pl.Trainer) -> list[str]:
    """Each TensorBoard logger's folder or, with none, one that is announced."""
    folders = [str(logger.log_dir) for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")]
    if folders or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return folders
    with contextlib.suppress(OSError):
        folders = [os.fspath(logger.log_dir) for logger in trainer.loggers if logger.log_dir][:1]
    if not folders:
        name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"
        folders = [f"{trainer.default_root_dir}/gradlight_logs/{name}"]
    log.warning("gradlight: there is no TensorBoard logger, so event files go to %s", folders[0])
    return folders


class Events:
    """Rank 0's event files. A Trainer's callbacks share them, as TensorBoard may follow only the newest file."""

    _open: ClassVar["weakref.WeakKeyDictionary[pl.Trainer, Events]"] = weakref.WeakKeyDictionary()

    def __init__(self, folders: list[str]) -> None:
        self._writers, self._users = [EventWriter(folder) for folder in folders], 0
        self.conclude = False  # whether to end with the run's findings

    @classmethod
    def open(cls, trainer: pl.Trainer) -> "Events":
        events = cls._open.get(trainer)
        if events is None or not events._users:
            events = cls._open[trainer] = cls(_event_folders(trainer) if trainer.is_global_zero else [])
        events._users += 1
        return events

    def write(self, event: bytes) -> None:
        for writer in self._writers:
            writer.write(event)

    def close(self) -> None:
        self._users -= 1
        for writer in () if self._users else self._writers:
            writer.close(epilogue=findings_event if self.conclude else None)


def other_loggers(trainer: pl.Trainer) -> list[Logger]:
    """The loggers that take scalars through `log_metrics`."""
    others = [logger for logger in trainer.loggers if not is_a(logger, "TensorBoardLogger", "DummyLogger")]
    return others if trainer.is_global_zero else []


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
        facts |= {"optimizer": type(optimizer).__name__, "lr": optimizer.defaults.get("lr")}
    return {name: value for name, value in facts.items() if type(value) in (bool, int, float, str)}
