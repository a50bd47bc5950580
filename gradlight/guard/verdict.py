"""Whether a step is bad, from numbers that every rank has, so that all decide alike."""

import math
from typing import NamedTuple

from gradlight.diagnosis.spikes import SpikeDetector

COLLAPSED_SCALE = 1.0

DESCRIPTIONS = {
    "nonfinite_loss": "the loss is not finite",
    "nonfinite_gradient": "the gradient is not finite",
    "scale_collapse": "the gradient overflows even with a loss scale below 1",
    "spike": "the gradient norm spiked",
}


class Verdict(NamedTuple):
    kind: str
    norm: float
    usual: float | None = None

    def __str__(self) -> str:
        numbers = f" to {self.norm:.3g}, from about {self.usual:.3g}" if self.usual else ""
        return DESCRIPTIONS[self.kind] + numbers


def judge(spikes: SpikeDetector, norm: float, loss_is_finite: bool, scale: float | None) -> Verdict | None:
    if not loss_is_finite:
        return Verdict("nonfinite_loss", norm)
    if math.isfinite(norm):
        usual = spikes.spike(norm)
        return None if usual is None else Verdict("spike", norm, usual)
    if scale is None:
        return Verdict("nonfinite_gradient", norm)
    return Verdict("scale_collapse", norm) if scale < COLLAPSED_SCALE else None  # else a routine overflow
