"""The forward pass: `input_scale`, `activation_scale`, `attention_logits`, `saturated` and `dead_units`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradlight.diagnosis.base import Finding, NotChecked, Sampled, during, finding, span
from gradlight.diagnosis.checkups import Checkups, median

LEAST_CHECKUPS = 3
LARGE_INPUT, SMALL_INPUT = 20.0, 0.02  # root mean square; one-hot inputs have a small one, so see `input_scale`
HUGE = 50.0  # mean magnitude of a layer's output
GROWTH = 100.0
# Pretrained models are healthy with logits in the hundreds. Published runs diverged past 1e4.
LARGE_LOGIT = {"fresh": 150.0, "pretrained": 1e4}
SATURATED = {"from the start": 0.5, "later": 0.9}
DEAD = 0.75
LEAST_CHANCES = 64  # values that a unit must have given before it is called dead


def _where_seen(check: Callable[[Sampled, Checkups], list[Finding]]) -> Callable[[Sampled], list[Finding]]:
    """A finding stands even if part of the forward pass was hidden, as by torch.compile. With none, the kind is then
    reported as not checked."""

    def checked(sampled: Sampled) -> list[Finding]:
        checkups = sampled.need("forward")
        if len(sampled.gradients.run.checkups()) < LEAST_CHECKUPS and not sampled.final:
            return []
        if not (found := check(sampled, checkups)):
            sampled.need_forward()
        return found

    return checked


def _layers(sampled: Sampled, *modules: str) -> list[str]:
    return list(
        dict.fromkeys(name for module in modules if module for name in (module, *sampled.parameters_of(module)))
    )


def _lasting(checkups: Checkups, holds: Any) -> Any:
    """The steps of the final stretch of check-ups in which it holds."""
    fails = np.flatnonzero(~holds[:-1])
    return checkups.steps[fails[-1] + 1 if len(fails) else 0 :]


@_where_seen
def input_scale(sampled: Sampled, checkups: Checkups) -> list[Finding]:
    columns = (median(checkups.known("inputs", column), 0) for column in ("rms", "mean", "largest"))
    for name, rms, mean, largest in zip(checkups.names("inputs"), *columns, strict=True):
        if rms > LARGE_INPUT or (0 < rms < SMALL_INPUT and largest < 4 * SMALL_INPUT):
            what = (
                f"The inputs of {name} have a typical size of {rms:.3g} (mean {mean:.3g}, largest {largest:.3g}) in "
                f"{during(checkups.steps)}, where its initialisation expects about 1."
            )
            remedy = "Standardise the inputs: subtract their mean, and divide by their standard deviation."
            return [
                finding("input_scale", _layers(sampled, name), span(checkups.steps), what, remedy, rms=rms, mean=mean)
            ]
    return []


def huge_from_the_start(checkups: Checkups) -> bool:
    first = checkups.known("layers", "size")[0]
    return bool(checkups.look_fresh and checkups.from_the_start and np.nanmax(first, initial=0) > HUGE)


@_where_seen
def activation_scale(sampled: Sampled, checkups: Checkups) -> list[Finding]:
    names, sizes = checkups.names("layers"), checkups.known("layers", "size")
    if not names:
        return []
    first, last = np.nan_to_num(sizes[0]), np.nan_to_num(sizes[-1])
    if huge_from_the_start(checkups):
        start, top = int(np.argmax(first > min(first.max() ** 0.5, HUGE / 5))), int(first.argmax())
        what = (
            f"Activations are huge from the start: a mean size of {first[start]:.3g} at {names[start]}, where "
            "that begins"
        )
        what += "." if top == start else f", and {first[top]:.3g} at {names[top]}."
        remedy = "Use a smaller initialisation, such as 1/sqrt(fan_in), or add normalisation."
        evidence = {"size": first[start], "largest": first[top]}
        return [
            finding("activation_scale", _layers(sampled, names[start]), span(checkups.steps), what, remedy, **evidence)
        ]
    growth = last / np.maximum(first, 1)
    rising = last > 1.2 * np.nan_to_num(sizes[max(len(sizes) - 4, 0)])
    if not ((growth > GROWTH) & rising & (first > 0)).any():
        return []
    start, top = int(np.argmax(growth > growth.max() ** 0.5)), int(growth.argmax())
    what = (
        f"Activations keep growing, beginning at {names[start]}: from a mean size of {first[start]:.3g} to "
        f"{last[start]:.3g} in {during(checkups.steps)}, and up to {last[top]:.3g} at {names[top]}."
    )
    remedy = (
        "Add normalisation or weight decay, lower the learning rate, and make sure that the targets are standardised."
    )
    evidence = {"first": first[start], "size": last[start], "largest": last[top]}
    return [finding("activation_scale", _layers(sampled, names[start]), span(checkups.steps), what, remedy, **evidence)]


@_where_seen
def attention_logits(sampled: Sampled, checkups: Checkups) -> list[Finding]:
    names, logits = checkups.names("attention"), np.nan_to_num(checkups.known("attention", "logit"))
    limit = LARGE_LOGIT["fresh"] if checkups.look_fresh else np.maximum(LARGE_LOGIT["pretrained"], 3 * logits[0])
    if not (large := (logits[-2:] > limit).all(0)).any():
        return []
    worst = int(np.argmax(logits[-1] * large))
    steps = _lasting(checkups, (logits > limit)[:, worst])
    what = (
        f"The largest attention logit of {names[worst]} is {logits[-1, worst]:.3g} at step {steps[-1]}, from "
        f"{logits[0, worst]:.3g} at step {checkups.steps[0]}, so its softmax is one-hot and passes almost no gradient."
    )
    remedy = "Scale the logits by 1/sqrt(head size), normalise queries and keys, or lower the learning rate."
    layers = [names[worst], *(name for name, flag in zip(names, large, strict=True) if flag and name != names[worst])]
    return [
        finding(
            "attention_logits", layers, span(steps), what, remedy, max_logit=logits[-1, worst], first=logits[0, worst]
        )
    ]


def _has_learned(checkups: Checkups) -> bool:
    losses = checkups.series("recent_loss")
    return bool(checkups.against_guessing < 0.5 or np.nanmean(losses[-2:]) < 0.5 * np.nanmean(losses[:3]))


@_where_seen
def saturated(sampled: Sampled, checkups: Checkups) -> list[Finding]:
    names, shares = checkups.names("units"), np.nan_to_num(checkups.known("units", "saturated"))
    # Training saturates an output that it is sure of, and a pretrained model may come that way.
    flags = (shares[: LEAST_CHECKUPS + 1] > SATURATED["from the start"]).all(0) & (
        shares[-1] > SATURATED["from the start"]
    )
    flags &= (
        checkups.look_fresh and checkups.from_the_start and not median(checkups.series("against_guessing")[:3]) < 0.5
    )
    if not _has_learned(checkups) and len(checkups) >= 2 * LEAST_CHECKUPS:
        flags |= (shares[-LEAST_CHECKUPS:] > SATURATED["later"]).all(0) & (shares[0] < SATURATED["from the start"])
    if not flags.any():
        return []
    first = int(flags.argmax())
    steps, fed_by = (
        _lasting(checkups, shares[:, first] > SATURATED["from the start"]),
        checkups.latest("units", "layer")[names[first]],
    )
    others = f", as in {flags.sum() - 1} later layers" if flags.sum() > 1 else ""
    what = (
        f"{shares[-1, first]:.0%} of the tanh or sigmoid values of {names[first]} lie where the slope is nearly "
        f"zero in {during(steps)}{others}."
    )
    remedy = f"Make {fed_by or 'their input'} smaller, by its initialisation or by normalisation, or use ReLU or GELU."
    return [
        finding("saturated", _layers(sampled, names[first], fed_by), span(steps), what, remedy, share=shares[-1, first])
    ]


@_where_seen
def dead_units(sampled: Sampled, checkups: Checkups) -> list[Finding]:
    if checkups.span < (2 if sampled.final else 30):
        raise NotChecked("the run is too short")
    names, shares = checkups.names("units"), np.nan_to_num(checkups.known("units", "dead"))
    chances, sizes = (np.nan_to_num(checkups.known("units", column))[-1] for column in ("chances", "size"))
    flags = (shares[-2:] >= DEAD).all(0) & (chances >= LEAST_CHANCES) & (sizes >= 8)
    if not checkups.look_fresh:  # a pretrained layer may have units for other data than this
        flags &= shares[min(LEAST_CHECKUPS, len(shares) - 1)] < 0.5
    if not flags.any():
        return []
    first = int(flags.argmax())
    steps, fed_by = _lasting(checkups, shares[:, first] >= DEAD), checkups.latest("units", "layer")[names[first]]
    others = f", as in {flags.sum() - 1} later layers" if flags.sum() > 1 else ""
    what = (
        f"{shares[-1, first]:.0%} of the {sizes[first]:.0f} units of {names[first]} never fire in "
        f"{during(steps)}{others}, "
        "so they get next to no gradient."
    )
    remedy = (
        f"Check the bias and initialisation of {fed_by or 'the layer before'}, lower the learning rate, or use a "
        "leaky activation."
    )
    evidence = {"share": shares[-1, first], "units": int(sizes[first])}
    return [finding("dead_units", _layers(sampled, names[first], fed_by), span(steps), what, remedy, **evidence)]
