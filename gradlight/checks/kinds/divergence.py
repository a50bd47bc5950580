from collections.abc import Iterator
from typing import Any

import numpy as np

from gradlight.checks.base import Check
from gradlight.checks.finding import Finding
from gradlight.checks.run_data import TOO_SHORT, RunData, at_steps
from gradlight.checks.symptoms import GRADIENT_TROUBLE
from gradlight.course.departure import CAUSES, OF_DATA, Change, Departure, described
from gradlight.course.usual import LEAST
from gradlight.events import tags
from gradlight.events.text import Place, listed

_APART, _MOST_ALIKE = 100, 3  # updates after which a cause that comes back is news again, and how often it is
RECOVER = "GradientGuard(on_divergence='recover')"
REMEDIES = {
    "rank": "Check the data, the preprocessing and the device of rank {where} from step {step} on.",
    "inputs": f"Check how the batches from step {{step}} on are loaded and normalised. {RECOVER} skips such batches.",
    "targets": f"Check the batches from step {{step}} on, and their targets. {RECOVER} skips such batches.",
    "batches": "Look at the batches from step {step} on.",
    "resume": "Save the optimizer's state_dict with the weights, and load it on resume. Or warm the rate up again.",
    "rate": "Keep the learning rate near {before:.2g}, at which the run learned.",
    "scale": "The gradients overflow in float16. Train in bf16, or keep the layers that overflow in float32.",
    "attention": "Normalise the queries and keys of {where}, or lower the learning rate.",
    "update": "Lower the learning rate of {where}, and look for what else changes its weights.",
    None: "Resume from before step {step} with a lower learning rate, or with gradient clipping.",
}


class Divergence(Check):
    """The loss had fallen, and then lost a third of that progress for six updates or more. The finding gives the step
    at which it [left its course, and what changed](divergence.md). The remedy and the line follow from the first
    change. With no such change, the loss must have exploded, or the model must have stayed as bad as it began for 50
    updates. So a curriculum, a new task and a warm restart are not reported. `evidence` has the `step`, the `cause`,
    the `timeline` of all changes, the `lr`, `back_at` and the guard's `incidents`. A cause that comes back after 100
    updates is a new finding, up to three times. Labels are judged for torch's cross-entropies and a gather from
    `log_softmax`, and the targets' size for `mse_loss` and its kin, if the loss is neither compiled nor checkpointed.
    That takes 32 samples, in batches of at least 4. Of accumulated batches, only the first is looked at.

    Broken:
        inputs = torch.randn(120, 32, 8)
        loss = F.cross_entropy(forward(x * (-100 if step >= 110 else 1)), y)
    Healthy:
        inputs = torch.randn(120, 32, 8)
        loss = F.cross_entropy(forward(x), (y + (step >= 110)) % 3)
    """

    kind, order, episodic, reach = "divergence", 72, True, "model"
    explains = (
        *GRADIENT_TROUBLE,
        *("large_updates", "activation_scale", "attention_logits", "outlier_rank", "imbalance", "idle_experts"),
    )
    shows = (("params", "norm"), ("checkup:parameters", "grad_norm"))

    def judge(self, run: RunData) -> Iterator[Finding]:
        notes = run.gradients.run.notes(tags.DIVERGENCE, replaced=False)
        departures = {note["step"]: Departure.decoded(note) for _, note in notes}.values()
        if not departures:
            run.need("run")
            run.require(run.gradients.follows_course, "the loss was not followed at every update")
            run.require(np.isfinite(run.gradients.history.losses).sum() > LEAST or run.span > LEAST, TOO_SHORT)
        episodes: list[list[Departure]] = []
        for each in departures:
            alike = [episode for episode in episodes if _cause_of(episode[0]) == _cause_of(each)]
            if alike and (len(alike) >= _MOST_ALIKE or each.step - alike[-1][-1].last_step < _APART):
                alike[-1].append(each)
            else:
                episodes.append([each])
        for first, *later in episodes:
            yield self._finding(run, first, later)

    def is_same(self, old: Finding, new: Finding) -> bool:
        return bool(old.evidence["step"] == new.evidence["step"])

    def _finding(self, run: RunData, departure: Departure, later: list[Departure]) -> Finding:
        cause, step = departure.cause, departure.step
        timeline = sorted(departure.changes, key=lambda each: (each != cause, each.step, each.order))
        what = f"The loss left its course at step {step}, and rose from {departure.usual:.3g} to {departure.peak:.3g}."
        for place, change in enumerate(timeline):
            when = "from" if change.cause in ("rate", "scale") else "by" if change.cause in CAUSES[-2:] else "at"
            what += f" {'Then' if place else 'First'}, {when} step {change.step}, {described(change)}."
        if cause is None:
            what += f" The learning rate had not risen, at {departure.rate:.2g}." * (departure.rate > 0)
            what += " The size of the inputs was as before." * (departure.has_inputs and not departure.is_harder)
        what += f" It was back at step {departure.back}." if departure.back is not None else ""
        what += f" It happened again at step {listed([each.step for each in later])}." if later else ""
        incidents = _incidents(run, departure)
        if saved := [each for each in incidents if each.get("replay")]:
            when = at_steps([each["step"] for each in saved])
            what += f" The guard has stored what happened {when}: {saved[0]['replay']}."
        facts = cause or Change("", step)
        remedy = REMEDIES[_cause_of(departure)].format(
            step=min(step, facts.step) if facts.cause in OF_DATA else step,
            before=facts.before,
            where=facts.where_in_words,
        )
        if facts.cause == "rate" and departure.back is None:
            remedy += f" Resume from before step {step}."
        if cause and cause.cause in OF_DATA and any(each["action"] == "skip" for each in incidents):
            remedy = remedy.partition(f" {RECOVER}")[0]
        return self.finding(
            what,
            remedy,
            _place(run, facts),
            layers=run.with_parameters(facts.where) if facts.cause in CAUSES[-2:] else [],
            steps=[at for each in (departure, *later) for at in (each.step, each.back) if at is not None],
            step=step,
            cause=_cause_of(departure),
            timeline=[change._asdict() for change in timeline],
            loss=departure.peak,
            usual_loss=departure.usual,
            lr=departure.rate,
            back_at=departure.back,
            incidents=[{key: each[key] for key in ("step", "kind", "action", "path")} for each in incidents],
        )


def _cause_of(departure: Departure) -> str | None:
    return departure.cause and departure.cause.cause


def _incidents(run: RunData, departure: Departure) -> list[dict[str, Any]]:
    steps = range(departure.step - 5, (departure.back or run.last_step) + 1)
    return [each for each in run.gradients.incidents if each["step"] in steps and not each["earlier"]]


def _place(run: RunData, cause: Change) -> Place | None:
    if cause.cause == "inputs" and (layers := run.of("inputs").layers):
        return run.of("inputs").place(layers[0])
    if cause.cause in OF_DATA:
        return seen.place if (seen := run.of("losses").last("seen")) else None
    if cause.cause == "attention":
        return run.of("attention").place(cause.where)
    return run.optimizer_at(cause.where)
