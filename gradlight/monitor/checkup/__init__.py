"""What a check-up measures. Each probe is a built-in signal that adds its part to the check-up's note."""

from gradlight.monitor.checkup.experts import Experts
from gradlight.monitor.checkup.layers import Layers
from gradlight.monitor.checkup.losses import Losses
from gradlight.monitor.checkup.modes import EvalMode
from gradlight.monitor.checkup.parameters import Parameters
from gradlight.monitor.checkup.replicas import Replicas
from gradlight.monitor.checkup.stale import StaleGradients
from gradlight.monitor.checkup.strays import StrayGradients, Strays
from gradlight.monitor.signals.attention import Attention
from gradlight.monitor.signals.base import BuiltInSignal
from gradlight.monitor.signals.fingerprints import Fingerprints
from gradlight.monitor.signals.optimizer import AdamState
from gradlight.monitor.signals.ranks import RankNorms
from gradlight.monitor.signals.terms import Terms
from gradlight.monitor.signals.units import Units
from gradlight.monitor.signals.updates import Updates

PROBES: tuple[type[BuiltInSignal], ...] = (
    *(Updates, AdamState, RankNorms, Units, Attention, Fingerprints),
    *(Parameters, Strays, StrayGradients, StaleGradients, EvalMode, Experts, Replicas, Layers, Losses),
    Terms,
)
