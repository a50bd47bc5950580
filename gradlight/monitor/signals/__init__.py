"""The monitor's built-in signals, one a file."""

from gradlight.monitor.signals.activations import Activations
from gradlight.monitor.signals.attention import Attention
from gradlight.monitor.signals.base import BuiltInSignal
from gradlight.monitor.signals.comm import Traffic
from gradlight.monitor.signals.fingerprints import Fingerprints
from gradlight.monitor.signals.noise_scale import NoiseScale
from gradlight.monitor.signals.optimizer import AdamState
from gradlight.monitor.signals.ranks import RankNorms
from gradlight.monitor.signals.terms import Terms
from gradlight.monitor.signals.underflow import Underflow
from gradlight.monitor.signals.updates import Updates

SIGNALS: dict[str, type[BuiltInSignal]] = {
    signal.name: signal
    for signal in (
        Updates,
        Activations,
        Attention,
        AdamState,
        Terms,
        RankNorms,
        NoiseScale,
        Underflow,
        Traffic,
        Fingerprints,
    )
}
