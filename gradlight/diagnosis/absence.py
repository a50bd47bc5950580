"""`unused` and `dead`: layers that get no gradient, or only zeros."""

import itertools
import re
from typing import Any

import numpy as np

from gradlight.diagnosis import depth, experts, training
from gradlight.diagnosis.base import Finding, Sampled, during, finding, span
from gradlight.events.reader import MISSING
from gradlight.events.text import listed

LEAST_STEPS = 3  # a zero-initialised layer silences those before it for a step or two
LEAST_UPDATES = 20  # before it is said of a run that is still training
LEAST_SHARE = 0.2  # of the run, for a silence that begins late
REGULAR = 0.9  # how often the layer had a gradient before it. One that is dropped at random is often silent.
_TEACHER = re.compile(r"^(.*?[._])??(teacher|ema|target|momentum)(_[^.]*)?\.")


def _norms(sampled: Sampled) -> tuple[list[str], Any, Any, Any]:
    """Names, steps, gradient norms, and whether each was trainable then: of sampled steps and check-ups together."""
    names, steps, values = sampled.grid("params", "norm")
    values = np.where(sampled.grid("params", "nonfinite").values > 0, np.nan, values)
    own = sampled.checkups.grid("params", "grad")
    places = [names.index(name) for name in own.names] if own.names != names else slice(None)
    extra, trainable = np.full((len(own.steps), len(names)), MISSING), np.zeros((len(own.steps), len(names)), bool)
    extra[:, places], trainable[:, places] = own.values, sampled.checkups.grid("params", "listed").values == 1
    steps, first = np.unique(np.concatenate([own.steps, steps]), return_index=True)
    values, trainable = np.concatenate([extra, values])[first], np.concatenate([trainable, values != MISSING])[first]
    return names, steps, values, trainable


def _silences(steps: Any, heard: Any, silent: Any) -> tuple[Any, Any]:
    """For each layer, the first row of its final silence, and whether that began late and has lasted."""
    since = np.where(heard.any(0), len(steps) - heard[::-1].argmax(0), 0)
    after = np.arange(len(steps))[:, None] >= since
    count, start = (silent & after).sum(0), steps[np.minimum(since, len(steps) - 1)]
    lasted = steps[-1] - start >= max(LEAST_SHARE * (steps[-1] - steps[0]), 10)
    regular = heard.sum(0) >= REGULAR * ((heard | silent) & ~after).sum(0)
    return since, (since > 0) & lasted & (((count >= LEAST_STEPS) & regular & (heard.sum(0) >= 5)) | (count >= 10))


def _runs(sampled: Sampled, names: list[str], flags: Any) -> list[list[str]]:
    """Neighbours in the model's order share a cause, which lies at the last of them. Experts may be idle."""
    idle = experts.members(sampled)
    pairs = [(name, flag) for name, flag in zip(names, flags.tolist(), strict=True) if not f"{name}.".startswith(idle)]
    return [[name for name, _ in group] for flag, group in itertools.groupby(pairs, key=lambda pair: pair[1]) if flag]


def _others(run: list[str], named: list[str]) -> str:
    return f" The same holds further back, as far as {run[0]}." if len(run) > len(named) else ""


def _too_early(sampled: Sampled, steps: Any) -> bool:
    return not len(steps) or (not sampled.final and steps[-1] - steps[0] < LEAST_UPDATES)


def unused(sampled: Sampled) -> list[Finding]:
    sampled.need_gradients()
    names, steps, values, trainable = _norms(sampled)
    if _too_early(sampled, steps):
        return []
    since, late = _silences(steps, values != MISSING, trainable & (values == MISSING))
    late &= trainable[np.isin(steps, sampled.checkups.steps[-1:])].any(0)  # one that has been frozen is no fault
    never = np.array([name not in sampled.gradients.counts for name in names], bool)
    # A teacher or a frozen backbone runs under no_grad, and is often left among the optimizer's parameters.
    resting = {f"{name}." for _, own in sampled.checkups.having("resting")[-1:] for name in own}
    for prefix in resting | {match.group() for match in map(_TEACHER.match, names) if match}:
        inside = np.array([name.startswith(prefix) for name in names])
        if never[inside].all():
            never &= ~inside
    found = []
    # A cut in one block may skip a parameter that the residual path still reaches.
    runs, block_of = _runs(sampled, names, never | late), sampled.gradients.block_of
    for _, parts in itertools.groupby(runs, key=lambda run: (block_of(run[-1]), since[names.index(run[-1])])):
        run = [name for part in parts for name in part]
        layers = [name for name in sampled.siblings(run[-1]) if name in run]
        when = steps[since[names.index(run[-1])] :]
        what = (
            f"No gradient reaches {listed(layers)} in any of {len(when)} measured steps of {during(when)}, "
            "though it is "
            f"trainable.{_others(run, layers)}"
        )
        remedy = (
            "The loss does not depend on it: look for a detach(), no_grad or .item() after it, or a layer "
            "that is never "
            "called. gl.backward_graph shows where the graph ends."
        )
        found.append(finding("unused", layers, span(when), what, remedy, parameters=len(run), measured_steps=len(when)))
    return found


def _start(sampled: Sampled, run: list[str]) -> list[str]:
    """After a dead activation the next weight is silent too, as its input is zero, but its bias is not."""
    members = set(run)
    last = next((name for name in reversed(run) if members.issuperset(sampled.siblings(name))), run[-1])
    return run[run.index(next(name for name in sampled.siblings(last) if name in members)) :]


def dead(sampled: Sampled) -> list[Finding]:
    sampled.need_gradients()
    names, steps, values, _ = _norms(sampled)
    if (
        len(steps) < LEAST_STEPS
        or _too_early(sampled, steps)
        or sampled.checkups.series("recent_loss")[-1:].tolist() == [0]
    ):
        return []
    rates = sampled.checkups.grid("params", "lr").values
    # With every learning rate at zero, a layer that starts at zero has had no chance to move.
    if rates.size and (rates <= 0).all() and (rates == 0).any():
        return []
    since, late = _silences(steps, (values != 0) & (values != MISSING), values == 0)
    flags = late | ((since == 0) & ((values == 0).sum(0) >= LEAST_STEPS))
    flags &= np.array([sampled.gradients.counts.get(name, 0) > 0 for name in names], bool)
    found = []
    for run in _runs(sampled, names, flags):
        # A bias before a softmax or a normalisation has no gradient by construction.
        if all("bias" in name.rpartition(".")[2] for name in run):
            continue
        # The first layers' zeros may be a fading gradient's last stage.
        if run[0] == names[0] and (
            depth.vanishing(sampled) or (sampled.usual("taps", "underflow_frac") and training.underflow(sampled))
        ):
            continue
        layers = _start(sampled, run)
        when = steps[since[names.index(layers[0])] :]
        remedy = (
            "Look for a ReLU there whose inputs are all negative, a saturated activation, or a mask or factor of "
            "zero. A lower learning rate or a leaky activation may help."
            if layers[-1] != names[-1]
            else "Even the last layer has none, so either the loss is flat, as a hinge is once it is met, or an "
            "activation somewhere passes only zeros. Look for the first layer whose output is zero."
        )
        what = f"The gradient of {listed(layers)} is exactly zero in {during(when)}.{_others(run, layers)}"
        found.append(finding("dead", layers, span(when), what, remedy, parameters=len(run), measured_steps=len(when)))
    return found
