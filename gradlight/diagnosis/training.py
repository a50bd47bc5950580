"""`underflow` and `always_clipped`: the gradient is not used as it was computed."""

import numpy as np

from gradlight.diagnosis.base import Finding, NotChecked, Sampled, during, finding, span
from gradlight.events import tags
from gradlight.events.text import listed

LEAST_STEPS = 5
# Clipping at 1 in every step is a common recipe. It is trouble when it leaves little of the gradient, and Adam
# undoes a steady factor.
SHRINKS_TOO_MUCH = {"plain": 10.0, "adam": 50.0}


def underflow(sampled: Sampled) -> list[Finding]:
    shares = sampled.usual("taps", "underflow_frac")
    if not shares:
        if sampled.gradients.loss_scaling:
            raise NotChecked("it needs taps, and the underflow signal")
        return []
    zeros, typical, top = (sampled.usual("taps", statistic) for statistic in ("zero_frac", "abs_mean", "abs_max"))
    # A softmax's gradient is mostly negligible by nature, and loses nothing that matters.
    low = [n for n, share in shares.items() if share > 0.5 * (1 - zeros[n]) and top[n] < 1000 * typical.get(n, 0)]
    if not low:
        return []
    name, others = low[-1], f" and {len(low) - 1} taps before it" if len(low) > 1 else ""
    what = (
        f"At {name}{others}, {shares[name]:.0%} of the scaled gradient is below float16's normal range and "
        f"{zeros[name]:.0%} is zero (medians of {during(sampled.steps)})."
    )
    remedy = "Raise the loss scale, or use bf16."
    return [finding("underflow", [name], span(sampled.steps), what, remedy, subnormal=shares[name], zero=zeros[name])]


def always_clipped(sampled: Sampled) -> list[Finding]:
    steps, values = sampled.gradients.run.matrix([tags.GRAD_NORM, tags.GRAD_NORM_CLIPPED], sampled.steps)
    whole = np.isfinite(values).all(1)
    steps, (before, after) = steps[whole], values[whole].T
    if len(steps) < LEAST_STEPS or (share := (after < 0.99 * before).mean()) < 0.95:
        return []
    usual, left = np.median(before), np.median(after)
    if usual < left * SHRINKS_TOO_MUCH["adam" if sampled.checkups.names("adam") else "plain"]:
        return []
    what = (
        f"Clipping shrinks the gradient in {share:.0%} of {len(steps)} sampled steps, from a median norm of "
        f"{usual:.3g} to {left:.3g}, so it sets the step size instead of catching outliers. The largest parts are "
        f"{listed(sampled.largest())}."
    )
    remedy = "Raise the threshold if that is not intended."
    return [
        finding("always_clipped", sampled.largest(), span(steps), what, remedy, share=share, before=usual, after=left)
    ]
