"""What the optimizer makes of the gradient: `no_update`, `slow_updates`, `large_updates` and `epsilon`."""

import math
from typing import Any

import numpy as np

from gradlight.diagnosis.activations import huge_from_the_start
from gradlight.diagnosis.base import Finding, NotChecked, Sampled, during, finding, span
from gradlight.diagnosis.checkups import Checkups, median
from gradlight.events.text import listed

LEAST_CHECKUPS = 4
SCHEDULED_ZERO = 200  # updates for which a scheduler may hold a rate at zero, as one that moves once an epoch does
NEGLIGIBLE = 1e-4  # of the model's root-mean-square gradient. Below it lie the biases that get only rounding noise.
# How far one update moves the median weight matrix, relative to its size, and how much must then grow.
RUNAWAY = [(0.25, {"weights": 5, "activations": 300, "loss": 10}), (0.5, {"weights": 4, "activations": 150, "loss": 5})]
RUNAWAY_FROM_PRETRAINED = 0.025, {"activations": 10}
SLOW_RATIO = {"untrained": 2e-4, "unknown": 2e-6}
# How long a run gets to leave a plateau, as pairs (N, K): after N updates, those K times below SLOW_RATIO are too slow.
PATIENCE = {"training": [(1000, 1), (200, 2), (50, 100)], "ended": [(75, 1), (50, 100)]}
FLAT = 0.9  # of the first loss
EPSILON_SHARE = 0.9


def _weight_sizes(checkups: Checkups) -> Any:
    """Their norms, and at least half of a usual initialisation's. Weights that start far smaller may well grow."""
    return np.maximum(checkups.known("params", "weight"), checkups.known("params", "size") ** 0.25 / 3**0.5 / 2)


def _ratios(checkups: Checkups) -> Any:
    """Each weight matrix's update over its size. Those that start at zero, such as adapters, are left out."""
    weights, matrix = checkups.known("params", "weight"), checkups.grid("params", "matrix").values.max(0) == 1
    ratios = checkups.known("params", "update") / _weight_sizes(checkups)
    return np.where(matrix & (weights[0] != 0) & (checkups.known("params", "grad") > 0), ratios, np.nan)


def _warming_up(checkups: Checkups) -> Any:
    """For each parameter, whether its learning rate has just risen."""
    rates = checkups.known("params", "lr")
    return rates[-1] > rates[-2] * 1.001


def _rate(checkups: Checkups, row: int = -1) -> float:
    return float(median(checkups.known("params", "lr")[row]))


def _no_gradient_is_used(sampled: Sampled) -> list[Finding]:
    checkups, names = sampled.checkups, sampled.gradients.params
    passes = checkups.notes[-1]["passes"] if len(checkups) else 0
    if passes and not checkups.notes[-1]["updates"]:
        what, remedy = (
            f"No optimizer ever stepped, after {passes} backward passes.",
            "Call optimizer.step() after backward.",
        )
    elif len(checkups) >= LEAST_CHECKUPS and not sampled.gradients.counts and not checkups.having("strays"):
        what = f"The optimizer found no gradient for {listed(names)} at any step of {during(checkups.steps)}."
        remedy = (
            "Call zero_grad() before backward, not between it and the step, and make sure that the loss is "
            "not detached."
            if passes
            else "Call loss.backward() before the step, or return the loss from training_step."
        )
    else:
        return []
    return [finding("no_update", names, span(checkups.steps), what, remedy, backward_passes=passes)]


