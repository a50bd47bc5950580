"""`starved_term`: a term of the loss has no say in the layers that it shares with the others.

A small gradient alone is no fault. A regulariser is small on purpose, a term that is being met has little left to ask
for, and an adversary's rests at chance. So the term must also be of ordinary size, and be failing.
"""

from typing import Any

import numpy as np

from gradlight.diagnosis.base import Finding, NotChecked, Sampled, during, finding, span
from gradlight.diagnosis.checkups import Checkups, median
from gradlight.events import tags
from gradlight.events.text import listed

LEAST_CHECKUPS, LEAST_UPDATES = 6, 100  # in the later half of the check-ups, on which it is judged
# The norm of the term's gradient over that of the others' sum: usually, in most check-ups, and in its best block.
# Adam scales each parameter by itself, so a term that leads in one block is heard there.
USUAL_RATIO, MOST_RATIO, BEST_RATIO = 0.03, 0.1, 0.25
MOST_CHECKUPS = 0.8
SMALL = 0.101  # a weight or a value up to a tenth, however that was rounded
DWARFED = 100  # how many times its own value another term's was at first


def starved_term(sampled: Sampled) -> list[Finding]:
    checkups = sampled.need("updates")
    if any(note["part"] == "the signal terms" for _, note in sampled.gradients.run.notes(tags.UNCHECKED)):
        raise NotChecked("it could not be measured")
    steps = _steps_to_judge(checkups)
    rows, found = np.isin(checkups.steps, steps), []
    ratios, best, weights, values = (checkups.known("terms", key) for key in ("ratio", "best", "weight", "value"))
    firsts = [float(median(own[~np.isnan(own)][:3])) for own in values.T]
    fresh = checkups.from_the_start and checkups.look_fresh
    for place, term in enumerate(checkups.names("terms")):
        ratio = float(median(ratios[rows, place]))
        lasting = np.mean(ratios[rows, place] < MOST_RATIO) >= MOST_CHECKUPS
        if not (ratio < USUAL_RATIO and lasting and median(best[rows, place]) < BEST_RATIO):
            continue
        first, now = firsts[place], float(median(values[rows, place][-3:]))
        ordinary = now > SMALL and np.nanmin(weights[rows, place]) > SMALL
        # A value that only fails to fall may be at its floor, unless the weights were random and the scales far apart.
        stuck = fresh and now > first / 2 and max(firsts) > DWARFED * first
        if ordinary and (now > 2 * first or stuck):
            found.append(_describe(checkups, term, steps, ratio, first, now))
    return found[:3]


def _steps_to_judge(checkups: Checkups) -> list[int]:
    measured, refused = [step for step, _ in checkups.having("terms")], checkups.having("terms_refused")
    if refused and (len(refused) >= len(measured) or refused[-1][0] > measured[-1]):
        raise NotChecked(refused[-1][1])
    if not measured:
        raise NotChecked("the loss is not summed by gl.terms")
    later = measured[-max(LEAST_CHECKUPS, len(measured) // 2) :]
    if len(later) < LEAST_CHECKUPS or later[-1] - later[0] < LEAST_UPDATES:
        raise NotChecked("the run is too short")
    return later


def _latest(checkups: Checkups, term: str, column: str) -> Any:
    tables = (dict(zip(table["names"], table[column], strict=True)) for _, table in checkups.having("terms")[::-1])
    return next(table[term] for table in tables if table.get(term) is not None)


def _describe(checkups: Checkups, term: str, steps: list[int], ratio: float, first: float, now: float) -> Finding:
    blocks, largest = _latest(checkups, term, "blocks"), _latest(checkups, term, "largest")
    where = f"the layers that they share ({listed(blocks)})" if blocks else "the layers that they share"
    what = (
        f"The gradient of the loss term {term} is {1 / ratio:.0f} times smaller than the others', chiefly that of "
        f"{largest}, in {where}, as the median of {len(steps)} check-ups of {during(steps)}. Its value has gone "
        f"from {first:.3g} to {now:.3g}."
    )
    remedy = f"Multiply {term} by about {float(f'{1 / ratio:.1g}'):g}, or scale {largest} down."
    evidence = {"term": term, "largest": largest, "ratio": ratio, "first_value": first, "value": now}
    return finding("starved_term", blocks, span(steps), what, remedy, **evidence)
