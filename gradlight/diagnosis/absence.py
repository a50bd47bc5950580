"""`unused` and `dead`: layers that get no gradient, or only zeros."""

import itertools

import numpy as np

from gradlight.diagnosis.base import Finding, Sampled, during, span
from gradlight.events.reader import MISSING
from gradlight.events.text import listed

LEAST_STEPS = 3  # a zero-initialised layer silences those before it for a step or two
LEAST_LATE_STEPS = 10  # for a layer that dies during the run


def _runs(names: list[str], flags: list[bool]) -> list[list[str]]:
    """Neighbours in the model's order share a cause, which lies at the last of them."""
    groups = itertools.groupby(zip(names, flags, strict=True), key=lambda pair: pair[1])
    return [[name for name, _ in group] for flag, group in groups if flag]


def _others(run: list[str], named: list[str]) -> str:
    return f" The same holds further back, as far as {run[0]}." if len(run) > len(named) else ""


def unused(sampled: Sampled) -> list[Finding]:
    names, steps, values = sampled.grid("params", "norm")
    if (values == MISSING).all():
        return []
    found = []
    for run in _runs(names, [name not in sampled.gradients.counts for name in names]):
        layers = [name for name in sampled.siblings(run[-1]) if name in run]
        message = (
            f"No gradient reaches {listed(layers)} in any of {len(sampled.gradients.steps)} sampled steps, though "
            f"it is trainable.{_others(run, layers)} The loss does not depend on it: look for a detach(), no_grad "
            "or .item() after it, or a layer that is never called. gl.backward_graph shows where the graph ends."
        )
        found.append(Finding("unused", layers, span(steps), message))
    return found


def _start(sampled: Sampled, run: list[str]) -> list[str]:
    """After a dead activation the next weight is silent too, as its input is zero, but its bias is not."""
    members = set(run)
    last = next((name for name in reversed(run) if members.issuperset(sampled.siblings(name))), run[-1])
    return run[run.index(next(name for name in sampled.siblings(last) if name in members)) :]


def dead(sampled: Sampled, faded: bool) -> list[Finding]:
    """With `faded`, the first layers' zeros are a vanishing gradient's last stage, and already explained."""
    names, steps, values = sampled.grid("params", "abs_max")
    if len(steps) < LEAST_STEPS:
        return []
    alive = (values != 0) & (values != MISSING)
    since = np.where(alive.any(0), len(steps) - alive[::-1].argmax(0), 0)  # the first step of the final silence
    zeros = ((values == 0) & (np.arange(len(steps))[:, None] >= since)).sum(0)
    flags = np.where(since == 0, zeros >= LEAST_STEPS, zeros >= max(LEAST_LATE_STEPS, len(steps) // 5))
    flags &= np.array([sampled.gradients.counts.get(name, 0) > 0 for name in names], bool)
    found = []
    for run in _runs(names, flags.tolist()):
        # A bias before a softmax or a normalisation has no gradient by construction.
        if all("bias" in name.rpartition(".")[2] for name in run) or (faded and run[0] == names[0]):
            continue
        layers = _start(sampled, run)
        when = steps[since[names.index(layers[0])] :]
        advice = (
            "Look for a ReLU there whose inputs are all negative, a saturated activation, or a mask or factor of "
            "zero. A lower learning rate or a leaky activation may help."
            if layers[-1] != names[-1]
            else "Even the last layer has none, so either the loss is flat, as a hinge is once it is met, or an "
            "activation somewhere passes only zeros. Look for the first layer whose output is zero."
        )
        message = f"The gradient of {listed(layers)} is exactly zero in {during(when)}.{_others(run, layers)} {advice}"
        found.append(Finding("dead", layers, span(when), message))
    return found