def no_update(sampled: Sampled) -> list[Finding]:
    if found := _no_gradient_is_used(sampled):
        return found
    checkups = sampled.need("params", LEAST_CHECKUPS)
    names = checkups.names("params")
    grads, weights, sizes, rates, still = (
        checkups.known("params", key) for key in ("grad", "weight", "size", "lr", "still")
    )
    typical = np.sqrt(np.nansum(grads**2, 1) / np.nansum(sizes, 1))[:, None]
    judged = (grads / np.sqrt(sizes) > NEGLIGIBLE * typical) & ~np.isnan(still)
    half = checkups.grid("params", "bits").values.max(0) == 16
    stuck = judged & np.where(half, still > 0.5, still == 1)
    # A schedule's low rates may be lost to rounding. So it must hold at the highest rate, and ever since.
    from_peak = np.arange(len(checkups))[:, None] >= np.nan_to_num(rates).argmax(0)
    counted = (judged & from_peak).sum(0)
    flags = (counted >= LEAST_CHECKUPS) & ((stuck & from_peak).sum(0) >= 0.8 * counted) & ~_warming_up(checkups)
    zero = np.nan_to_num(rates, nan=1).max(0) == 0
    if not sampled.final and checkups.span < SCHEDULED_ZERO:
        flags &= ~(zero & (checkups.grid("params", "scheduled").values.max(0) == 1))
    # In float32 a small tensor of large values may miss a gentle update, which does no harm while the rest moves.
    due = median(rates * grads / weights, 0) > 1e-5
    # And all of a model may stand still once it has converged.
    unfinished = checkups.against_guessing > 0.5 or _rate(checkups) < 1e-7
    flags &= zero | half | due | (unfinished and flags.sum() > 0.5 * (counted > 0).sum())
    if not flags.any():
        return []
    places = np.flatnonzero(flags)
    layers, share, rate = (
        [names[at] for at in places],
        float(median(median(still, 0)[places])),
        float(median(np.nanmax(rates, 0)[places])),
    )
    what = f"{listed(layers)} have gradients in {during(checkups.steps)}, but {share:.0%} of their elements do not move"
    if zero[places].all():
        cause, remedy = ": their learning rate is 0.", "Check their parameter group and the scheduler, or freeze them."
    elif half[places].any():
        cause = f": at a learning rate of {rate:.2g}, the update is lost to rounding in 16 bits."
        remedy = "Keep the weights in float32 (bf16-mixed, not bf16-true), or use an optimizer with Kahan summation."
    else:
        cause = f", at a learning rate of {rate:.2g}."
        remedy = "Raise the learning rate, and make sure that nothing clears the gradients or resets the weights."
    return [finding("no_update", layers, span(checkups.steps), what + cause, remedy, unmoved_share=share, lr=rate)]


def _growth(checkups: Checkups, ratios: Any) -> dict[str, float]:
    """The most times their first size that the median weight matrix, any layer's output and the loss have been."""
    weights, sizes, losses = _weight_sizes(checkups), checkups.known("layers", "size"), checkups.series("recent_loss")
    least = 0.1 if checkups.look_fresh else 1.0  # a fresh model's outputs start small, and a new head's do too
    return {
        "weights": np.nanmax(median(np.where(np.isnan(ratios).all(0), np.nan, weights / weights[0])), initial=0),
        "activations": np.nanmax(sizes / np.maximum(sizes[0], least), initial=0),
        "loss": np.nanmax(losses / losses[0], initial=0) if losses[0] > 0 else 0,
    }


def large_updates(sampled: Sampled) -> list[Finding]:
    checkups = sampled.need("params")
    if huge_from_the_start(checkups):  # that makes SGD's updates large at any rate
        return []
    ratios, names, losses = _ratios(checkups), checkups.names("params"), checkups.series("recent_loss")
    typical, growth = np.nan_to_num(median(ratios)), _growth(checkups, ratios)
    became_nan = len(sampled.gradients.run.checkups()) > len(checkups)
    rules = [*RUNAWAY, *([] if checkups.look_fresh else [RUNAWAY_FROM_PRETRAINED])]
    ran_away = {key for ratio, limits in rules if typical.max() > ratio for key in limits if growth[key] > limits[key]}
    # The largest updates may have come between two check-ups.
    if growth["weights"] > RUNAWAY[0][1]["weights"] and (became_nan or growth["loss"] > RUNAWAY[0][1]["loss"]):
        ran_away.add("weights")
    if not became_nan and "loss" not in ran_away:  # weights also grow fast on the straight way to a solution
        solved = 0 <= losses[-1] < 0.2 * losses[0]
        ran_away = set() if solved or (not sampled.final and checkups.span < 20) else ran_away
    if not ran_away and not (became_nan and typical.max() > RUNAWAY[0][0]):
        return []
    row = int(typical.argmax())
    layers = [names[at] for at in np.argsort(-np.nan_to_num(ratios[row]))[:3]]
    result = " and ".join(f"the {key} grew {growth[key]:.3g} times" for key in growth if key in ran_away)
    what = (
        f"One update moves a typical weight matrix by {typical[row]:.2g} times its own size at step "
        f"{checkups.steps[row]} ({layers[0]} by {np.nanmax(ratios[row]):.2g}), and "
        f"{result or 'the weights became NaN'} in {during(checkups.steps)}."
    )
    remedy = f"Lower the learning rate, now {_rate(checkups, row):.2g}, tenfold or more, or add warm-up."
    evidence = {"update_ratio": typical[row], "lr": _rate(checkups, row), "growth": growth}
    return [finding("large_updates", layers, span(checkups.steps), what, remedy, **evidence)]


