"""`vanishing` and `exploding`: a steady change of the gradient's size along the model's depth."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from gradlight.board.findings.base import Finding, Sampled, during, span
from gradlight.board.gradients import module_of

DECADES = 3.0
AGAINST = 0.25  # how much of the change may be undone along the way

_ADVICE = {
    "vanishing": "Try residual connections or normalisation, a non-saturating activation, or a larger initialisation.",
    "exploding": "Try a smaller initialisation, normalisation, or scaling the residual branches down.",
}


def _series(sampled: Sampled) -> list[dict[str, float]]:
    """Norms that are comparable with each other, in the model's order.

    Unlike layers differ a hundredfold in a healthy model, so like is compared with like: names that differ only
    in their numbers. All weights, and all biases, are a series too, for models with no such names.
    """
    groups: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for view in ("params", "taps"):
        for name, norm in sampled.usual(view, "norm").items():
            if norm > 0:
                groups[view, re.sub(r"\d+", "#", name)][name] = norm
                groups[f"all {view}", name.removeprefix(module_of(name)) if view == "params" else ""][name] = norm
    return [series for series in groups.values() if len(series) >= 3]


def _moves(series: dict[str, float]) -> Any:
    """Decades gained at each layer, going back from the loss."""
    return np.diff(np.log10(list(series.values()))[::-1])


def _change(series: dict[str, float]) -> float:
    """Decades gained from the layer nearest the loss to the first, or 0 if the way there is not steady."""
    net = float((moves := _moves(series)).sum())
    return net if np.abs(moves[moves * net < 0]).sum() <= AGAINST * abs(net) else 0.0


def trend(sampled: Sampled) -> list[Finding]:
    series = max(_series(sampled), key=lambda each: abs(_change(each)), default={})
    if not series or abs(change := _change(series)) < DECADES:
        return []
    kind, (first, *_, last) = "vanishing" if change < 0 else "exploding", series
    moves = _moves(series) / change
    # The first layer with a large share of it. A tap shows the gradient before its own layer has changed it.
    start = list(series)[-1 - int(np.argmax(moves >= moves.max() / 2)) - (last in sampled.gradients.params)]
    message = (
        f"Going back from the loss, the gradient {'shrinks' if change < 0 else 'grows'} {10 ** abs(change):.2g} "
        f"times over {len(series)} layers: its median norm in {during(sampled.steps)} is {series[last]:.2g} at {last} "
        f"and {series[first]:.2g} at {first}. It starts at {start}. {_ADVICE[kind]}"
    )
    return [Finding(kind, sampled.siblings(start), span(sampled.steps), message)]
