"""What is wrong with a run's gradients, from its event files alone."""

import warnings

from gradlight.diagnosis import absence, depth, episodes, training
from gradlight.diagnosis.base import Finding, Sampled
from gradlight.events.gradients import Gradients

# A kind is left out when one of these is found, being its usual consequence.
_EXPLAINED_BY = {"underflow": {"vanishing"}, "always_clipped": {"exploding", "outlier_rank"}}


def find(gradients: Gradients) -> list[Finding]:
    """One finding for each cause, the gravest first."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # medians of nothing, and logarithms of zero
        sampled = Sampled(gradients)
        outliers, trends, underflow = (
            training.outlier_rank(sampled),
            depth.trend(sampled),
            training.underflow(sampled),
        )
        faded = any(finding.kind in ("vanishing", "underflow") for finding in (*trends, *underflow))
        found = [
            *episodes.nonfinite(sampled),
            *trends,
            *absence.unused(sampled),
            *absence.dead(sampled, faded),
            *outliers,
            *episodes.spikes(sampled, explained={step for finding in outliers for step in finding.steps}),
            *underflow,
            *training.always_clipped(sampled),
        ]
    kinds = {finding.kind for finding in found}
    return [finding for finding in found if not kinds & _EXPLAINED_BY.get(finding.kind, set())]
