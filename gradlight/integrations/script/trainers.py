"""Gives a Trainer that the script made those of gradlight's callbacks that it lacks, while it trains."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gradlight.integrations.kinds import Unsupported, is_a
from gradlight.integrations.script.request import Request, say

HAS_ITS_OWN = "the script uses gradlight itself, so its own options and folder apply."


@contextlib.contextmanager
def under_lightning(trainer: Any, request: Request) -> Iterator[None]:
    from gradlight.integrations.lightning.guard import GradientGuard
    from gradlight.integrations.lightning.monitor import GradientMonitor
    from gradlight.integrations.lightning.optional import IfSupported

    wanted = [GradientMonitor(**request.options), *([GradientGuard()] if request.guard else [])]
    added: list[Any] = [each for each in wanted if not any(isinstance(own, type(each)) for own in trainer.callbacks)]
    if wanted[0] in added:
        folder, request.serves_trainer = request.folder_for(trainer), True
        for callback in added:
            callback._logdir = folder
        added.insert(0, IfSupported(added.copy()))
        request.announce("a Lightning Trainer", folder)
    else:
        say(HAS_ITS_OWN)
    place = next((at for at, each in enumerate(trainer.callbacks) if is_a(each, "Checkpoint")), len(trainer.callbacks))
    trainer.callbacks[place:place] = added  # Lightning keeps those that save checkpoints last
    try:
        yield
    finally:
        trainer.callbacks = [each for each in trainer.callbacks if each not in added]


@contextlib.contextmanager
def under_transformers(trainer: Any, request: Request) -> Iterator[None]:
    from gradlight.integrations.huggingface.callback import TransformersCallback

    class Added(TransformersCallback):
        def _trackers_of(self, trainer: Any) -> list[Any]:
            return []  # `gradlight run` keeps out of the script's own logs

        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            try:
                super().on_train_begin(*args, **kwargs)
            except Unsupported as refusal:
                say(f"the Trainer goes on unwatched{' and UNGUARDED' if request.guard else ''}: {refusal}")
            else:
                request.announce(f"{type(trainer.model).__name__} under {type(trainer).__name__}", folder)

    if any(isinstance(each, TransformersCallback) for each in trainer.callback_handler.callbacks):
        say(HAS_ITS_OWN)
        yield
        return
    folder, request.serves_trainer = request.folder_for(trainer), True
    trainer.add_callback(callback := Added(request.guard, folder, **request.options))
    try:
        yield
    finally:
        trainer.remove_callback(callback)
