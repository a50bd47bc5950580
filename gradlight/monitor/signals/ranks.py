"""`rank_norm/REPLICA`: the norm of each replica's own gradient, before all-reduce."""

from torch import Tensor

from gradlight.engine.optimizers import parameters_of
from gradlight.engine.units import unscale
from gradlight.monitor.sample import HostSample, Sample
from gradlight.monitor.signals.base import Context, Signal, norms
from gradlight.stats.tally import Tally

SHARDED = "sharded training never holds one replica's whole gradient"


class RankNorms(Signal):
    """Reads each `.grad` as autograd finishes it, which is just before DDP takes it."""

    family = "ranks"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.active = context.layout.replicas > 1 and not context.layout.sharded

    def begin(self, sample: Sample) -> None:
        trainer, key = self.context.trainer, str(self.context.layout.replica)
        self._own: dict[Tensor, Tally[str]] = {}

        def read(parameter: Tensor) -> None:
            if parameter.grad is not None:  # a later micro-batch's reading includes the earlier ones
                self._own[parameter] = Tally()
                self._own[parameter].add([(key, parameter.grad)], scale=unscale(trainer))

        held = dict.fromkeys(p for optimizer in trainer.optimizers for p in parameters_of(optimizer))
        hooked = self.context.hookable(held) if self.active else []
        self._handles = [parameter.register_post_accumulate_grad_hook(read) for parameter in hooked]

    def step(self, sample: Sample, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter in self._own:
                sample.tallies[self.family].extend(self._own.pop(parameter))

    def end(self, sample: Sample) -> None:
        for handle in self._handles:
            handle.remove()
        self._own = {}

    def scalars(self, whole: HostSample) -> dict[str, float]:
        if self.context.layout.sharded:
            return self.withhold("rank_norm", SHARDED)
        return {f"rank_norm/{replica}": norm for replica, norm in norms(whole.table(self.family)).items()}
