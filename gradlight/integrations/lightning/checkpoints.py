"""Weights that are not finite never take a checkpoint's place."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
from fsspec.core import url_to_fs

from gradlight.engine.patching import wrapped_method
from gradlight.guard.guard import Guard

log = logging.getLogger(__name__)


@contextlib.contextmanager
def keeping_good_checkpoints(trainer: pl.Trainer, guard: Guard) -> Iterator[None]:
    """Such weights may still go to a new file, for study. But no file is overwritten or removed for their sake."""
    finite = True

    def save(original: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal finite
        system, path = url_to_fs(str(filepath))
        finite = guard.weights_are_finite()
        if finite or not trainer.strategy.broadcast(system.exists(path)):
            original(checkpoint, filepath, *args, **kwargs)
        elif trainer.is_global_zero:
            log.warning("gradlight: %s is left as it was, because the weights are no longer finite.", filepath)

    def remove(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if finite:
            original(*args, **kwargs)

    strategy = trainer.strategy
    with wrapped_method(strategy, "save_checkpoint", save), wrapped_method(strategy, "remove_checkpoint", remove):
        yield
