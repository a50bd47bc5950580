"""Observes the forward passes of a measured update, and tells what part of the trained one it has not seen."""

import functools
import threading
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gradlight.autograd.walk import leaves_of
from gradlight.checks.run_data import FORWARD
from gradlight.model.calls import CallObserver
from gradlight.model.flow import Flow
from gradlight.model.names import named_modules, unwrapped
from gradlight.model.operations import Call
from gradlight.signals.base import Context, trainable
from gradlight.signals.sample import Note


class ForwardPass(CallObserver):
    """It starts with a batch or with the call of a module, and so spares the code between two steps. If that has proved
    too late, it starts with the update."""

    # Whether a backward pass has run since the last step. With several optimizers, the update that such a pass belongs
    # to may be known to have begun only afterwards.
    _awaits_its_step = False

    def __init__(self, context: Context, on_call: Callable[[Call], None]) -> None:
        super().__init__(context.module_names, on_call, functools.partial(context.engine.safety.call, FORWARD))
        self._context, self._passes = context, 0

    def begin_update(self, checkup: bool = False) -> None:
        super().begin_update()
        self._passes = int(self._awaits_its_step)
        if checkup:
            self.flow = self._context.flow = Flow()

    def forget(self) -> None:
        self.flow, self._context.flow, self._awaits_its_step = None, Flow(), False

    def start(self) -> None:
        if not self._context.engine.safety.suspended:
            super().start()

    def before_backward(self, loss: Tensor) -> None:
        """Records each part of the model that the loss depends on and that ran unseen, with what hid it."""
        self._passes, self._awaits_its_step = self._passes + 1, True
        if self.exhausted and self._passes > 1:  # an earlier pass was seen whole
            return
        hidden = dict(self.hidden)
        if self.exhausted:
            hidden[""] = "the limit on the number of calls"
        elif not hidden and loss.requires_grad:
            unseen = self._unseen_modules(loss) if self.watching else [""]
            hidden = dict.fromkeys(unseen, "another thread or an extension" if self.modules else "nothing")
            # Under `gradlight run`, watching begins with the first backward pass.
            self._context.look_early |= bool(unseen) and self._context.engine.updates > 0
        for name, reason in hidden.items():
            self._context.pending.record(Note("run", "hidden", name, None), reason)
        self.thread = threading.get_ident()

    def before_clipping(self) -> None:
        self._awaits_its_step = False
        if not self.modules and not self.hidden and not self._passes:
            self._context.pending.record(Note("run", "hidden", "", None), "nothing")

    def _unseen_modules(self, loss: Tensor) -> list[str]:
        model = self._context.engine.loop.model
        if self.parameters.issuperset(map(id, nn.Module.parameters(model))):  # an override may leave some out
            return []
        owners = {
            id(parameter): name
            for name, module in named_modules(model)
            if unwrapped(module) not in self.modules
            for parameter in trainable(unwrapped(module).parameters(recurse=False))
            if id(parameter) not in self.parameters
        }
        with torch.enable_grad():
            leaves = leaves_of(loss) if owners else ()  # as a rule every module has run, and nothing is walked
        return list(dict.fromkeys(owners[id(leaf)] for leaf in leaves if id(leaf) in owners))
