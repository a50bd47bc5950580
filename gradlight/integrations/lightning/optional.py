"""Callbacks that the user did not ask for by name must not end a fit whose strategy they cannot follow."""

from collections.abc import Sequence
from typing import Any

from gradlight.integrations.kinds import Unsupported
from gradlight.integrations.lightning._compat import Callback
from gradlight.integrations.lightning.loop import layout_of
from gradlight.integrations.script.request import say


class IfSupported(Callback):
    """It stands before these callbacks, and takes them out of the Trainer if they would refuse to start."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        try:
            layout_of(trainer, "gradlight")
        except Unsupported as refusal:
            # In place, because the Trainer is going through this list.
            trainer.callbacks[:] = [each for each in trainer.callbacks if each not in self._callbacks]
            say(f"the Trainer goes on unwatched and unguarded: {refusal}")
