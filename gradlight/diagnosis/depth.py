"""`vanishing` and `exploding`: a steady change of the gradient's size along the model's depth."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from gradlight.diagnosis.base import Finding, Sampled, during, finding, span

DECADES = 3.0
LEAST_UPDATES = 20  # while the run trains. The first ones say little of a model that starts at zero.
AGAINST = 0.25  # how much of the change may be undone along the way

_ADVICE = {
    "vanishing": "Try residual connections or normalisation, a non-saturating activation, or a larger initialisation.",
    "exploding": "Try a smaller initialisation, normalisation, or scaling the residual branches down.",
}


def _series(sampled: Sampled) -> list[tuple[dict[str, float], bool]]:
    """Norms that are comparable with each other, in the model's order, and whether one cliff among them counts.

    Unlike layers differ a hundredfold in a healthy model, so like is compared with like: names that differ only
    in their numbers. All weights are a series too, for models with no such names, but there a cliff may be by
    design. A cliff among biases does not count either, as a bias before a normalisation gets only rounding noise.
    """
    norms = [norm for view in ("params", "taps") for norm in sampled.usual(view, "norm").values() if norm > 0]
    if not norms or max(norms) < 10**DECADES * min(norms):
        return []
    groups: dict[tuple[str, str, bool], dict[str, float]] = defaultdict(dict)
    for view in ("params", "taps"):
        for name, norm in sampled.usual(view, "norm").items():
            if norm > 0:
                own = name.removeprefix(sampled.gradients.module_of(name)) if view == "params" else ""
                groups[view, re.sub(r"\d+", "#", name), "bias" not in own][name] = norm
                groups[f"all {view}", own, False][name] = norm
    return [(series, cliff) for (_, _, cliff), series in groups.items() if len(series) >= 3]


def _moves(series: dict[str, float]) -> Any:
    """Decades gained at each layer, going back from the loss."""
    return np.diff(np.log10(list(series.values()))[::-1])


def _change(series: dict[str, float], cliff: bool) -> float:
    """Decades gained from the layer nearest the loss to the first, or 0 if the way there is not steady."""
    net = float((moves := _moves(series)).sum())
    steady = np.abs(moves[moves * net < 0]).sum() <= AGAINST * abs(net)
    return net if steady and (cliff or np.abs(moves).max() <= 0.6 * abs(net)) else 0.0


def _trend(sampled: Sampled, kind: str) -> list[Finding]:
    sampled.need_gradients()
    if not sampled.final and np.ptp(sampled.steps) < LEAST_UPDATES:
        return []
    wide = (
        (series, cliff)
        for series, cliff in _series(sampled)
        if max(series.values()) >= 10**DECADES * min(series.values())
    )
    changes = [(_change(series, cliff), series) for series, cliff in wide]
    change, series = max(changes, key=lambda each: abs(each[0]), default=(0.0, {}))
    if abs(change) < DECADES or kind != ("vanishing" if change < 0 else "exploding"):
        return []
    first, *_, last = series
    moves = _moves(series) / change
    # The first layer with a large share of it. A tap shows the gradient before its own layer has changed it.
    start = list(series)[-1 - int(np.argmax(moves >= moves.max() / 2)) - (last in sampled.gradients.params)]
    what = (
        f"Going back from the loss, the gradient {'shrinks' if change < 0 else 'grows'} {10 ** abs(change):.2g} "
        f"times over {len(series)} layers: its median norm in {during(sampled.steps)} is {series[last]:.2g} at {last} "
        f"and {series[first]:.2g} at {first}. It starts at {start}."
    )
    return [finding(kind, sampled.siblings(start), span(sampled.steps), what, _ADVICE[kind], median_norms=series)]


def vanishing(sampled: Sampled) -> list[Finding]:
    return _trend(sampled, "vanishing")


def exploding(sampled: Sampled) -> list[Finding]:
    return _trend(sampled, "exploding")
