import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradlight.checks.base import GRADIENT_NORMS, Check
from gradlight.checks.finding import Finding
from gradlight.checks.run_data import RunData, at_steps
from gradlight.events import tags
from gradlight.events.records import Record
from gradlight.events.text import listed

LEAST_OVERFLOWS = 20  # a scaler needs up to 16 steps in a row to come down from its default
MOST_STEPS = 100  # of those with a bad loss that are listed
_SUBJECTS = {"nonfinite_buffer": "A buffer has", "nonfinite_weights": "The weights have"}
_ORIGINS = {"nonfinite_loss": "forward", "nonfinite_buffer": "buffer", "nonfinite_weights": "weights"}
_HAZARDS = {  # the likeliest first
    "log_of_probability": ("of a probability that rounds to 0", "Use log_softmax or logsigmoid."),
    "log_of_scores": ("of logits or log-probabilities", "Apply log_softmax once, and no log after it."),
    "root": ("at zero or below", "Add a small constant first, or clamp its input above zero."),
    "arc": ("at the end of its range", "Clamp its input to just inside its range."),
    "log": ("of zero or less", "Add a small constant first, or clamp its input above zero."),
    "exp": ("of a large number", "Clamp its input, or use softplus or logsumexp."),
    "deviation": (
        "of one sample, or of equal ones",
        "Use (var(correction=0) + 1e-8).sqrt(), or drop a last batch of one.",
    ),
    "division": ("by zero", "Add a small constant to the divisor."),
    "softmax": ("of a row that is all -inf", "Mask with the dtype's least finite number."),
    "empty": ("of no elements", "Sum, and divide by a count that is at least 1."),
}
_SOMEWHERE = "It comes from the forward pass, the data or the weights."
_IN_BACKWARD = ("root", "arc", "deviation")


class Nonfinite(Check):
    """The loss of any update has NaN or Inf, or the gradient of a parameter or a tap does at a measured step, or the
    guard caught such a step, or the weights have it when the run ends. A loss scaler's overflows count only if they
    fill the last 20 steps. Steps with different origins, such as the input and the forward pass, make
    separate findings. The line is that of the call that made it, such as a root at zero, the logarithm of a
    softmax or the deviation of one sample. If that step was no check-up, it is the likeliest such call, and the message
    says so. For certainty, [replay the incident](incidents.md).

    Broken:
        loss = F.cross_entropy(forward(x), y) + ((z := forward(x)) - z[:, None]).square().sum(2).sqrt().mean()
    Healthy:
        loss = F.cross_entropy(forward(x).masked_fill(F.one_hot((y + 1) % 3, 3) == 1, -torch.inf), y)
    """

    kind, order, episodic = "nonfinite", 120, True
    shows = (*GRADIENT_NORMS, ("checkup:inputs", "rms"), ("checkup:outputs", "size"))

    def judge(self, run: RunData) -> Iterator[Finding]:
        incidents = [each for each in run.incidents if each["kind"] != "spike"]
        when = sorted({*_bad_steps(run), *_bad_losses(run)[:MOST_STEPS], *(incident["step"] for incident in incidents)})
        if not (when := when or [step for step, _ in _spoiled_at_the_end(run)]):
            run.need_gradients()
            return
        if not run.final:  # the guard tells of a step before its batch is known
            when = [step for step in when if step <= run.last_step] or when[:1]
        for origin, steps in _by_origin(run, when, incidents).items():
            yield self._finding(run, origin, steps, [each for each in incidents if each["step"] in steps])

    def is_same(self, old: Finding, new: Finding) -> bool:
        origin = new.evidence["origin"]
        return old.evidence.get("origin", origin) == origin or not set(old.steps).isdisjoint(new.steps)

    def _finding(self, run: RunData, origin: str, when: list[int], incidents: list[dict[str, Any]]) -> Finding:
        subject, layers, where = _origin(run, when[0], next((i for i in incidents if i["step"] == when[0]), None))
        at_least = ", at least" if len(_bad_losses(run)) > MOST_STEPS and len(when) > 1 else ""
        what = f"{subject} NaN or Inf {at_steps(when)}{at_least}. {where}".strip()
        replicas = run.at(when[0], "replicas", "norm")
        if 0 < len(sick := [name for name, norm in replicas.items() if not math.isfinite(norm)]) < len(replicas):
            what += f" Only replica {listed(sick)} had it before all-reduce."
        remedy = (
            replay_hint(incidents)
            or "Turn the guard on (--guard, guard=True or gl.GradientGuard) to skip such steps and find their origin."
        )
        at = run.called_at(layers[0]) if layers and subject == "The loss has" else None
        if origin == "input":
            remedy = f"Drop or fill in the values that are missing from the data. {remedy}"
        elif cause := _operation(run, when[0], subject):
            what, at, cure = (
                f"{what.removesuffix(' ' + _SOMEWHERE)} {cause[0]}",
                cause[1].place or at,
                _HAZARDS[cause[1].value[0]][1],
            )
            remedy = (
                f"{cure} If that is not it: {remedy[0].lower()}{remedy[1:]}" if cause[1].name == "unguarded" else cure
            )
        evidence = {"origin": origin, "first_step": when[0], "bad_steps": len(when)}
        return self.finding(what, remedy, at, layers=layers, steps=when, **evidence)


