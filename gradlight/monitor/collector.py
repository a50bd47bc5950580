"""What a monitor does during one sampled update: which gradients it reads, and when."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradlight.autograd._compat import after_backward, in_backward
from gradlight.engine.layout import local, reduced
from gradlight.engine.optimizers import parameters_of
from gradlight.engine.reading import Reading
from gradlight.engine.units import unscale
from gradlight.monitor.sample import Sample
from gradlight.monitor.signals.base import Context, Signal
from gradlight.stats.tally import Tally


class Watch:
    """Fills a `Sample`, from an update's first micro-batch until `finish`.

    A parameter is read once, at the first step of an optimizer that holds it. LBFGS's later evaluations, and
    the gradients that they send through the taps, are left out.
    """

    def __init__(self, context: Context, signals: Sequence[Signal], histogram: bool, clipped_norm: bool) -> None:
        self.sample = Sample(histogram)
        self._context, self._signals, self._clipped_norm = context, signals, clipped_norm
        self._where = context.trainer, context.layout
        self._unclaimed = Sample(histogram)  # taps since the last optimizer step
        self._tap_scale: float | Tensor | None = None
        self._read: dict[Tensor, None] = {}
        self._readings: dict[Optimizer, tuple[list[Tensor], Reading]] = {}
        self._updated: set[Optimizer] = set()
        self._changed = bool(context.trainer.gradient_clip_val)
        self._early: dict[Optimizer, Reading] = {}
        self._touched: set[Optimizer] = set()
        self._handles: list[Any] = []
        if not context.trainer.lightning_module.automatic_optimization:
            self._read_after_each_backward()
        for signal in signals:
            signal.begin(self.sample)

    def _read_after_each_backward(self) -> None:
        """Under manual optimization users clip before any hook of Lightning's, and may skip its backward."""

        def read() -> None:
            for optimizer in self._context.trainer.optimizers:
                if optimizer in self._touched and optimizer not in self._readings:
                    self._early[optimizer] = Reading(
                        *self._where, optimizer, self._unread(optimizer), self.sample.histogram
                    )
            self._touched.clear()

        def touch(optimizer: Optimizer) -> None:
            if not self._touched and in_backward():
                after_backward(read)
            self._touched.add(optimizer)

        for optimizer in self._context.trainer.optimizers:
            for parameter in self._context.hookable(parameters_of(optimizer)):
                hook = parameter.register_post_accumulate_grad_hook(lambda _, o=optimizer: touch(o))
                self._handles.append(hook)

    def _unread(self, optimizer: Optimizer) -> list[Tensor]:
        return [parameter for parameter in parameters_of(optimizer) if parameter not in self._read]

    def batch(self, batch: Any) -> None:
        for signal in self._signals:
            signal.batch(self.sample, batch)

    def tap(self, name: str, grad: Tensor) -> None:
        if self._tap_scale is None:
            self._tap_scale = unscale(self._context.trainer) / self._context.layout.replicas
        grad = local(reduced(grad))
        self._unclaimed.tallies["tap"].add([(name, grad)], scale=self._tap_scale, histogram=self.sample.histogram)
        for signal in self._signals:
            signal.tap(self._unclaimed, name, grad)

    def before_clipping(self, optimizer: Optimizer) -> None:
        unclaimed, self._unclaimed, self._tap_scale = self._unclaimed, Sample(self.sample.histogram), None
        if optimizer in self._readings:
            return
        for family, tally in unclaimed.tallies.items():
            self.sample.tallies[family].extend(tally)
        parameters = self._unread(optimizer)
        reading = self._early.pop(optimizer, None)
        if reading is None or not reading.covers(parameters):
            reading = Reading.shared(*self._where, optimizer, parameters, self.sample.histogram)
        self._readings[optimizer] = parameters, reading
        self._read.update(dict.fromkeys(parameters))
        self.sample.tallies["grad"].extend(reading.tally(self._context.labels.__getitem__))
        for signal in self._signals:
            signal.step(self.sample, parameters)

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._readings:  # stepped behind Lightning's back
            self.before_clipping(optimizer)
        if optimizer in self._updated or not self._clipped_norm:
            return
        self._updated.add(optimizer)
        parameters, reading = self._readings[optimizer]
        if reading.outdated or self._context.trainer.gradient_clip_val:
            self._changed, reading = True, Reading(*self._where, optimizer, parameters, histogram=False)
        self.sample.tallies["clipped"].extend(reading.tally(self._context.labels.__getitem__))

    def finish(self) -> Sample:
        for handle in self._handles:
            handle.remove()
        for signal in self._signals:
            signal.end(self.sample)
        if not self._changed or len(self._updated) < len(self._readings):  # not clipped, or a step was skipped
            self.sample.tallies["clipped"] = Tally()
        own = (p for p in self._read if p not in self._context.layout.borrowed)
        trained = (p for p in own if p.requires_grad or p.grad is not None)
        self.sample.names["params"] = self._context.labels.shown(trained)
        self.sample.names["groups"] = self._context.labels.groups
        return self.sample
