from collections.abc import Iterator
from typing import Any

import numpy as np

from gradlight.checks.arrays import largest, median
from gradlight.checks.base import Check
from gradlight.checks.finding import Finding
from gradlight.checks.kinds.activation_scale import huge_from_the_start
from gradlight.checks.probes.activations import first_seen
from gradlight.checks.probes.parameters import update_ratios, usual_rate, weight_sizes
from gradlight.checks.run_data import RunData, during
from gradlight.checks.symptoms import GRADIENT_TROUBLE

# How far one update moves the median weight matrix, relative to its size, and how much must then grow.
RUNAWAY = [(0.25, {"weights": 5, "activations": 300, "loss": 10}), (0.5, {"weights": 4, "activations": 150, "loss": 5})]
RUNAWAY_FROM_PRETRAINED = 0.025, {"activations": 10}


class LargeUpdates(Check):
    """One update moves the median weight matrix by a quarter of its size, **and** the run diverges: the weights grow
    5-fold or become NaN, the activations grow 300-fold, or the loss grows 10-fold. The thresholds are lower for still
    larger updates, and for a pretrained model. Only the last counts if the loss has since fallen to a
    fifth of the first. Lower the learning rate, or add warm-up. The line is the optimizer's. It misses a rate that is
    too high but breaks nothing.

    Broken:
        optimizer = torch.optim.Adam(model.parameters(), 1.0)
    Healthy:
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
    """

    kind, order, reach, single = "large_updates", 90, "model", True
    explains = (*GRADIENT_TROUBLE, "activation_scale", "attention_logits", "idle_experts")
    shows = tuple(("checkup:parameters", name) for name in ("update_ratio", "update_norm", "weight_norm", "lr"))

    def judge(self, run: RunData) -> Iterator[Finding]:
        own, steps = run.need("parameters"), run.checkup_steps
        run.need_gradients()
        if huge_from_the_start(run):  # that makes SGD's updates large at any rate
            return
        ratios, became_nan = update_ratios(own), len(run.all_checkups) > len(steps)
        typical, growth = np.nan_to_num(median(ratios)), _growth(run, ratios)
        ran_away = _ran_away(run, typical.max(), growth, became_nan)
        if not ran_away and not (became_nan and typical.max() > RUNAWAY[0][0]):
            return
        row = int(typical.argmax())
        layers, rate = [own.layers[at] for at in np.argsort(-np.nan_to_num(ratios[row]))[:3]], usual_rate(own, row)
        result = " and ".join(f"the {key} grew {growth[key]:.3g} times" for key in growth if key in ran_away)
        what = (
            f"One update moves a typical weight matrix by {typical[row]:.2g} times its own size at step {steps[row]} "
            f"({layers[0]} by {largest(ratios[row]):.2g}), and {result or 'the weights became NaN'} in {during(steps)}."
        )
        remedy = f"Lower the learning rate, now {rate:.2g}, tenfold or more, or add warm-up."
        evidence = {"update_ratio": typical[row], "lr": rate, "growth": growth, "step": int(steps[row])}
        yield self.finding(what, remedy, run.optimizer_at(layers[0]), layers=layers, steps=steps, **evidence)

    def focus(self, finding: Finding) -> tuple[list[str], list[int]]:
        return finding.layers, [finding.evidence["step"]]


def _growth(run: RunData, ratios: Any) -> dict[str, float]:
    """The most times their first size that the median weight matrix, any layer's output and the loss have been."""
    weights, sizes, losses = weight_sizes(run.of("parameters")), run.of("outputs").values("size"), run.losses
    least = 0.1 if run.looks_fresh else 1.0  # a fresh model's outputs start small, and a new head's do too
    return {
        "weights": largest(median(np.where(np.isnan(ratios).all(0), np.nan, weights / weights[0]))),
        "activations": largest(sizes / np.maximum(sizes[first_seen(sizes)], least)),
        "loss": largest(losses / losses[0]) if losses[0] > 0 else 0,
    }


def _ran_away(run: RunData, ratio: float, growth: dict[str, float], became_nan: bool) -> set[str]:
    rules = [*RUNAWAY, *([] if run.looks_fresh else [RUNAWAY_FROM_PRETRAINED])]
    ran_away = {key for least, limits in rules if ratio > least for key in limits if growth[key] > limits[key]}
    # The largest updates may have come between two check-ups.
    if growth["weights"] > RUNAWAY[0][1]["weights"] and (became_nan or growth["loss"] > RUNAWAY[0][1]["loss"]):
        ran_away.add("weights")
    if became_nan or ("loss" in ran_away and growth["loss"] > RUNAWAY[0][1]["loss"]):
        return ran_away
    solved = 0 <= run.losses[-1] < 0.2 * run.losses[0]  # weights also grow fast on the straight way to a solution
    falling = len(run.losses) > 3 and (np.diff(run.losses[-4:]) < 0).all() and run.losses[-1] <= np.nanmin(run.losses)
    falling |= 0 <= run.losses[-1] < 0.8 * run.losses[0]
    return set() if solved or (not run.final and (run.span < 20 or falling)) else ran_away