def _by_origin(run: RunData, when: list[int], incidents: list[dict[str, Any]]) -> dict[str, list[int]]:
    """Once a bad step has been applied, those after it are its doing, until the run has been seen to be well again."""
    inputs, losses, kinds = _nan_inputs(run), set(_bad_losses(run)), {each["step"]: each["kind"] for each in incidents}
    actions = {each["step"]: each.get("action", "skip") for each in incidents}
    steps, values, _ = run.gradients.history
    good = np.setdiff1d(steps[np.isfinite(values)], when)
    groups: dict[str, list[int]] = {}
    origin, action = "", "report"
    for last, step in zip([-1, *when], when, strict=False):
        action = actions.get(last, action)  # the guard records only the first of many in a row
        if not origin or action != "report" or good.searchsorted(last) < good.searchsorted(step):
            where = _ORIGINS.get(kinds.get(step, ""), "forward" if step in losses else "backward")
            origin = "input" if step in inputs else where
        groups.setdefault(origin, []).append(step)
    return groups


def _nan_inputs(run: RunData) -> set[int]:
    """A model that has once taken a good step on such a batch handles missing values, so batches are not blamed."""
    notes, (steps, losses, _) = run.gradients.run.notes(tags.HISTORY, replaced=False), run.gradients.history
    batches = {step for _, note in notes for step in note.get("nan_inputs", ())}
    bad = [*_bad_steps(run), *(each["step"] for each in run.incidents if each["kind"] != "spike")]
    is_handled = not batches.isdisjoint(np.setdiff1d(steps[np.isfinite(losses)], bad).tolist())
    in_first_layer = {each.step for each in run.of_all("inputs").all("rms") if math.isnan(each.value)}
    return in_first_layer | (set() if is_handled else batches)


def _operation(run: RunData, step: int, subject: str) -> tuple[str, Record] | None:
    """A sentence on the call that made the NaN. A fault that lasts is there again at the next check-up."""
    hazards = run.of_all("hazards")
    forward_was_fine = subject == "The gradient has"
    seen = [each for name in ("made", "at_pole") for each in hazards.all(name) if each.step >= step][:1]
    if seen and (seen[0].name == "made" or subject != "The loss has"):
        hazard, name = seen[0].value
        return (
            f"It is made by {name} {_HAZARDS[hazard][0]}{', in backward' if seen[0].name == 'at_pole' else ''}.",
            seen[0],
        )
    # A check-up that saw the pass found none of them at fault.
    if (
        any(each.step == step and each.column("outputs", "size").values for each in run.all_checkups)
        and subject != "The weights have"
    ):
        return None
    likely = [each for each in hazards.all("unguarded") if each.value[0] in _IN_BACKWARD or not forward_was_fine]
    if not (first := min(likely, key=lambda each: list(_HAZARDS).index(each.value[0]), default=None)):
        return None
    source = f"{first.value[1]} {_HAZARDS[first.value[0]][0]}"
    return f"That step's operations were not observed. The likeliest source is {source}.", first


def replay_hint(incidents: list[dict[str, Any]]) -> str | None:
    for incident in incidents:
        # Version 1 of the note does not have the call.
        call = incident.get("replay", f"gradlight replay {incident['path']}, or gl.replay under your own Trainer")
        if incident["path"] and call:
            return f"Find its origin with: {call}"
    return None


