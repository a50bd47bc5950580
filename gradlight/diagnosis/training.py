"""`outlier_rank`, `underflow` and `always_clipped`: trouble in how the model is trained."""

import numpy as np

from gradlight.diagnosis.base import Finding, Sampled, during, span
from gradlight.events import tags
from gradlight.events.text import listed

LEAST_STEPS = 5


def outlier_rank(sampled: Sampled) -> list[Finding]:
    """A replica whose own gradient is twice the others' nearly always, or ten times theirs at some step."""
    names, steps, values = sampled.gradients.grid("replicas", "norm")
    whole = np.isfinite(values).all(1)
    steps, values = steps[whole], values[whole]
    if len(names) < 2 or not len(steps):
        return []
    typical = np.sort(values, 1)[:, (len(names) - 1) // 2]  # the lower median, which of two is the other one
    ratios, found = values / np.maximum(typical, 1e-30)[:, None], []
    for name, own in zip(names, ratios.T, strict=True):
        if len(steps) >= LEAST_STEPS and np.median(own) >= 2 and (own > 1.25).mean() >= 0.9:
            when, evidence = (span(steps), f"a median {np.median(own):.3g} times the others' in {during(steps)}")
        elif (far := (own >= 10) & (ratios.max(1) == own)).any() and far.sum() >= 0.8 * (ratios.max(1) >= 10).sum():
            when = steps[far].tolist()
            evidence = f"up to {own.max():.3g} times the others' at step{'s' * (len(when) > 1)} {listed(when)}"
        else:
            continue
        message = (
            f"Replica {name}'s gradient before all-reduce is {evidence}. Check that rank's share of the data, "
            "its preprocessing and its device."
        )
        found.append(Finding("outlier_rank", sampled.largest(), when, message))
    return found


def underflow(sampled: Sampled) -> list[Finding]:
    shares, zeros = sampled.usual("taps", "underflow_frac"), sampled.usual("taps", "zero_frac")
    typical, top = sampled.usual("taps", "abs_mean"), sampled.usual("taps", "abs_max")
    # A softmax's gradient is mostly negligible by nature, and loses nothing that matters.
    low = [n for n, share in shares.items() if share > 0.5 * (1 - zeros[n]) and top[n] < 1000 * typical.get(n, 0)]
    if not low:
        return []
    message = (
        f"At {low[-1]}{f' and {len(low) - 1} taps before it' * (len(low) > 1)}, {shares[low[-1]]:.0%} of the scaled "
        f"gradient is below float16's normal range and {zeros[low[-1]]:.0%} is zero (medians of "
        f"{during(sampled.steps)}). Raise the loss scale, or use bf16."
    )
    return [Finding("underflow", low[-1:], span(sampled.steps), message)]


def always_clipped(sampled: Sampled) -> list[Finding]:
    steps, values = sampled.gradients.run.matrix([tags.GRAD_NORM, tags.GRAD_NORM_CLIPPED])
    whole = np.isfinite(values).all(1)
    steps, (before, after) = steps[whole], values[whole].T
    if len(steps) < LEAST_STEPS or (share := (after < 0.99 * before).mean()) < 0.95:
        return []
    message = (
        f"Clipping shrinks the gradient in {share:.0%} of {len(steps)} sampled steps, from a median norm of "
        f"{np.median(before):.3g} to {np.median(after):.3g}, so it sets the step size instead of catching outliers. "
        f"The largest parts are {listed(sampled.largest())}. Raise the threshold if that is not intended."
    )
    return [Finding("always_clipped", sampled.largest(), span(steps), message)]
