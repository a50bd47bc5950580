"""The monitor's optional signals, one a file."""

from gradlight.training.signals.base import Signal
from gradlight.training.signals.comm import Traffic
from gradlight.training.signals.noise_scale import NoiseScale
from gradlight.training.signals.ranks import RankNorms
from gradlight.training.signals.underflow import Underflow
from gradlight.training.signals.updates import Updates

SIGNALS: dict[str, type[Signal]] = {
    "updates": Updates,
    "ranks": RankNorms,
    "noise_scale": NoiseScale,
    "underflow": Underflow,
    "comm": Traffic,
}