def slow_updates(sampled: Sampled) -> list[Finding]:
    checkups = sampled.need("params", LEAST_CHECKUPS)
    if checkups.span < 50:
        raise NotChecked("the run is too short")
    losses, ratios = checkups.series("recent_loss"), _ratios(checkups)
    if not np.isfinite(losses[-1]):
        raise NotChecked("the loss was not seen")
    early = checkups.steps - checkups.steps[0] < 20
    first, last = np.nanmean(losses[early]), np.nanmean(losses[-2:])
    typical = median(ratios)
    ratio = float(median(typical[~early])) if (~early).any() else math.nan
    # A model that has converged, or is gently fine-tuned, moves as little. This one must have all its way to go.
    against_guessing = checkups.against_guessing
    tails = median(checkups.known("params", "tail")[-1])
    untrained = (
        checkups.from_the_start
        and checkups.look_fresh
        and (against_guessing > 0.8 if np.isfinite(against_guessing) else tails < 0.6)
    )
    stricter = min(by for updates, by in PATIENCE["ended" if sampled.final else "training"] if checkups.span >= updates)
    limit = SLOW_RATIO["untrained" if untrained else "unknown"] / stricter
    flat = first - last < (1 - FLAT) * abs(first)
    settled = against_guessing < 0.5 or np.nanmax(typical, initial=0) > 10 * limit or not checkups.from_the_start
    if not (ratio < limit and flat) or settled or _warming_up(checkups).any():
        return []
    layers = [checkups.names("params")[at] for at in np.argsort(np.nan_to_num(median(ratios, 0), nan=np.inf))[:3]]
    what = (
        f"An update moves a typical weight matrix by only {ratio:.1e} of its size ({layers[0]} least), and the loss is "
        f"flat: from {first:.3g} to {last:.3g} in {during(checkups.steps)}."
    )
    remedy = f"Raise the learning rate, now {_rate(checkups):.2g}, until that ratio is near 1e-3."
    evidence = {"update_ratio": ratio, "first_loss": first, "last_loss": last, "lr": _rate(checkups)}
    return [finding("slow_updates", layers, span(checkups.steps), what, remedy, **evidence)]


def epsilon(sampled: Sampled) -> list[Finding]:
    checkups = sampled.need("adam", LEAST_CHECKUPS)
    if checkups.series("against_guessing")[0] < 0.1:  # it had converged before the run began
        return []
    names, shares = checkups.names("adam"), checkups.known("adam", "below_eps")
    matrices = checkups.latest("params", "matrix")
    shares = np.where([bool(matrices.get(name)) for name in names], shares, np.nan)
    # From start to end, as a model that begins at zero or has converged has such gradients for a while.
    typical = median(shares)
    if (
        checkups.span < (LEAST_CHECKUPS if sampled.final else 30)
        or not (typical[~np.isnan(typical)] > EPSILON_SHARE).all()
        or np.isnan(typical[-1])
    ):
        return []
    layers = [name for name, share in zip(names, shares[-1], strict=True) if share > EPSILON_SHARE]
    eps = checkups.latest("adam", "eps")[layers[0]]
    what = (
        f"In {listed(layers)}, the gradient's running size is below Adam's eps of {eps:.2g} for "
        f"{typical[-1]:.0%} of the "
        f"elements, throughout {during(checkups.steps)}. So eps, and not the gradient, sets the size of the update."
    )
    remedy = "Lower eps, or take out the small factor in the loss."
    return [finding("epsilon", layers, span(checkups.steps), what, remedy, share=typical[-1], eps=eps)]
