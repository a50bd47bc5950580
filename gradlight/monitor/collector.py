"""Fills a sample during a sampled update, from the gradients, the taps and the signals."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlight.checks.run_data import FORWARD
from gradlight.engine.client import OptimizerStep
from gradlight.engine.layout import local, reduced
from gradlight.engine.optimizers import parameters_of
from gradlight.engine.reading import Reading
from gradlight.model._compat import backward_is_partial
from gradlight.model.operations import Call
from gradlight.monitor.cadence import Plan
from gradlight.monitor.forward import ForwardPass
from gradlight.monitor.signal_set import Hearing, overriding
from gradlight.signals.base import BuiltInSignal, Context, part_name
from gradlight.signals.sample import PUBLIC, Sample
from gradlight.signals.signal import Signal, Step
from gradlight.stats.tally import Tally

CLIPPED_NORM, LOSS_AND_RATE = "the clipped norm", "the loss and the learning rate"


class StepCollector:
    """A parameter is read once, at the first step of an optimizer that has a gradient for it. LBFGS's later
    evaluations, and the gradients that they send through the taps, are left out."""

    def __init__(self, context: Context, clipped_norm: bool) -> None:
        self.plan = Plan()
        self._context, self._clipped_norm = context, clipped_norm
        self._engine, self._loop = context.engine, context.engine.loop
        self._hearing = Hearing({})
        self._able: dict[tuple[int, ...], dict[str, list[Signal]]] = {}  # by the ids of an update's signals
        self._tap_scale: float | Tensor | None = None
        self._read: dict[Optimizer, list[Tensor]] = {}  # the parameters that each one was the first to step
        self._had_gradients: set[int] = set()
        self._stepped: list[Tensor] = []  # those of them that are this rank's to show
        self._unclipped: list[Tally[str]] = []  # one for each step that has had a reading
        self._used: list[Tally[str]] = []
        self._first_steps: dict[Optimizer, OptimizerStep] = {}
        self._shown: dict[str, Tensor] = {}  # the parameters of the step in progress, as signals see them
        self._passes: list[Sample] = []  # what was measured in the passes that are over
        self._forward_part: list[Sample] = []  # and in the running one, before its backward
        self._hooks, self._hooked = contextlib.ExitStack(), set[int]()
        self._forward = ForwardPass(context, self._on_call)

    def begin_update(self, plan: Plan, signals: Sequence[Signal]) -> None:
        """A collector serves a second update if that one's forward pass came before the first was known to be over."""
        if (ids := tuple(map(id, signals))) not in self._able:
            self._able[ids] = overriding(signals)
        self.plan, self._hearing = plan, Hearing(self._able[ids])
        for signal in self._hearing["hooks"]:
            if id(signal) not in self._hooked:
                self._hooked.add(id(signal))
                self._call(signal, self._install, signal)
        self._tell("begin_update")
        self._forward.begin_update(plan.checkup)
        if self._hearing["on_call"] and id(self._forward) not in self._hooked:
            self._hooked.add(id(self._forward))
            self._engine.safety.call(FORWARD, self._hooks.enter_context, self._forward)
        if self._context.look_early and not self._loop.reports_batches:
            self._forward.start()

    def close(self) -> None:
        """Until the next measured update."""
        self._hooks.close()
        self._forward.forget()
        self._forget_steps()
        self._hooked, self._shown, self._tap_scale = set(), {}, None
        self._context.sample, self._context.pending, self._passes, self._forward_part = Sample(), Sample(), [], []

    def _forget_steps(self) -> None:
        self._read, self._first_steps, self._had_gradients = {}, {}, set()
        self._stepped, self._unclipped, self._used = [], [], []

    # Forward and backward

    def on_batch(self, batch: Any) -> None:
        self._tell("on_batch", batch)
        self._forward.start()

    def _on_call(self, call: Call) -> None:
        with torch.no_grad():
            for signal in self._hearing["on_call"]:
                if not signal.calls or call.kind in signal.calls:
                    self._engine.safety.call_nested(part_name(signal), signal.on_call, call)

    def before_backward(self, loss: Tensor) -> None:
        self._forward_part += self._take_pending()
        if self.plan.checkup:
            self._engine.safety.call(FORWARD, self._forward.before_backward, loss)
        self._tell("before_backward", loss)

    def after_foreign_backward(self) -> None:
        self._context.pending, self._forward_part = Sample.joined(self._forward_part), []

    def discard_passes(self) -> None:
        self._passes = []
        for family in ("tap", "underflow"):  # under Lightning, of a pass that the engine has not heard of
            self._context.pending.tallies.pop(family, None)

    def _end_pass(self) -> None:
        if parts := [*self._passes, *self._forward_part, *self._take_pending()]:
            self._passes, self._forward_part = [Sample.joined(parts)], []

    def _take_pending(self) -> list[Sample]:
        if not (pending := self._context.pending):
            return []
        self._context.pending = Sample()
        return [pending]

    def end_batch(self) -> None:
        if self._loop.reports_batches or not self._context.look_early:  # another optimizer's pass may follow
            self._forward.stop()

    @property
    def wants_outputs(self) -> bool:
        return bool(self._hearing["on_forward"])

    def on_output(self, name: str, output: Tensor) -> None:
        for signal in self._hearing["on_forward"]:
            self._call(signal, signal.on_forward, self._step_in_a_pass(signal), name, output)

    def on_gradient(self, name: str, grad: Tensor) -> None:
        if not self._engine.in_backward and backward_is_partial():
            return  # a gradient penalty's autograd.grad passes the taps too, with the gradient of something else
        if self._tap_scale is None:
            self._tap_scale = self._context.to_true_units()
        grad = grad if type(grad) is Tensor else local(reduced(grad))
        tally = self._context.pending.concatenated_tally("tap")
        tally.add_each((name,), (grad,), self._tap_scale, self.plan.histograms)
        for signal in self._hearing["on_scaled_gradient"]:
            self._call(signal, signal.on_scaled_gradient, name, grad)
        for signal in self._hearing["on_gradient"]:
            true = grad.detach().to(torch.promote_types(grad.dtype, torch.float32)) * self._tap_scale
            self._call(signal, signal.on_gradient, self._step_in_a_pass(signal), name, true)

    def after_backward(self, loss: Tensor | None) -> None:
        layout = self._loop.layout
        if loss is not None:
            self._tell("after_backward")
            if layout.stage == layout.stages - 1 and layout.rank % layout.shards == 0:
                add, scale = self._context.pending.add_to_number, self._context.to_true_units()
                self._engine.safety.call(LOSS_AND_RATE, lambda: add("loss", local(loss), scale))
        self._end_pass()

    # An optimizer's step

    def begin_step(self, step: OptimizerStep) -> None:
        if step.has_closure and not self._loop.reports_backward and step.optimizer not in self._first_steps:
            self._tell("before_closure", parameters_of(step.optimizer))

    def before_clipping(self, step: OptimizerStep) -> None:
        context, optimizer = self._context, step.optimizer
        self._forward.before_clipping()
        self._end_pass()
        passes, self._passes, self._tap_scale = self._passes, [], None
        if self._first_steps.setdefault(optimizer, step) is not step:
            return
        for each in passes:
            context.sample.extend(each)
        parameters = self._claim(optimizer)
        if step.unclipped:
            self._unclipped.append(grads := self._labelled(step.unclipped, optimizer))
            context.sample.tallies["grad"].extend(grads)
            if len(self._loop.optimizers) > 1:
                names = [str(step.index)] * len(step.unclipped.owners)
                context.sample.tallies["optimizers"].extend(step.unclipped.named(names))
        if len(self._first_steps) == 1 and self._loop.layout.rank == 0:
            self._engine.safety.call(LOSS_AND_RATE, self._note_rate, optimizer)
        self._tell("before_clipping", parameters)
        self._tell("on_step", optimizer)

    def _claim(self, optimizer: Optimizer) -> list[Tensor]:
        """The parameters that this optimizer is the one to read."""
        parameters = parameters_of(optimizer)
        reached = {id(p) for p in parameters if p.grad is not None}
        for other, read in self._read.items():  # what gave that one no gradient is this one's to read
            self._read[other] = [p for p in read if id(p) not in reached or id(p) in self._had_gradients]
        self._had_gradients |= reached
        if earlier := self._read_by_others(optimizer):
            parameters = [p for p in parameters if id(p) not in earlier]
        self._read[optimizer], borrowed = parameters, self._loop.layout.borrowed
        stepped = [p for p in parameters if p.requires_grad or id(p) in reached]
        self._stepped += [p for p in stepped if p not in borrowed] if borrowed else stepped
        return parameters

    def before_update(self, step: OptimizerStep) -> None:
        self._forward.stop()
        if self._first_steps.get(step.optimizer) is not step or step.skip:
            return
        if self._clipped_norm and self.plan.sampled and step.unclipped:
            self._engine.safety.call(CLIPPED_NORM, self._read_clipped, step, step.unclipped)
        if self._hearing["before_update"] or self._hearing["after_update"]:
            borrowed = self._loop.layout.borrowed
            own = (p for p in self._read[step.optimizer] if p.grad is not None and p not in borrowed)
            self._shown = self._context.labels.by_name(own)
        self._around_update("before_update", step)

    def end_step(self, step: OptimizerStep) -> None:
        if self._first_steps.get(step.optimizer) is step:
            self._context.sample.numbers["steps_left_out"] += not step.applied
            if step.applied:
                self._around_update("after_update", step)
        self._forward.stop()
        if not self._loop.reports_backward and (self._loop.reports_batches or self._context.look_early):
            # Another optimizer's forward pass may follow.
            self._forward.start()

    def take_sample(self) -> Sample:
        """Ends the update. What is pending stays, for the next one."""
        self._tell("end_update")
        context = self._context
        own = self._stepped
        params = context.sample.names["params"] = context.labels.shown(own)
        context.sample.names["rows"] = context.labels.shown([*own, *context.strays]) if context.strays else params
        context.sample.names["groups"] = context.labels.groups
        sample, context.sample = context.sample, Sample()
        if self._used and self._used == self._unclipped:  # no gradient was read a second time
            sample.tallies["clipped"] = sample.tallies["grad"]
        else:
            for used in self._used:
                sample.tallies["clipped"].extend(used)
        self._forget_steps()
        return sample

    def _read_by_others(self, optimizer: Optimizer) -> set[int]:
        return {id(p) for other, read in self._read.items() if other is not optimizer for p in read}

    def _labelled(self, reading: Reading, optimizer: Optimizer) -> Tally[Any]:
        labels = self._context.labels.of(reading.owners)
        if not (earlier := self._read_by_others(optimizer)):
            return reading.named(labels)
        # One that an earlier optimizer of this update holds too has been counted.
        pairs = zip(reading.owners, labels, strict=True)
        return reading.named(None if id(p) in earlier else label for p, label in pairs).without(None)

    def _note_rate(self, optimizer: Optimizer) -> None:
        if isinstance(rate := optimizer.param_groups[0].get("lr"), Tensor):
            self._context.sample.add_to_number("lr", rate)
        elif rate is not None:
            self._context.sample.numbers["lr"] = float(rate)

    def _read_clipped(self, step: OptimizerStep, unclipped: Reading) -> None:
        sample = self._context.sample
        used = self._engine.used_gradients(step)
        sample.numbers["steps_clipped"] += self._loop.clips or (used is not unclipped and unclipped.outdated)
        if used:
            is_same = used is unclipped and len(self._first_steps) == 1
            self._used.append(self._unclipped[0] if is_same else self._labelled(used, step.optimizer))

    # Calling the signals

    def _call(self, signal: Signal, method: Any, *arguments: Any) -> None:
        with torch.set_grad_enabled(False):
            self._engine.safety.call(part_name(signal), method, *arguments)

    def _tell(self, method: str, *arguments: Any) -> None:
        for signal in self._hearing[method]:
            self._call(signal, getattr(signal, method), *arguments)

    def _install(self, signal: BuiltInSignal) -> None:
        for hook in signal.hooks():
            self._hooks.enter_context(hook)

    def _step_in_a_pass(self, signal: Signal) -> Step:
        def add(family: str, name: str, tensor: Tensor) -> None:
            pending = self._context.pending
            pending.note(part_name(signal), family)
            pending.concatenated_tally((PUBLIC, family)).add(
                [(name, local(reduced(tensor)))], histogram=self.plan.histograms
            )

        return Step(self._engine.step, add)

    def _around_update(self, method: str, step: OptimizerStep) -> None:
        def add(signal: Signal, family: str, name: str, tensor: Tensor) -> None:
            sample = self._context.sample
            sample.note(part_name(signal), family)
            label = self._context.labels[self._shown[name]] if name in self._shown else name
            parts = [
                (label, part) for _, part in self._loop.layout.own_parts([(self._shown.get(name, tensor), tensor)])
            ]
            sample.tallies[(PUBLIC, family)].add(parts, histogram=self.plan.histograms)

        for signal in self._hearing[method]:
            seen = Step(self._engine.step, functools.partial(add, signal), step.optimizer, self._shown)
            self._call(signal, getattr(signal, method), seen)
