"""`tap_underflow_frac/TAP`: the share of a tap's elements that float16 can hold only as subnormals."""

import numpy as np
import torch
from torch import Tensor

from gradlight.signals.base import BuiltInSignal
from gradlight.signals.sample import HostSample
from gradlight.stats.columns import COUNT, EDGES

_SMALLEST_NORMAL = torch.finfo(torch.float16).tiny
_SUBNORMAL = (EDGES[:-1] >= -_SMALLEST_NORMAL) & (EDGES[1:] <= _SMALLEST_NORMAL)


class Underflow(BuiltInSignal):
    """Under fp16 only. It counts the scaled gradient, as that is what must fit. Zeros are in `zero_frac`."""

    name = "underflow"

    @property
    def applies(self) -> bool:
        return self.loop.precision.startswith("16")

    def on_scaled_gradient(self, name: str, grad: Tensor) -> None:
        self.context.pending.concatenated_tally("underflow").add([(name, grad)], histogram=True)

    def scalars(self, merged: HostSample) -> dict[str, float]:
        table = merged.tables.get("underflow")
        if table is None or table.bins is None:
            return {}
        rows, places, counts = table.bins
        shares = np.bincount(rows, counts * _SUBNORMAL[places], len(table.keys)) / np.maximum(table.rows[:, COUNT], 1)
        return {f"tap_underflow_frac/{name}": share for name, share in zip(table.keys, shares.tolist(), strict=True)}
