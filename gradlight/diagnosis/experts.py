"""`idle_experts`: some of a mixture's experts get no gradient, while the others go on."""

from typing import Any

import numpy as np

from gradlight.diagnosis.base import Finding, Sampled, during, finding, span
from gradlight.events.text import listed

LEAST_CHECKUPS = 5  # in a row
LEAST_UPDATES = 30  # a new router may need that long to find its experts
IDLE_SHARE = 0.5
BUSY = 0.6  # how often the others must be used. With many experts and few tokens, any one is idle by chance.


def members(sampled: Sampled) -> tuple[str, ...]:
    """The prefixes of the experts that are modules, in groups of which some member is in use."""
    groups = [group for _, seen in sampled.checkups.having("experts")[-LEAST_CHECKUPS:] for group in seen.values()]
    return tuple({f"{name}." for group in groups if any(group["active"]) for name in group.get("members", ())})


def idle_experts(sampled: Sampled) -> list[Finding]:
    seen, found = sampled.need("experts").having("experts"), []
    for name, last in seen[-1][1].items() if seen else ():
        rows = [
            (step, own[name]["active"])
            for step, own in seen
            if len(own.get(name, {}).get("active", ())) == len(last["active"])
        ]
        rows = [(step, active) for step, active in rows if any(active)]
        if len(rows) < LEAST_CHECKUPS or (not sampled.final and sampled.checkups.span < LEAST_UPDATES):
            continue
        steps, active = np.array([step for step, _ in rows]), np.array([active for _, active in rows], bool)
        idle: Any = ~active[-LEAST_CHECKUPS:].any(0)
        if idle.mean() < IDLE_SHARE:  # a few are trouble only if they have never been used
            idle = ~active.any(0) & (len(rows) >= 3 * LEAST_CHECKUPS)
        if not idle.any() or active[-LEAST_CHECKUPS:, ~idle].mean() < BUSY:
            continue
        used = np.flatnonzero(active[:, idle].any(1))
        since, places = steps[used[-1] + 1 if len(used) else 0 :], np.flatnonzero(idle).tolist()
        layers = [last["members"][place] for place in places] if "members" in last else [name]
        who = listed(layers) if "members" in last else f"slices {listed(places, 8)}"
        what = (
            f"{len(places)} of the {len(idle)} experts in {name} ({who}) get no gradient in any of "
            f"{len(since)} check-ups "
            f"of {during(since)}, while the others do."
        )
        remedy = "Add or strengthen a load-balancing loss, and check the router's initialisation and bias."
        found.append(finding("idle_experts", layers, span(since), what, remedy, idle=places, experts=len(idle)))
    return found[:3]
