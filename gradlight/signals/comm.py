"""`comm_bytes`, `comm_wait_seconds` and `comm_grad_norm`, each `/SRC_to_DST` in the direction of travel."""

import functools

from gradlight.comm.messages import Incoming, watching
from gradlight.signals.base import BuiltInSignal, Hooks, norms
from gradlight.signals.sample import HostSample


class Traffic(BuiltInSignal):
    """Each link is measured by its receiver, during training batches."""

    name = "comm"

    def hooks(self) -> Hooks:
        yield watching(functools.partial(self.safely, self._received))

    def _received(self, source: int, destination: int, message: Incoming, waited: float) -> None:
        if not self.loop.training:
            return
        link, pending = f"{source}_to_{destination}", self.context.pending
        pending.numbers[f"comm_bytes/{link}"] += message.offer.nbytes
        pending.numbers[f"comm_wait_seconds/{link}"] += waited
        if message.offer.answers:
            scale = self.context.to_true_units()
            pending.tallies["comm"].add(((link, grad) for grad in message.tensors), scale=scale)

    def scalars(self, merged: HostSample) -> dict[str, float]:
        totals = {
            tag: value for tag, value in merged.numbers.items() if isinstance(tag, str) and tag.startswith("comm_")
        }
        of_gradients = norms(merged.tables["comm"]) if "comm" in merged.tables else {}
        return totals | {f"comm_grad_norm/{link}": norm for link, norm in of_gradients.items()}
