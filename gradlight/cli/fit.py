"""One rank's part of `gradlight train`."""

import shlex
from typing import Any

import lightning.pytorch as pl
import numpy as np
import tensorboard_data_server
import torch
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, TQDMProgressBar
from omegaconf import OmegaConf

from gradlight.autograd.names import Pattern
from gradlight.cli import build, report
from gradlight.cli.errors import UsageError
from gradlight.cli.folder import CONFIG, LAST
from gradlight.cli.job import Job
from gradlight.cli.stopping import LastCheckpoint, Stopped
from gradlight.integrations.lightning.guard import GradientGuard


class BatchSeeds(pl.Callback):
    """Seeds torch for each batch and rank, so that dropout differs between ranks and survives a resume."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        place = [self._seed, trainer.global_rank, trainer.global_step, batch_idx % trainer.accumulate_grad_batches]
        if not pl_module.automatic_optimization:  # several batches may share a step
            place.append(batch_idx)
        torch.manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))


class CompileLayers(pl.Callback):
    """Compiles the module's top-level layers in place, which leaves logging and communication in eager code."""

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for _, layer in Pattern("*").modules(pl_module):
            layer.compile()


def fit(job: Job) -> int:
    config = job.config
    build.quiet_lightning()
    model, data = build.model_and_data(config)
    callbacks = [BatchSeeds(config.seed), *build.rules(config), *build.group(config, "callbacks")]
    for callback in (each for each in callbacks if isinstance(each, GradientGuard)):
        callback._config = OmegaConf.to_yaml(config, resolve=True)
    if config.compile:
        callbacks.append(CompileLayers())
    if config.trainer.enable_progress_bar and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(TQDMProgressBar())
    trainer = build.trainer(
        job,
        [*callbacks, LastCheckpoint(job.folder / LAST, config.checkpoint_every_n_steps)],
        logger=build.group(config, "logger"),
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
    )
    if job.checkpoint:
        _check_readable(job.checkpoint)
    if job.rank == 0:
        OmegaConf.save(config, job.folder / CONFIG)
        if job.checkpoint:
            print(f"Going on from {job.checkpoint}")
    try:
        trainer.fit(model, datamodule=data, ckpt_path=job.checkpoint)
    except Stopped as stop:
        if job.rank == 0:
            resume = shlex.quote(f"ckpt_path='{job.folder / LAST}'")
            print(f"\nStopped by {stop} after step {trainer.global_step}. To go on, add {resume}")
        return stop.status
    if job.rank == 0:
        _conclude(job)
    for guard in callbacks:
        if isinstance(guard, GradientGuard) and guard.stop_reason:
            raise UsageError(guard.stop_reason)
    return 0


def _check_readable(path: str) -> None:
    """Lightning reads the checkpoint late, and a damaged one ends in a long trace there."""
    if "://" in path:
        return
    try:
        complete = {"state_dict", "optimizer_states"} <= torch.load(path, "meta", weights_only=True).keys()
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise UsageError(f"{path} is not a checkpoint that loads safely: {str(error).splitlines()[0]}") from error
    if not complete:
        raise UsageError(f"{path} lacks the weights or the optimizer's state, so training cannot resume from it.")


def _conclude(job: Job) -> None:
    report.show_if_any(job.folder)
    # Without its fast loader, TensorBoard follows only one of a folder's growing files unless told otherwise.
    flags = "" if tensorboard_data_server.server_binary() else " --reload_multifile=true"
    print(f"\nRun folder: {job.folder}\nSee it with: tensorboard --logdir {shlex.quote(str(job.folder))}{flags}")
