"""The monitor's optional signals, one a file."""

from gradlight.monitor.signals.base import Signal
from gradlight.monitor.signals.comm import Traffic
from gradlight.monitor.signals.noise_scale import NoiseScale
from gradlight.monitor.signals.ranks import RankNorms
from gradlight.monitor.signals.underflow import Underflow
from gradlight.monitor.signals.updates import Updates

SIGNALS: dict[str, type[Signal]] = {
    "updates": Updates,
    "ranks": RankNorms,
    "noise_scale": NoiseScale,
    "underflow": Underflow,
    "comm": Traffic,
}
