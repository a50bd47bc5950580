"""`comm_bytes`, `comm_wait_seconds` and `comm_grad_norm`, each `/SRC_to_DST` in the direction of travel."""

from gradlight.comm.messages import Incoming, watchers
from gradlight.engine.units import unscale
from gradlight.monitor.sample import HostSample, Sample
from gradlight.monitor.signals.base import Signal, norms


class Traffic(Signal):
    """Each link is measured by its receiver, during training batches."""

    def begin(self, sample: Sample) -> None:
        def received(source: int, destination: int, message: Incoming, waited: float) -> None:
            if not self.context.trainer.training:
                return
            link = f"{source}_to_{destination}"
            sample.numbers[f"comm_bytes/{link}"] += message.offer.nbytes
            sample.numbers[f"comm_wait_seconds/{link}"] += waited
            if message.offer.answers:
                scale = unscale(self.context.trainer) / self.context.layout.replicas
                sample.tallies["comm"].add(((link, grad) for grad in message.tensors), scale=scale)

        self._watcher = received
        watchers.append(received)

    def end(self, sample: Sample) -> None:
        watchers.remove(self._watcher)

    def scalars(self, whole: HostSample) -> dict[str, float]:
        totals = {tag: value for tag, value in whole.numbers.items() if tag.startswith("comm_")}
        return totals | {f"comm_grad_norm/{link}": norm for link, norm in norms(whole.table("comm")).items()}
