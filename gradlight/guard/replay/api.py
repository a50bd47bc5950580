"""Runs an incident's step again, and says where it went wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from gradlight.comm.scope import distributed
from gradlight.events.text import printable
from gradlight.guard.packing import random_state, set_random_state
from gradlight.guard.replay.growth import NOTABLE, first_grown
from gradlight.guard.replay.rerun import Outcome, Rerun
from gradlight.guard.replay.site import Site
from gradlight.guard.replay.stand_in import StandIn, States
from gradlight.guard.storage import Stored
from gradlight.stats.tally import summarize


@dataclass(frozen=True, repr=False)
class ReplayReport:
    """`origin` has `rank`, `batch`, `microbatch`, `phase`, `module`, `op`, `file` and `line`."""

    reproduced: bool
    origin: Site | None
    text: str

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


def replay_on(stored: Stored, stand_in: Callable[[int, list[States]], StandIn]) -> ReplayReport:
    """`stand_in` is called with each replica's first rank, and with the `State`s of each of its stages."""
    facts, replicas = stored.summary, stored.summary["layout"]["replicas"]
    if facts["communicates"] and not (distributed() and dist.get_world_size() == replicas):
        raise ValueError(
            f"in this step {replicas} replicas sent each other tensors. Call replay on {replicas} ranks of a process "
            "group, or use `gradlight replay`."
        )
    device = torch.device("cuda" if facts["device"] == "cuda" and torch.cuda.is_available() else "cpu")
    before = random_state(device)
    try:
        with torch.compiler.set_stance("force_eager"), torch.enable_grad():
            own = [dist.get_rank()] if facts["communicates"] else range(replicas)
            outcomes = [Rerun(stored, stand_in, replica).run() for replica in own]
    finally:
        set_random_state(before, device)
    if facts["communicates"]:
        everyone: list[Any] = [None] * replicas
        dist.all_gather_object(everyone, outcomes[0])
        outcomes = everyone
    origin, lines = (_spike if facts["kind"] == "spike" else _nonfinite)(facts, outcomes)
    if origin is None:
        lines += _excuses(facts, device)
    return ReplayReport(origin is not None, origin, "\n".join([printable(facts["message"]), "", *lines]))


def _nonfinite(facts: dict[str, Any], outcomes: list[Outcome]) -> tuple[Site | None, list[str]]:
    culprits = [culprit for outcome in outcomes for culprit in outcome.culprits]
    if not culprits:
        return None, ["The step did not reproduce: this time its loss and gradients are finite."]
    first = min(
        culprits, key=lambda c: (c.remote, c.site.batch, c.site.microbatch, c.site.phase == "backward", c.order)
    )
    if first.site.phase in ("batch", "weights"):
        return first.site, [f"The {first.what} was already in the {first.site.phase}:", first.site.describe()]
    return first.site, [f"The first {first.what} was made here:", first.site.describe()]


def _spike(facts: dict[str, Any], outcomes: list[Outcome]) -> tuple[Site | None, list[str]]:
    names = {name for outcome in outcomes for name in outcome.grads}
    totals = (sum(outcome.grads[name] for outcome in outcomes if name in outcome.grads) for name in names)
    norm = math.hypot(*(summary.norm for summary in summarize(totals)))  # type: ignore[arg-type]
    if not facts["norm"] / 2 < norm < facts["norm"] * 2:
        return None, [f"The step did not reproduce: this time the gradient's norm is {norm:.3g}."]
    worst, *others = sorted((part for outcome in outcomes for part in outcome.parts), key=lambda part: -part.norm)
    where = worst.where
    lines = [f"Rank {where.rank} carried it, in micro-batch {where.microbatch} of accumulated batch {where.batch}"]
    lines[0] += f": a norm of {worst.norm:.3g}, and the next largest has {others[0].norm:.3g}." if others else "."
    if others and worst.norm < 2 * others[0].norm:
        lines = [
            f"No one rank or micro-batch carried it: the largest two have {worst.norm:.3g} and {others[0].norm:.3g}."
        ]
    lines.append(first_grown(facts["recent"], outcomes[0].order))
    if worst.swelling > NOTABLE:
        lines.append(
            f"It was already in the batch, whose values are {worst.swelling:.3g} times those of the step before."
        )
        return Site(where.rank, where.batch, where.microbatch, "batch"), lines
    lines += [f"It grew most here, by {worst.gain:.3g} times:", worst.gain_site.describe()]
    return worst.gain_site, lines


def _excuses(facts: dict[str, Any], device: torch.device) -> list[str]:
    reasons = []
    if not facts.get("frozen_weights", facts["weights"]):
        reasons.append(
            f"The incident holds no {'frozen ' if facts['weights'] else ''}weights, so the module's own were used."
        )
    if facts["device"] != device.type:
        reasons.append(f"It ran on {facts['device']}, whose random numbers and rounding differ from {device.type}'s.")
    return reasons or ["The code may have changed, or the step depends on compiled kernels, hooks or faulty hardware."]
