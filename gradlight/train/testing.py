"""The test stage: after training, or alone."""

import logging
import os
from pathlib import Path

import lightning.pytorch as pl
from lightning.pytorch.utilities.model_helpers import is_overridden

from gradlight.errors import UsageError
from gradlight.events.reader import Run
from gradlight.train._compat import log_at, logging_hyperparameters
from gradlight.train.folder import checkpoints
from gradlight.train.folder.owner import LAST, PREVIOUS
from gradlight.train.job import Job

log = logging.getLogger(__name__)


def check_testable(model: pl.LightningModule, data: pl.LightningDataModule | None) -> None:
    """Before training, which may take days."""
    if not is_overridden("test_step", model):
        raise UsageError(f"test=true needs a test_step, and {type(model).__name__} has none.")
    if not any(is_overridden("test_dataloader", each) for each in (model, data)):
        raise UsageError(f"test=true needs a test_dataloader, and {type(data or model).__name__} has none.")


def _best(job: Job, trainer: pl.Trainer) -> str | None:
    if job.config.train:
        named = checkpoints.best_of(each.state_dict() for each in trainer.checkpoint_callbacks)
    else:
        named = job.checkpoint.best if job.checkpoint else None
    if not named or "://" in named:
        return named or None
    # It may have been moved with the run's folder, or been replaced by a better one just before the run was killed.
    folder, ours = (job.folder / LAST).parent, (job.folder / LAST, job.folder / PREVIOUS)
    newer = sorted((path for path in folder.glob("*.ckpt") if path not in ours), key=os.path.getmtime)[-1:]
    found = next((str(path) for path in (folder / Path(named).name, Path(named), *newer) if path.exists()), None)
    if Path(found or "").name != Path(named).name and job.rank == 0:
        log.warning("gradlight: the best checkpoint, %s, is gone.", named)
    return found


def test(job: Job, trainer: pl.Trainer, model: pl.LightningModule, data: pl.LightningDataModule | None) -> None:
    if job.config.train:
        path = _best(job, trainer)
    else:
        assert job.checkpoint is not None
        path = (job.config.ckpt_path is None and _best(job, trainer)) or job.checkpoint.path
        # A point at an earlier step would replace all later ones of its curve, such as `epoch`.
        logged = Run(job.folder).curves("epoch").get("epoch") if job.rank == 0 else None
        log_at(trainer, max(job.checkpoint.step, int(logged[0][-1]) + 1 if logged else 0))
    path = trainer.strategy.broadcast(path) if job.config.train else path
    if path and not (job.checkpoint and path == job.checkpoint.path):
        checkpoints.read(path, job.config, verify=job.rank == 0, to_train=False)  # for its plain errors
    if job.rank == 0:
        print(f"\nTesting {path or 'the final weights'}", flush=True)
    with logging_hyperparameters(not job.config.train):
        trainer.test(model, datamodule=data, ckpt_path=path)
    if job.owner:
        job.owner.keep()
