"""What is wrong with a run, from its event files alone."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gradlight.diagnosis import absence, activations, depth, episodes, experts, program, ranks, terms, training, updates
from gradlight.diagnosis.base import Finding, NotChecked, Sampled
from gradlight.events import tags
from gradlight.events.gradients import Gradients
from gradlight.events.reader import Run

# Causes stand before their symptoms.
KINDS: dict[str, Callable[[Sampled], list[Finding]]] = {
    "not_optimized": program.not_optimized,
    "stale_gradient": program.stale_gradient,
    "double_activation": program.double_activation,
    "replicas_apart": ranks.replicas_apart,
    "same_data": ranks.same_data,
    "eval_mode": program.eval_mode,
    "input_scale": activations.input_scale,
    "no_update": updates.no_update,
    "large_updates": updates.large_updates,
    "activation_scale": activations.activation_scale,
    "attention_logits": activations.attention_logits,
    "nonfinite": episodes.nonfinite,
    "saturated": activations.saturated,
    "vanishing": depth.vanishing,
    "exploding": depth.exploding,
    "idle_experts": experts.idle_experts,
    "starved_term": terms.starved_term,
    "unused": absence.unused,
    "dead": absence.dead,
    "dead_units": activations.dead_units,
    "outlier_rank": ranks.outlier_rank,
    "underflow": training.underflow,
    "epsilon": updates.epsilon,
    "spike": episodes.spike,
    "always_clipped": training.always_clipped,
    "slow_updates": updates.slow_updates,
}
EPISODES = ("nonfinite", "spike")  # the others are lasting conditions

# What each kind usually brings about. Those are left out when it is found.
_TROUBLE = {
    "saturated",
    "dead",
    "dead_units",
    "vanishing",
    "exploding",
    "spike",
    "always_clipped",
    "slow_updates",
    "epsilon",
    "starved_term",
}
_CONSEQUENCES = {
    "not_optimized": {"slow_updates", "no_update"},
    "stale_gradient": _TROUBLE
    | {"large_updates", "activation_scale", "attention_logits", "outlier_rank", "idle_experts"},
    "double_activation": {"slow_updates", "spike", "epsilon", "activation_scale", "vanishing"},
    "input_scale": _TROUBLE | {"large_updates", "activation_scale", "attention_logits"},
    "no_update": {"slow_updates", "epsilon", "always_clipped"},
    "large_updates": _TROUBLE | {"activation_scale", "attention_logits", "idle_experts"},
    "activation_scale": {"spike", "always_clipped", "slow_updates", "epsilon", "dead", "dead_units"},
    "attention_logits": {"spike", "always_clipped", "exploding"},
    "saturated": {"slow_updates", "epsilon", "dead", "always_clipped"},
    "vanishing": {"underflow", "epsilon", "slow_updates", "no_update", "dead_units"},
    "exploding": {"always_clipped", "slow_updates"},
    "unused": {"slow_updates"},
    "dead": {"dead_units", "slow_updates", "epsilon"},
    "dead_units": {"slow_updates"},
    "outlier_rank": {"always_clipped"},
    "underflow": {"slow_updates"},
    "epsilon": {"slow_updates"},
    "always_clipped": {"slow_updates"},
}


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]  # one for each cause, causes before symptoms
    checked: list[str]
    not_checked: dict[str, str]  # a kind, or a part of gradlight that failed, with the reason
    explained: set[str]  # the kinds that were found, and left out as another's consequence


def known_kinds(kinds: str | Iterable[str]) -> list[str]:
    listed = [kinds] if isinstance(kinds, str) else list(kinds)
    if unknown := [kind for kind in listed if kind not in KINDS]:
        raise ValueError(f"ignore takes kinds of finding, but got {unknown[0]!r}. The kinds are {', '.join(KINDS)}.")
    return listed


def diagnose(gradients: Gradients, *, ignore: Sequence[str] = (), final: bool = True) -> Diagnosis:
    """While a run trains (`final=False`), what a few more steps may still clear up is held back."""
    found, checked, not_checked = [], [], {}
    # The part is a kind of finding if the run's layout hides what that rests on.
    off = {note["part"]: note["reason"] for _, note in gradients.run.notes(tags.UNCHECKED)}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # medians of nothing
        sampled = Sampled(gradients, final)
        for kind, check in KINDS.items():
            try:
                if kind in (*ignore, *gradients.ignored):
                    raise NotChecked("it is turned off")
                if kind in off:
                    raise NotChecked(off.pop(kind))
                found += check(sampled)
                checked.append(kind)
            except NotChecked as reason:
                not_checked[kind] = str(reason)
    for part, reason_given in off.items():
        not_checked.setdefault(part, f"it failed and was switched off ({reason_given})")
    kinds = {finding.kind for finding in found}
    explained = kinds & {symptom for kind in kinds for symptom in _CONSEQUENCES.get(kind, ())}
    return Diagnosis([finding for finding in found if finding.kind not in explained], checked, not_checked, explained)


def find(gradients: Gradients) -> list[Finding]:
    return diagnose(gradients).findings


def findings(run: str | os.PathLike[str]) -> list[Finding]:
    """What is wrong with a run, without importing torch. `run` is as for `read`.

    Each finding has `kind`, `layers`, `steps`, `message`, `evidence`, `remedy` and `certain`. Causes come before
    their symptoms.
    """
    gradients = Gradients(Run.find(run))
    if not gradients:
        raise ValueError(f"{os.fspath(run)} has event files, but no gradlight data.")
    return find(gradients)
