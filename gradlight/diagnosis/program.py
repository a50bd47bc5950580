"""Facts about the training code: `not_optimized`, `stale_gradient`, `eval_mode` and `double_activation`."""

import math
from collections import Counter

from gradlight.diagnosis.base import Finding, Sampled, during, finding, span
from gradlight.events.text import listed

LEAST_ORPHANED = 3  # check-ups. A tensor outside the model may be a loss's own, which is not used in every step.


def not_optimized(sampled: Sampled) -> list[Finding]:
    checkups = sampled.need("strays")
    strays, orphans = checkups.having("strays"), checkups.having("orphans")
    count = len(orphans[-1][1]) if len(orphans) >= LEAST_ORPHANED and len(orphans) > len(checkups) // 2 else 0
    if not strays and not count:
        return []
    names, steps = (
        list(dict.fromkeys(name for _, own in strays for name in own)),
        [step for step, _ in strays or orphans],
    )
    said = []
    if names:
        said.append(
            f"{listed(names)} get gradients in {during(steps)}, but no optimizer holds them, so they never change."
        )
        remedy = "Give them to the optimizer, or set requires_grad=False if they are meant to stay."
    if count or (strays and orphans):
        shapes = orphans[-1][1]
        said.append(
            f"The optimizer holds {len(shapes)} tensors that the model no longer uses, of shapes "
            f"{listed(list(map(tuple, shapes)))}."
        )
        remedy = "Make the optimizer after replacing, copying or moving the model's layers."
    evidence = {"without_optimizer": len(names), "unused_tensors": len(orphans[-1][1]) if orphans else 0}
    return [finding("not_optimized", names, span(steps), " ".join(said), remedy, **evidence)]


def stale_gradient(sampled: Sampled) -> list[Finding]:
    if not (found := sampled.need("stale", least=2).having("stale")):
        return []
    steps, (last, sizes) = [step for step, _ in found], found[-1]
    names, norm = list(sizes), math.hypot(*sizes.values())
    what = (
        f"The gradients of {listed(names)} are not cleared between updates in {during(steps)}: at step "
        f"{last}, backward "
        f"added to old ones of norm {norm:.3g}."
    )
    remedy = "Call optimizer.zero_grad() before each update's first backward."
    return [finding("stale_gradient", names, span(steps), what, remedy, parameters=len(names), stale_norm=norm)]


def eval_mode(sampled: Sampled) -> list[Finding]:
    if not (found := sampled.need("in_eval").having("in_eval")):
        return []
    steps, roles = [step for step, _ in found], found[-1][1]
    counts = Counter(roles.values())
    what = (
        f"{listed(list(roles))} run in eval mode while they are trained, in {during(steps)}: "
        f"{' and '.join(f'{count} {role}' for role, count in counts.items())} modules."
    )
    remedy = "Call model.train() after loading a pretrained model and after each validation, or freeze that part."
    return [finding("eval_mode", list(roles), span(steps), what, remedy, **counts)]


def double_activation(sampled: Sampled) -> list[Finding]:
    if not (found := sampled.need("double_activation").having("double_activation")):
        if not any(each["operations"] for _, each in sampled.checkups.having("forward")):
            sampled.need_forward()
        return []
    steps, seen = [step for step, _ in found], found[-1][1]
    layers = [seen["module"]] if seen["module"] else [*sampled.checkups.depth][-1:] or sampled.gradients.params[-1:]
    expected = "log-probabilities" if seen["loss"] == "nll_loss" else "logits"
    what = (
        f"The loss, {seen['loss']}, expects {expected}, but in {during(steps)} it gets probabilities between 0 and 1 "
        f"from a {seen['activation']} after {listed(layers) or 'the last layer'}."
    )
    remedy = (
        "Use log_softmax there."
        if seen["loss"] == "nll_loss"
        else f"Remove that {seen['activation']}: the loss applies its own."
    )
    return [
        finding(
            "double_activation",
            layers,
            span(steps),
            what,
            remedy,
            loss=seen["loss"],
            activation=seen["activation"],
            checkups=len(found),
        )
    ]
