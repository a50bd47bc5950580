"""`nonfinite` and `spike`: single bad steps, from the sampled steps and from the guard's incidents."""

import math

import numpy as np

from gradlight.diagnosis.base import Finding, Sampled
from gradlight.diagnosis.spikes import SpikeDetector
from gradlight.events import tags
from gradlight.events.text import listed

LEAST_OVERFLOWS = 20  # a scaler needs up to 16 steps in a row to come down from its default


def _steps(steps: list[int]) -> str:
    return f"step{'s' * (len(steps) > 1)} {listed(steps)}"


def _replay_hint(incidents: list[dict[str, str]], otherwise: str) -> str:
    paths = [incident["path"] for incident in incidents if incident["path"]]
    return f"Find its origin with: gradlight replay {paths[0]}" if paths else otherwise


def nonfinite(sampled: Sampled) -> list[Finding]:
    gradients = sampled.gradients
    steps, norms = gradients.curve(tags.GRAD_NORM)
    bad = steps[~np.isfinite(norms)].tolist()
    if gradients.loss_scaling and not (
        len(steps)
        and (~np.isfinite(norms[steps > steps[-1] - LEAST_OVERFLOWS])).all()
        and bad[0] <= steps[-1] - LEAST_OVERFLOWS
    ):
        bad = []  # routine overflows, unless they have gone on to the end
    incidents = [incident for incident in gradients.incidents if incident["kind"] != "spike"]
    if not (when := sorted({*bad, *(incident["step"] for incident in incidents)})):
        return []
    recorded = next((incident for incident in incidents if incident["step"] == when[0]), None)
    counts = {name: count for name, count in sampled.at(when[0], "params", "nonfinite").items() if count}
    nearest = list(counts)[-1:] or (recorded["layers"][:1] if recorded else [])
    layers = [name for start in nearest for name in sampled.siblings(start)]
    what = "loss" if recorded and recorded["kind"] == "nonfinite_loss" else "gradient"
    message = f"The {what} has NaN or Inf at {_steps(when)}."
    if counts:
        message += f" The first time, {sum(counts.values()):.0f} elements of {len(counts)} parameters had it."
    if layers:
        message += f" Backward met it first at {listed(layers)}."
    replicas = sampled.at(when[0], "replicas", "norm")
    if 0 < len(sick := [name for name, norm in replicas.items() if not math.isfinite(norm)]) < len(replicas):
        message += f" Only replica {listed(sick)} had it before all-reduce."
    hint = _replay_hint(incidents, "Add gl.GradientGuard to skip such steps and to find their origin.")
    return [Finding("nonfinite", layers, when, f"{message} {hint}")]


def spikes(sampled: Sampled, explained: set[int]) -> list[Finding]:
    gradients, detector = sampled.gradients, SpikeDetector()
    steps, norms = (column.tolist() for column in gradients.curve(tags.GRAD_NORM))
    sizes = {step: (norm, usual) for step, norm in zip(steps, norms, strict=True) if (usual := detector.spike(norm))}
    incidents = [incident for incident in gradients.incidents if incident["kind"] == "spike"]
    sizes |= {incident["step"]: (incident["norm"], incident["usual_norm"]) for incident in incidents}
    if not (when := sorted(sizes.keys() - explained)):
        return []
    worst = max(when, key=lambda step: sizes[step][0] / sizes[step][1])
    typical = sampled.usual("params", "norm")
    ratios = {
        name: norm / typical[name] for name, norm in sampled.at(worst, "params", "norm").items() if typical.get(name)
    }
    grown = [name for name, ratio in ratios.items() if ratio >= max(ratios.values()) ** 0.5]
    start = grown[-1:] or [
        layer for incident in incidents if incident["step"] == worst for layer in incident["layers"][:1]
    ]
    layers = [name for first in start for name in sampled.siblings(first)]
    message = (
        f"The gradient norm spikes at {_steps(when)}: at step {worst} it is {sizes[worst][0]:.3g}, against a usual "
        f"{sizes[worst][1]:.3g}.{f' It starts at {listed(layers)}.' * bool(layers)} "
        + _replay_hint(
            incidents, "Look at that step's batch; clipping or GradientGuard(on_spike='skip') limits the harm."
        )
    )
    return [Finding("spike", layers, when, message)]
