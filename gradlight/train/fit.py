"""One rank's part of `gradlight train`."""

import shlex
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import tensorboard_data_server
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from omegaconf import OmegaConf

from gradlight.errors import STOPPED, ConfigError, UsageError
from gradlight.events import writer
from gradlight.events.metrics import last_value, nearest
from gradlight.events.reader import Run
from gradlight.integrations.lightning.guard import GradientGuard
from gradlight.integrations.lightning.monitor import GradientMonitor
from gradlight.model.names import Pattern
from gradlight.monitor.afterwards import Afterwards
from gradlight.reports.terminal import show_if_any
from gradlight.train._compat import logging_hyperparameters, use_summary_writer
from gradlight.train.config import build
from gradlight.train.folder import checkpoints
from gradlight.train.folder.loading import loading
from gradlight.train.folder.logger import PatientSummaryWriter
from gradlight.train.folder.owner import LAST, RunFolder
from gradlight.train.folder.resuming import Resume
from gradlight.train.folder.saving import LastCheckpoint
from gradlight.train.job import Job
from gradlight.train.launch.stopping import Stopped, requeue
from gradlight.train.loaders import ResumableLoaders
from gradlight.train.loggers import TRACKERS, Loggers
from gradlight.train.seeding import BatchSeeds
from gradlight.train.testing import check_testable, test


class CompileLayers(pl.Callback):
    """Compiles the module's top-level layers in place, which leaves logging and communication in eager code."""

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for _, layer in Pattern("*").modules(pl_module):
            layer.compile()


def fit(job: Job) -> int:
    config = job.config
    build.quiet_lightning()
    is_own = job.checkpoint is not None and Path(job.checkpoint.path) == job.folder / LAST
    resume = [Resume(job.checkpoint, config, is_own)] if job.checkpoint and config.train else []
    model, data = build.model_and_data(config)
    if config.test:
        check_testable(model, data)
    callbacks, loggers = [*resume, *_callbacks(job)], Loggers(job)
    trainer = build.trainer(
        job, callbacks, logger=loggers.all, enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks)
    )
    # After Lightning's own callbacks, to see whether one of them, such as that of max_time, ends the run.
    trainer.callbacks.append(saver := LastCheckpoint(job))  # type: ignore[attr-defined]
    if job.owner:
        _open_logs(job.owner, trainer, loggers)
        for each in resume:
            each.announce()
    afterwards = Afterwards()
    try:
        with loading(trainer, config.trust_checkpoint), logging_hyperparameters(not loggers.continued):
            if config.train:
                path = job.checkpoint.path if job.checkpoint else None
                trainer.fit(model, datamodule=data, ckpt_path=path)
                saver.check()
            reason = next((each.stop_reason for each in callbacks if isinstance(each, GradientGuard)), None)
            has_found = any(each.stop_reason for each in callbacks if isinstance(each, GradientMonitor))
            if config.test and not (reason or has_found):
                test(job, trainer, model, data)
    except Stopped as stop:
        saver.check()
        if job.rank == 0:
            _say_stopped(job, stop, trainer.global_step)
        return stop.status
    afterwards.close(run=True)
    if job.rank == 0:
        _conclude(job, watched=any(isinstance(each, GradientMonitor) for each in callbacks))
    if reason:
        raise UsageError(reason)
    if has_found:
        return STOPPED
    if job.rank == 0 and config.optimized_metric and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        _say_result(job.folder, config.optimized_metric)
    return 0


def _callbacks(job: Job) -> list[Any]:
    config = job.config
    loaders = ResumableLoaders(config.seed)
    callbacks = [BatchSeeds(config.seed, loaders.are_all_seeded), loaders, *build.rules(config)]
    callbacks += [build.instantiate(entry, key) for key, entry in build.entries(config, "callbacks")]
    for each in callbacks:
        if isinstance(each, GradientGuard):
            each._config = OmegaConf.to_yaml(config)  # for `gradlight replay`, whatever the folder holds by then
        if isinstance(each, ModelCheckpoint) and each.dirpath is None:  # or it would follow a logger's next version
            each.dirpath = str((job.folder / LAST).parent.resolve())
    if config.compile:
        callbacks.append(CompileLayers())
    if config.trainer.enable_progress_bar and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(TQDMProgressBar())
    return callbacks


def _open_logs(owner: RunFolder, trainer: pl.Trainer, loggers: Loggers) -> None:
    in_files = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger | CSVLogger)]
    owner.claim([Path(logger.log_dir).absolute() for logger in in_files if "://" not in logger.log_dir])
    for logger in in_files:
        if isinstance(logger, TensorBoardLogger):
            use_summary_writer(logger, PatientSummaryWriter)
    if not trainer.fast_dev_run and (runs := loggers.open()):  # type: ignore[attr-defined]
        owner.records[TRACKERS] = runs


def _say_stopped(job: Job, stop: Stopped, step: int) -> None:
    last = job.folder / LAST
    advice = f" To go on, add {checkpoints.override(last)}" if last.exists() else ""
    print(f"\nStopped by {stop} after step {step}.{advice}", flush=True)
    if stop.name == "SIGUSR1":
        requeue()


def _conclude(job: Job, watched: bool) -> None:
    if job.config.train:
        show_if_any(job.folder)
        if not watched:
            print("\nNo monitor ran, so nothing was checked. `callbacks=[default,...]` has one.")
    # Without its fast loader, TensorBoard follows only one of a folder's growing files unless told otherwise.
    flags = "" if tensorboard_data_server.server_binary() else " --reload_multifile=true"
    print(f"\nRun folder: {job.folder}\nSee it with: tensorboard --logdir {shlex.quote(str(job.folder))}{flags}")


def _say_result(folder: Path, metric: str) -> None:
    writer.flush_all()
    if (value := last_value(run := Run.find(folder), metric)) is None:
        raise ConfigError(
            f"optimized_metric={metric} was never logged. {nearest(metric, run.tags())}", "optimized_metric"
        )
    print(f"{metric}: {value:.6g}", flush=True)
