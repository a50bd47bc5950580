"""Follows a training loop's updates once, for all its clients."""

import contextlib
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.optim import Optimizer

from gradlight.engine._compat import steps_when_joined
from gradlight.engine.backward import intercepted_backward
from gradlight.engine.client import Client, OptimizerStep, Update
from gradlight.engine.event_file import EventFile
from gradlight.engine.loop import Loop
from gradlight.engine.optimizers import ForEach, SkipStep, StepHooks
from gradlight.engine.passes import Passes
from gradlight.engine.peers import PeerFailed, Peers
from gradlight.engine.reading import Reading
from gradlight.engine.safety import SafetyNet
from gradlight.engine.torchscript import hooks_hidden_from_torchscript
from gradlight.engine.units import unscale
from gradlight.engine.worker import Worker
from gradlight.errors import FindingStop
from gradlight.model.names import parameter_names
from gradlight.model.patching import wrapped

log = logging.getLogger(__name__)

READING = "the reading of gradients"
SECONDS_FOR_RANK_0 = 2.0  # that another rank waits at its end for the last findings. They may also come later.
_meetings = Counter[str]()  # how many runs of each name this process has had


class _Names(dict[Tensor, str]):
    """Parameters' names, looked up when first needed, as FSDP2 may swap the parameters between two steps."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def __missing__(self, parameter: Tensor) -> str:
        names = parameter_names(self._loop.model)  # it was added or swapped since, or is not the model's at all
        self.update({each: self._loop.layout.shown_name(each, name) for each, name in names.items()})
        return self.setdefault(parameter, "(outside the module)")


class Engine:
    """An adapter reports the moments that its loop can tell. The engine finds the rest by hooking the optimizers,
    the scaler and backward, reads the gradients, and passes every moment on to its clients.

    Attributes:
        name_of, names_of: give a parameter's name, and those of a list.
        have_stepped: the optimizers that have ever done so, also in the process's earlier runs.
        in_backward: whether the loop's own backward pass is running, as opposed to a gradient penalty's.
        error: a client puts a mistake in the options here, to have it raised past the safety net.
        on_error: if set, it hears of that mistake instead, and the clients are switched off.
        stop_reason: a client puts one here to end the run after this batch.
    """

    have_stepped: ClassVar["weakref.WeakSet[Optimizer]"] = weakref.WeakSet()

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.events = EventFile(loop)
        self._may_capture = loop.device.type not in ("cpu", "mps", "meta")
        self.safety = SafetyNet(self.events.note_unchecked, self._may_capture)
        if loop.layout.size > 1:
            _meetings[loop.meeting] += 1
        self.peers = Peers(f"{loop.meeting} {_meetings[loop.meeting]}", loop.layout.rank, loop.layout.size)
        self._passes, self._said = Passes(), set[str]()
        self.clients: list[Client] = []
        self.update: Update | None = None
        self.updates = 0
        self.in_backward = False
        self.error: Exception | None = None
        self.on_error: Callable[[str], None] | None = None
        self.stop_reason: str | FindingStop | None = None
        self.name_of = _Names(loop).__getitem__
        self.names_of = ForEach(self.name_of)
        self._hooks = contextlib.ExitStack()
        self._hooked: set[Optimizer] = set()
        self._early: dict[Optimizer, Reading] = {}
        self._steps: dict[Optimizer, OptimizerStep] = {}
        self._loss: Tensor | None = None
        self._raised: Exception | None = None

    # Facts

    @property
    def step(self) -> int:
        return self.loop.step(self.updates)

    @property
    def updates_overlap(self) -> bool:
        """Whether an update's forward and backward passes may run before the one before is known to be over."""
        return not self.loop.reports_batches and len(self.loop.optimizers) > 1

    def worker(self, name: str) -> Worker:
        return Worker(name, lambda: self.loop.device)

    # Moments that an adapter reports

    def begin_update(self) -> Update:
        if self.update is None:
            self._hook_the_loop()
            self.update = Update(self.step)
            self._tell("begin_update", self.update)
        return self.update

    def begin_batch(self, batch: Any, index: int = 0) -> None:
        self.begin_update().started = True
        self._tell("begin_batch", batch, index)

    def begin_evaluation(self, module: nn.Module, batch: Any) -> None:
        self._tell("begin_evaluation", module, batch)

    def before_backward(self, loss: Tensor) -> None:
        self.in_backward, self._loss = True, loss.detach() if loss.numel() == 1 else None
        self._tell("before_backward", loss)

    def after_backward(self, ours: bool = True) -> None:
        self.in_backward, loss, self._loss = False, self._loss, None
        self._tell("after_backward", loss) if ours else self._tell("after_foreign_backward")

    def discard_passes(self) -> None:
        self._early.clear()
        self._tell("discard_passes")

    def before_clipping(self, optimizer: Optimizer) -> None:
        step = self._open_step(optimizer)
        if step.past_clipping:  # LBFGS is evaluating again
            return
        step.past_clipping = True
        if self._passes.stepped():
            self.discard_passes()
        early = self._early.pop(optimizer, None)
        if self._reads_gradients:
            step.unclipped = early if early and early.complete else self._read(optimizer)
        self._tell("before_clipping", step)

    def end_batch(self, ends_update: bool) -> None:
        for optimizer in list(self._steps):  # the loop prepared a step, and then did not take it
            self._close_step(optimizer)
        self._tell("end_batch")
        if ends_update:
            self.end_update()
        self._between_batches()
        if reason := self.stop_reason:
            self.stop_reason = None
            self.loop.stop(reason)

    def end_update(self) -> None:
        if update := self.update:
            self._tell("end_update", update)
            self.update, self.updates = None, self.updates + 1
            if not self.loop.reports_batches:
                self.begin_update()

    def close(self, failed: bool, error: BaseException | None = None) -> None:
        """With `failed`, the other ranks may be gone. `error` is the one that ended training, if any."""
        if self.safety.forked:
            self._hooks.close()
            return
        with contextlib.ExitStack() as last:  # all of it runs, also when strict mode raises
            last.callback(self.peers.close, 0 if failed else SECONDS_FOR_RANK_0)
            for client in self.clients:
                last.callback(self.safety.call, f"closing {client.name}", client.close, failed)
            last.callback(self.events.close)
            self._hooks.close()
            if isinstance(error, Exception) and error is not self._raised:
                self._tell("on_exception", error)
            elif not failed and not self.loop.reports_batches and self.update and self._shared_have_stepped:
                self._tell("end_update", self.update)  # some optimizers have stepped, and the others will not
                self.updates += 1
            self._tell("finish", failed)
            self._between_batches()

    def _between_batches(self) -> None:
        for client in self.clients:
            client.between_batches()

    # Readings

    @property
    def _reads_gradients(self) -> bool:
        return any(client.reads_gradients for client in self.clients)

    def _read(self, optimizer: Optimizer, histograms: bool | None = None) -> Reading | None:
        if histograms is None:
            histograms = any(client.histograms for client in self.clients)
        loop = self.loop
        return self.safety.call(READING, Reading, loop.layout, optimizer, unscale(loop.scaler, optimizer), histograms)

    def used_gradients(self, step: OptimizerStep) -> Reading | None:
        """At `before_update`: the gradients as they are now. They are read again only if they may have changed."""
        if step.used is None and step.unclipped is not None:
            changed = self.loop.edits_gradients(step.optimizer) or self.loop.clips or step.unclipped.outdated
            step.used = self._read(step.optimizer, histograms=False) if changed else step.unclipped
        return step.used

    # Moments that the engine finds

    def _hook_the_loop(self) -> None:
        loop = self.loop
        if not self._hooked:
            if not loop.reports_backward:
                self._hooks.enter_context(intercepted_backward(self._around_backward))
            if loop.layout.pieces:
                self._hooks.enter_context(loop.layout.pieces.hooks())
            if self._may_capture:
                self._hooks.enter_context(wrapped(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture))
            if loop.layout.size > 1:
                self._hooks.enter_context(wrapped(Join, "__exit__", self._end_join))
            self._hooks.enter_context(hooks_hidden_from_torchscript())
            self._step_hooks = self._hooks.enter_context(
                StepHooks(loop.scaler, self._enter_step, self._before_update, self._leave_step)
            )
        for optimizer in loop.optimizers:
            if optimizer not in self._hooked:
                self._hooked.add(optimizer)
                part = f"the hooks on {type(optimizer).__name__}"
                self.safety.call(part, self._step_hooks.add, optimizer, on_failure=self._lose_the_steps)

    def _lose_the_steps(self, reason: str = "it cannot follow an optimizer's steps") -> None:
        """This rank will miss the steps, so no client can go on."""
        for client in self.clients:
            if client.name not in self.safety.off:
                self.safety.switch_off(client.name, reason)
                client.give_up()

    @contextlib.contextmanager
    def _around_backward(self, loss: Tensor) -> Iterator[None]:
        """Users clip straight after backward, with no hook in between, so its end is the last moment to read."""
        if self.update is None or self.safety.suspended:
            yield
            return
        self.update.started, optimizers = True, list(self.loop.optimizers)
        # FSDP keeps a gradient to itself while it accumulates, so there no change need show.
        hidden, followed = self.loop.layout.sharded, not self.loop.layout.pieces
        if followed and self.safety.call(READING, self._passes.begin, optimizers, self._reads_gradients):
            self.discard_passes()
        self.before_backward(loss)
        try:
            yield
        finally:
            self.in_backward = False
        reached = self.safety.call(READING, self._passes.end) if followed else None
        reached = optimizers if hidden or reached is None else reached
        reads = self._reads_gradients and not self.loop.accumulating
        if not reads:
            self._early.clear()
        for optimizer in reached if self.loop.averages_in_backward and reads else ():
            step = self._steps.get(optimizer)
            if not (step and step.past_clipping) and (reading := self._read(optimizer)):
                self._early[optimizer] = reading
        self.after_backward(ours=bool(reached))

    def _begin_capture(self, begin: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._tell("drain")
        begin(*args, **kwargs)

    def _end_join(self, end: Callable[..., Any], join: Join, *error: Any) -> Any:
        """There a rank that has run out of batches answers DDP's collectives until all have. So no rank waits for it,
        and afterwards it goes on from the step that the others have reached."""
        if self.safety.forked or error[0] is not None or steps_when_joined(join):
            return end(join, *error)
        self._tell("drain")
        self.peers.post("away", True)
        try:
            result = end(join, *error)
        finally:
            self.peers.post("away", False)
        with contextlib.suppress(PeerFailed):
            states = {client.name: self.safety.call(client.name, client.state_after_join) for client in self.clients}
            updates, states = max(self.peers.meet_again((self.updates, states)), key=lambda theirs: theirs[0])
            if updates > self.updates:
                self.updates, self.update = updates, None
                for client in self.clients:
                    self.safety.call(client.name, client.catch_up, states[client.name], on_failure=client.give_up)
                self.begin_update()
        return result

    @property
    def _shared_have_stepped(self) -> bool:
        return self.update is not None and any(map(self.loop.is_shared, self.update.stepped))

    @property
    def _ignores_steps(self) -> bool:
        if not self.safety.suspended:
            return self.loop.paused
        what = "steps in a forked process" if self.safety.forked else "steps that are replayed from a CUDA graph"
        if what not in self._said:
            self._said.add(what)
            log.warning("gradlight: %s are neither measured nor guarded.", what)
            if not self.safety.forked:
                self.events.note_unchecked(what, "they run without Python", failed=False)
        return True

    def _open_step(self, optimizer: Optimizer, has_closure: bool = False) -> OptimizerStep:
        if optimizer not in self._steps:
            update = self.begin_update()
            # One that only this rank may step must not move the x-axis, which all ranks have in common.
            if not self.loop.reports_batches and optimizer in update.stepped and self.loop.is_shared(optimizer):
                update.overtaken = True
                self.end_update()
            self.begin_update().stepped.append(optimizer)
            self.have_stepped.add(optimizer)
            index = next((i for i, other in enumerate(self.loop.optimizers) if other is optimizer), -1)
            step = self._steps[optimizer] = OptimizerStep(optimizer, index, self._early.get(optimizer), has_closure)
            self._tell("begin_step", step)
        return self._steps[optimizer]

    def _enter_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if not self._ignores_steps and self._open_step(optimizer, has_closure).skip:
            raise SkipStep

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._ignores_steps:
            return
        self.before_clipping(optimizer)
        step = self._steps[optimizer]
        if not step.reached_update:
            step.reached_update = True
            self._tell("before_update", step)
        if step.skip:
            raise SkipStep

    def _leave_step(self, optimizer: Optimizer) -> None:
        if self._ignores_steps:
            return
        self.before_clipping(optimizer)  # if a scaler found an overflow, this is the first news of the step
        if (pieces := self.loop.layout.pieces) and pieces.step_was_left_out:
            self._steps[optimizer].reached_update = False
        self._close_step(optimizer)
        if not self.loop.reports_batches and self.update:
            self.end_batch(ends_update=set(self.update.stepped) >= set(self.loop.optimizers))

    def _close_step(self, optimizer: Optimizer) -> None:
        self._tell("end_step", self._steps.pop(optimizer))

    def _tell(self, moment: str, *arguments: Any) -> None:
        for client in self.clients:
            self.safety.call(client.name, getattr(client, moment), *arguments, on_failure=client.give_up)
        if error := self.error:
            self.error, self._raised = None, error
            if self.on_error is None:
                raise error
            self._lose_the_steps(str(error))
            self.on_error(str(error))
