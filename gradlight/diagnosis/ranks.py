"""Trouble between replicas: `replicas_apart`, `same_data` and `outlier_rank`."""

from typing import Any

import numpy as np

from gradlight.diagnosis.base import Finding, NotChecked, Sampled, during, finding, span
from gradlight.events.gradients import Grid
from gradlight.events.text import listed

LEAST_CHECKUPS = 3
LEAST_STEPS = 5


def _layout(sampled: Sampled) -> dict[str, Any]:
    layout: dict[str, Any] = sampled.need("layout").having("layout")[-1][1]
    return layout


def replicas_apart(sampled: Sampled) -> list[Finding]:
    if _layout(sampled)["replicas"] == 1:
        return []
    if _layout(sampled)["sharded"]:
        raise NotChecked("under sharding, ranks hold different parts of the weights")
    found = [(step, apart) for step, apart in sampled.checkups.having("apart") if apart["replicas"]]
    # Replicas that are averaged now and then come together again.
    if len(found) < 2 or found[-1][0] != sampled.checkups.steps[-1]:
        return []
    steps, apart = [step for step, _ in found], found[-1][1]
    weights, grads = apart["weight"], apart["grad"]
    names = list(weights or grads)
    parts = [
        f"the {noun} of {listed(list(own))} differ by up to {max(own.values()):.2g} of their size"
        for noun, own in (("weights", weights), ("gradients", grads))
        if own
    ]
    what = (
        f"Replica {listed(apart['replicas'])} has come apart from replica 0 in {during(steps)}: {', and '.join(parts)}."
    )
    remedy = (
        "Gradients are not averaged: call the DDP wrapper and not its .module, leave no_sync for the last "
        "backward, and "
        "add no parameter after wrapping."
        if grads
        else "Look for a learning rate, a clipping or an edit of the weights that differs between ranks, or a "
        "checkpoint loaded on one."
    )
    evidence = {
        "replicas": apart["replicas"],
        "weights_apart": max(weights.values(), default=0.0),
        "gradients_apart": max(grads.values(), default=0.0),
    }
    return [finding("replicas_apart", names, span(steps), what, remedy, **evidence)]


def same_data(sampled: Sampled) -> list[Finding]:
    if (replicas := _layout(sampled)["replicas"]) == 1:
        return []
    if len(seen := sampled.checkups.having("batches")) < LEAST_CHECKUPS:
        raise NotChecked("too few batches were seen. In a plain loop, call run.batch(batch)")
    steps, batches = [step for step, _ in seen], [each for _, each in seen]
    same = sorted(set.intersection(*(set(each["same"]) for each in batches)))
    # A batch that never changes may be a placeholder, in a step that makes its own data.
    real = len({each["mark"] for each in batches}) > 1 or all(each["same_loss"] for each in batches)
    if len(same) < 2 or not real:
        return []
    what = (
        f"Replicas {listed(same)} of {replicas} got the same batch in all {len(seen)} check-ups of {during(steps)}, so "
        "they repeat each other's work."
    )
    remedy = "Give each rank its own share, with a DistributedSampler or by splitting an IterableDataset by rank."
    return [finding("same_data", [], span(steps), what, remedy, replicas=same, checkups=len(seen))]


def outlier_rank(sampled: Sampled) -> list[Finding]:
    """A replica whose own gradient is larger than the others' nearly always, or ten times theirs at some step."""
    if sampled.gradients.replicas:  # the user asked for each replica's norm
        return _outliers(sampled, sampled.gradients.grid("replicas", "norm"), lasting=2, once=10)
    if (layout := _layout(sampled))["sharded"] and layout["replicas"] > 1:
        raise NotChecked("sharded training never holds one replica's whole gradient")
    return _outliers(sampled, sampled.checkups.grid("replicas", "norm"), lasting=5, once=np.inf)


def _outliers(sampled: Sampled, norms: Grid, lasting: float, once: float) -> list[Finding]:
    whole = np.isfinite(norms.values).all(1)
    names, steps, values = norms.names, norms.steps[whole], norms.values[whole]
    if len(names) < 2 or not len(steps):
        return []
    typical = np.sort(values, 1)[:, (len(names) - 1) // 2]  # the lower median, which of two is the other one
    ratios, found = values / np.maximum(typical, 1e-30)[:, None], []
    for name, own in zip(names, ratios.T, strict=True):
        if len(steps) >= LEAST_STEPS and np.median(own) >= lasting and (own > 1.25).mean() >= 0.9:
            when, size = span(steps), f"a median {np.median(own):.3g} times the others' in {during(steps)}"
        elif (far := (own >= once) & (ratios.max(1) == own)).any() and far.sum() >= 0.8 * (ratios.max(1) >= once).sum():
            when = steps[far].tolist()
            size = f"up to {own.max():.3g} times the others' at step{'s' if len(when) > 1 else ''} {listed(when)}"
        else:
            continue
        what = f"Replica {name}'s gradient before all-reduce is {size}."
        remedy = "Check that rank's share of the data, its preprocessing and its device."
        evidence = {"replica": int(name), "median_ratio": np.median(own), "largest_ratio": own.max()}
        found.append(finding("outlier_rank", sampled.largest(), when, what, remedy, **evidence))
    return found
