"""`tap_underflow_frac/TAP`: the share of a tap's elements that float16 can hold only as subnormals."""

import torch
from torch import Tensor

from gradlight.monitor.sample import HostSample
from gradlight.monitor.signals.base import BuiltInSignal
from gradlight.stats.columns import EDGES, ascending

_SMALLEST_NORMAL = torch.finfo(torch.float16).tiny
_SUBNORMAL = (EDGES[:-1] >= -_SMALLEST_NORMAL) & (EDGES[1:] <= _SMALLEST_NORMAL)


class Underflow(BuiltInSignal):
    """Under fp16 only. It counts the scaled gradient, as that is what must fit. Zeros are in `zero_frac`."""

    name = "underflow"

    def on_scaled_gradient(self, name: str, grad: Tensor) -> None:
        if self.loop.precision.startswith("16"):
            self.context.pending.like_a_tap("underflow").add([(name, grad)], histogram=True)

    def scalars(self, whole: HostSample) -> dict[str, float]:
        table = whole.table("underflow")
        return {
            f"tap_underflow_frac/{name}": ascending(table.bins[name])[_SUBNORMAL].sum() / max(summary.count, 1)
            for name, summary in table.summaries().items()
        }
