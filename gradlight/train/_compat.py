"""Every private attribute of another library that the commands use."""

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl as ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigSource

from gradlight.model.patching import replaced

if TYPE_CHECKING:  # a process that only starts ranks never pays for importing Lightning
    import lightning.pytorch as pl
    from lightning.pytorch.loggers import TensorBoardLogger


def logging_hyperparameters(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """Whether `fit` and `test` log them. Lightning 2.5 has no option for it."""
    from lightning.pytorch.trainer import trainer

    return contextlib.nullcontext() if wanted else replaced(trainer, "_log_hyperparams", lambda _: None)


def allow_lazy_help() -> None:
    """From Python 3.14, argparse rejects the lazy help text of Hydra's parser."""
    if sys.version_info >= (3, 14):
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]


def file_source() -> type:
    """The class that reads Hydra's files. Importing it would give another, as Hydra loads its plugins anew."""
    Plugins.instance()
    return SourcesRegistry.instance().resolve("file")


def file_of(source: ConfigSource, config_path: str) -> Path:
    return Path(source.path, source._normalize_file_name(config_path)).resolve()


def header_of(text: str) -> dict[str, str | None]:
    return ConfigSource._get_header_dict(text)


def train_loaders(trainer: "pl.Trainer") -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def batches_done(trainer: "pl.Trainer") -> int:
    """In this epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def load_late_states(trainer: "pl.Trainer") -> bool:
    """Lightning leaves the loaders' states out if the module asked for its number of steps. Says whether it had."""
    loop = trainer.fit_loop
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    if states and loop._combined_loader is not None and batches_done(trainer):
        loop._combined_loader._load_state_dicts(states)
        return True
    return False


def log_at(trainer: "pl.Trainer", step: int) -> None:
    """For a Trainer that has not trained, and would log a test at step 0."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def end_restart(trainer: "pl.Trainer") -> None:
    """Once the first batch has begun. Otherwise Lightning leaves out this epoch's step of ReduceLROnPlateau."""
    trainer.fit_loop._restarting = False


def use_summary_writer(logger: "TensorBoardLogger", make: Callable[..., Any]) -> None:
    logger._experiment = make(log_dir=logger.log_dir, **logger._kwargs)


def settle_resumed_loop(trainer: "pl.Trainer") -> None:
    """In `on_train_start`: makes the first batch begin a step, at the next place on the x-axis."""
    loop, epochs = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_progress.total
    batches = loop.batch_progress
    if not loop.restarted_on_train_batch_end:
        if epochs.completed >= epochs.ready:  # saved as `fit` ended, and Lightning would count its validation again
            loop.restarting = False
    elif batches.is_last_batch:
        # Lightning would enter the next epoch without counting it or calling its hooks, and then misread the
        # checkpoints that follow.
        batches.increment_completed()
        loop._batches_that_stepped += 1
        loop.restarting = False
        loop.reset_restart_stage()
        trainer.fit_loop.reset_restart_stage()
    elif batches.current.ready % trainer.accumulate_grad_batches:
        # Lightning ends a step by counting batches, and this count is from another accumulation.
        for count in (batches.current, batches.total):
            count.increment_by(-count.ready % trainer.accumulate_grad_batches)