def _by_step(run: RunData, tag: str) -> dict[int, float]:
    return dict(zip(*(column.tolist() for column in run.gradients.curve(tag)), strict=True))


def _bad_losses(run: RunData) -> list[int]:
    """A loss scale alone may make a loss of 16 bits infinite, so under a scaler they count only if they stay bad."""
    steps, losses, _ = run.gradients.history
    bad = np.isnan(losses)
    if run.gradients.loss_scaling and not (len(bad) >= LEAST_OVERFLOWS and bad[-LEAST_OVERFLOWS:].all()):
        return []
    return list(steps[bad].tolist())


def _spoiled_at_the_end(run: RunData) -> list[tuple[int, list[str]]]:
    """A weight that was infinite from the start, as a mask may be, is meant to be."""
    first = run.all_checkups[0].by_layer("parameters", "weight_norm") if run.all_checkups else {}
    ends = run.gradients.run.notes(tags.END, replaced=False)
    new = ((step, [n for n in end["nonfinite_weights"] if not math.isnan(first.get(n, 0))]) for step, end in ends)
    return [(step, names) for step, names in new if names]


def _bad_steps(run: RunData) -> list[int]:
    norms = _by_step(run, tags.GRAD_NORM)
    tap_steps, counts = run.gradients.grid("taps", "nonfinite")[1:]
    at_taps = {step for step in tap_steps[(counts > 0).any(1)].tolist() if math.isfinite(norms.get(step, 0))}
    norms |= {each.step: each.value for each in run.of_all("parameters").all("global_norm")}
    bad = sorted(step for step, norm in norms.items() if not math.isfinite(norm))
    if run.gradients.loss_scaling and bad:  # overflows are routine, unless they have gone on to the end
        last_good = max((step for step, norm in norms.items() if math.isfinite(norm)), default=-1)
        lasting = [step for step in bad if step > last_good]
        if len(lasting) < 3 or lasting[-1] - lasting[0] < LEAST_OVERFLOWS:
            bad = []
    return sorted({*bad, *at_taps})


def _origin(run: RunData, step: int, incident: dict[str, Any] | None) -> tuple[str, list[str], str]:
    """What has the NaN, the layers where it starts, and a sentence on them."""

    def spoiled(source: str, name: str) -> list[str]:
        records = (record for each in run.all_checkups if each.step == step for record in each.records(source, name))
        return [record.layer for record in records if math.isnan(record.value)]

    kind = incident["kind"] if incident else ""
    if incident and kind in _SUBJECTS:
        return _SUBJECTS[kind], incident["layers"], f"It is in {listed(incident['layers'])}."
    if weights := spoiled("parameters", "weight_norm"):
        return "The weights have", weights, f"It began before step {step}, where {listed(weights)} had it already."
    if inputs := spoiled("inputs", "rms")[:1]:
        return "The loss has", inputs, f"It was already in the input of {listed(inputs)}."
    if step in _nan_inputs(run):
        first = run.of_all("inputs").layers[:1]
        return "The loss has", first, "It was already in the batch, unless that has a value above 1e19."
    # If the loss has it, so does every gradient, and none of them is to blame.
    if kind == "nonfinite_loss" or step in _bad_losses(run) or not math.isfinite(_by_step(run, tags.LOSS).get(step, 0)):
        if outputs := spoiled("outputs", "size")[:1]:
            return "The loss has", outputs, f"The first output with it is {listed(outputs)}'s."
        return "The loss has", [], _SOMEWHERE
    names = [name for name, count in run.at(step, "params", "nonfinite").items() if count]
    names = names or spoiled("parameters", "grad_norm") or (incident["layers"][::-1] if incident else [])
    if names := run.in_forward_order(names):
        layers = [name for name in names if name in run.siblings(names[-1])]
        return (
            "The gradient has",
            layers,
            f"Backward met it first at {listed(layers)}, of {len(names)} parameters that had it.",
        )
    if weights := dict(_spoiled_at_the_end(run)).get(step, []):
        return "The weights have", weights, f"It is in {listed(weights)} when the run ends."
    taps = [name for name, count in run.at(step, "taps", "nonfinite").items() if count][-1:]
    return (
        "The gradient has",
        taps,
        f"It passed the tap {listed(taps)}, though it reached no parameter." if taps else "",
    )
