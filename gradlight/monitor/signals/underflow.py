"""`tap_underflow_frac/TAP`: the share of a tap's elements that float16 can hold only as subnormals."""

import torch
from torch import Tensor

from gradlight.monitor.sample import HostSample, Sample
from gradlight.monitor.signals.base import Signal
from gradlight.stats.columns import EDGES, ascending

_SMALLEST_NORMAL = torch.finfo(torch.float16).tiny
_SUBNORMAL = (EDGES[:-1] >= -_SMALLEST_NORMAL) & (EDGES[1:] <= _SMALLEST_NORMAL)


class Underflow(Signal):
    """Under fp16 only. It counts the scaled gradient, as that is what must fit. Zeros are in `zero_frac`."""

    def tap(self, sample: Sample, name: str, grad: Tensor) -> None:
        if str(self.context.trainer.precision).startswith("16"):
            sample.tallies["underflow"].add([(name, grad)], histogram=True)

    def scalars(self, whole: HostSample) -> dict[str, float]:
        table = whole.table("underflow")
        return {
            f"tap_underflow_frac/{name}": ascending(table.bins[name])[_SUBNORMAL].sum() / max(summary.count, 1)
            for name, summary in table.summaries().items()
        }
