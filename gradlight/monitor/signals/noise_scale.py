"""`overview/noise_scale`: the batch size, in samples, at which gradient noise is as large as the gradient.

From n independent gradients of b samples each, with m their mean squared norm and q the squared norm of their
mean (McCandlish et al. 2018, "An Empirical Model of Large-Batch Training"):

    signal = (n q - m) / (n - 1)        noise = n b (m - q) / (n - 1)

Both are unbiased and their ratio is not, so each is averaged over steps before dividing.
"""

import math
from typing import Any

from torch import Tensor, nn

from gradlight.autograd.pytree import tensors_in
from gradlight.comm.messages import Incoming, watchers
from gradlight.engine.optimizers import parameters_of
from gradlight.engine.units import unscale
from gradlight.events import tags
from gradlight.monitor.sample import HostSample, Sample
from gradlight.monitor.signals.base import Context, Signal
from gradlight.monitor.signals.ranks import SHARDED, RankNorms

DECAY = 0.98  # for each sampled step


class NoiseScale(Signal):
    """The independent gradients are the replicas' or, on one replica, the accumulated batches'."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._replicas = RankNorms(context)
        self._replicas.family = "noise"
        self._signal = self._noise = 0.0
        self._obstacle = None
        model, layout = context.trainer.lightning_module, context.layout
        if layout.sharded:
            self._obstacle = SHARDED
        elif not model.automatic_optimization:
            self._obstacle = "under manual optimization it is not known how batches are weighted"
        elif layout.replicas > 1 and any(isinstance(m, nn.SyncBatchNorm) for m in model.modules()):
            self._obstacle = "SyncBatchNorm makes the replicas' gradients depend on each other"

    def begin(self, sample: Sample) -> None:
        trainer, layout = self.context.trainer, self.context.layout
        self._fired: set[Tensor] = set()
        sample.numbers["noise_repeats"] += len(layout.borrowed)  # tied across stages

        def read(parameter: Tensor, grad: Tensor | None) -> None:
            if grad is not None and not self._stepped:
                sample.numbers["noise_repeats"] += parameter in self._fired
                self._fired.add(parameter)
                sample.tallies["noise"].add([("", grad)], scale=unscale(trainer))

        def received(source: int, destination: int, message: Incoming, waited: float) -> None:
            sample.numbers["noise_coupled"] += layout.replica_of(source) != layout.replica_of(destination)

        self._watcher, self._stepped = received, False
        watchers.append(received)
        self._replicas.begin(sample)
        by_batch = layout.replicas == 1 and not self._obstacle
        hooked = self.context.hookable(parameters_of(trainer.optimizers[0])) if by_batch else []
        self._handles = [p.register_hook(lambda grad, p=p: read(p, grad)) for p in hooked]

    def batch(self, sample: Sample, batch: Any) -> None:
        self._fired.clear()
        if self.context.layout.stage_of(self.context.layout.rank) == 0:
            size = next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)
            sample.numbers["noise_batches"] += 1
            sample.numbers["noise_samples"] += size
            sample.numbers["noise_squared_sizes"] += size**2
        if self.context.layout.rank == 0:
            sample.numbers["noise_divisor"] = self.context.trainer.accumulate_grad_batches

    def step(self, sample: Sample, parameters: list[Tensor]) -> None:
        self._stepped = True
        self._replicas.step(sample, parameters)

    def end(self, sample: Sample) -> None:
        watchers.remove(self._watcher)
        self._replicas.end(sample)
        for handle in self._handles:
            handle.remove()

    def _why_not(self, numbers: dict[str, float]) -> str | None:
        if numbers.get("noise_coupled"):
            return "send and recv make the replicas' gradients depend on each other"
        if numbers.get("noise_repeats"):
            return "a parameter's gradient arrives in several parts for one batch"
        if not numbers.get("noise_samples"):
            return "the batch holds no tensor to take its size from"
        if self.context.layout.replicas == 1 and numbers["noise_divisor"] == 1:
            return "it needs two replicas, or two accumulated batches"
        return None

    def scalars(self, whole: HostSample) -> dict[str, float]:
        numbers, replicas = whole.numbers, self.context.layout.replicas
        if reason := self._obstacle or self._why_not(numbers):
            return self.withhold(tags.NOISE_SCALE, reason)
        batches, samples = numbers["noise_batches"], numbers["noise_samples"]
        n = replicas if replicas > 1 else batches
        if n < 2 or not whole.table("noise").keys or samples**2 != batches * numbers["noise_squared_sizes"]:
            return {}  # the end of an epoch, with one batch left or a short one
        # Lightning divided each batch's loss by the full accumulation, however few batches there were.
        to_mean = numbers["noise_divisor"] * replicas / batches
        parts = whole.table("noise").global_norm * (to_mean if replicas > 1 else numbers["noise_divisor"])
        total = whole.table("grad").global_norm * to_mean
        m, q = parts * parts / n, total * total
        if not math.isfinite(m + q):
            return {}
        self._signal = DECAY * self._signal + (n * q - m) / (n - 1)
        self._noise = DECAY * self._noise + samples * (m - q) / (n - 1)
        return {tags.NOISE_SCALE: self._noise / self._signal} if self._signal > 0 else {}
