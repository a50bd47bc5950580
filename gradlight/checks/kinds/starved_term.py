from collections.abc import Iterator

import numpy as np

from gradlight.checks.arrays import median
from gradlight.checks.base import Check
from gradlight.checks.finding import Finding
from gradlight.checks.probes.losses import Progress, progress
from gradlight.checks.records import Records
from gradlight.checks.run_data import TOO_SHORT, RunData, during
from gradlight.events.text import listed

LEAST_CHECKUPS, LEAST_UPDATES = 6, 100  # in the later half of the check-ups, on which it is judged
# The norm of the term's gradient over that of the others' sum: usually, in most check-ups, and in its best block.
# Adam scales each parameter by itself, so a term that leads in one block is heard there.
USUAL_RATIO, MOST_RATIO, BEST_RATIO = 0.03, 0.1, 0.25
MOST_CHECKUPS = 0.8
SMALL = 0.101  # a weight or a value up to a tenth, however that was rounded
DWARFED = 100  # how many times its own value another term's was at first


class StarvedTerm(Check):
    """A [loss term's](terms.md) gradient is under 3% of the other terms' in the layers that they share,
    **and** its value is not improving, **and** it is not a regulariser. Or it is no better than guessing, and was under
    a tenth of theirs at the start, or has lost to a penalty such as a VAE's KL term. Raise the term's weight. The line
    is that of `gl.terms` or, in a plain sum of up to six terms, the term's own. A small gradient is no fault in a term
    whose weight or value is 0.1 or less, so a term that you gave too low a weight is missed. It is judged on the later
    half of the check-ups, which takes about 160 updates.

    Broken:
        inputs = torch.randn(300, 32, 8)
        loss = F.cross_entropy(out := forward(x), y) + F.mse_loss(out[:, 0], 1000 * x[:, 7])
    Healthy:
        inputs = torch.randn(300, 32, 8)
        loss = F.cross_entropy(out := forward(x), y) + F.mse_loss(out[:, 0], x[:, 7])
    """

    kind, order, signals = "starved_term", 170, ("terms",)
    shows = (("term", "norm"), ("checkup:junctions", "ratio"))

    def judge(self, run: RunData) -> Iterator[Finding]:
        """A small gradient alone is no fault. A regulariser is small on purpose, a term that is being met has little
        left to ask for, and an adversary's rests at chance. So the term must also be of ordinary size, and failing."""
        terms = run.need("terms")
        terms = terms if terms.layers or terms.all("refused") else run.need("junctions")
        steps, found = _steps_to_judge(run, terms), []
        rows = np.isin(run.checkup_steps, steps)
        ratios, best, weights, values = map(terms.values, ("ratio", "best", "weight", "value"))
        firsts = [float(median(own[~np.isnan(own)][:3])) for own in values.T]
        for place, term in enumerate(terms.layers):
            ratio, early = float(median(ratios[rows, place])), float(median(ratios[:6, place]))
            first, now = firsts[place], float(median(values[rows, place][-3:]))
            if (fit := _guessing(run, terms, term)) and (penalty := _penalty_that_won(terms, term, now)) and ratio < 10:
                found.append(self._describe_collapse(terms, term, penalty, fit, steps))
                continue
            if fit and early < MOST_RATIO and np.fmin.reduce(weights[:, place]) > SMALL:
                found.append(self._describe(terms, term, run.checkup_steps[:6].tolist(), early, first, now))
                continue
            lasting = np.mean(ratios[rows, place] < MOST_RATIO) >= MOST_CHECKUPS
            if not (ratio < USUAL_RATIO and lasting and median(best[rows, place]) < BEST_RATIO):
                continue
            ordinary = now > SMALL and np.fmin.reduce(weights[rows, place]) > SMALL
            # A value that only fails to fall may be at its floor, unless the scales were far apart at the start.
            stuck = run.from_the_start and run.looks_fresh and now > first / 2 and max(firsts) > DWARFED * first
            if ordinary and (now > 2 * first or stuck):
                found.append(self._describe(terms, term, steps, ratio, first, now))
        yield from found[:3]

    def _describe(self, terms: Records, term: str, steps: list[int], ratio: float, first: float, now: float) -> Finding:
        blocks, other = terms.latest("blocks").get(term, []), terms.latest("largest")[term]
        where = f"the layers that they share ({listed(blocks)})" if blocks else "the layers that they share"
        what = (
            f"The gradient of the loss term {term} is {1 / ratio:.0f} times smaller than the others', chiefly that of "
            f"{other}, in {where}, as the median of {len(steps)} check-ups of {during(steps)}. Its value has gone "
            f"from {first:.3g} to {now:.3g}."
        )
        remedy = f"Multiply {term} by about {float(f'{1 / ratio:.1g}'):g}, or scale {other} down."
        evidence = {"term": term, "largest": other, "ratio": ratio, "first_value": first, "value": now}
        return self.finding(what, remedy, terms.place(term), layers=blocks, steps=steps, **evidence)

    def _describe_collapse(self, terms: Records, term: str, penalty: str, fit: Progress, steps: list[int]) -> Finding:
        what = (
            f"The loss term {term} is no better than guessing in {during(steps)}, while the penalty {penalty}, which "
            f"shares its layers, has fallen to {terms.latest('value')[penalty]:.2g}. The penalty has won."
        )
        remedy = f"Lower the weight of {penalty} tenfold or more"
        remedy += (
            f", or sum {term} over its {fit.fit.size} outputs."
            if fit.fit.family != "classes" and fit.fit.size > 1
            else "."
        )
        return self.finding(
            what, remedy, terms.place(term), steps=steps, term=term, largest=penalty, against_guessing=fit.ratio
        )

    def focus(self, finding: Finding) -> tuple[list[str], list[int]]:
        return [finding.evidence["term"], *finding.layers], finding.steps


def _guessing(run: RunData, terms: Records, term: str) -> Progress | None:
    """The term's comparison with its targets, if that is no better than guessing."""
    lines = [tuple(each) for each in terms.latest("compared_at").get(term, ())]
    fits = [each for each in run.derived(progress) if (place := each.records[-1].place) and place[:2] in lines]
    return fits[0] if fits and all(each.is_guessing for each in fits) else None


def _penalty_that_won(terms: Records, term: str, value: float) -> str | None:
    """The term's chief rival, if that has no targets, and has been driven to nothing."""
    other = terms.latest("largest").get(term)
    if other is None or terms.latest("compared_at").get(other):
        return None
    values = np.abs(terms.values("value")[:, terms.layers.index(other)])
    return other if median(values[-3:]) < min(value, np.nanmax(values)) / 10 else None


def _steps_to_judge(run: RunData, terms: Records) -> list[int]:
    measured, refused = sorted({*terms.by_step("value"), *terms.by_step("weight")}), terms.all("refused")
    if refused:
        run.require(len(refused) < len(measured) and refused[-1].step <= measured[-1], refused[-1].value)
    run.require(measured, "the loss is no sum of terms")
    later = measured[-max(LEAST_CHECKUPS, len(measured) // 2) :]
    run.require(len(later) >= LEAST_CHECKUPS and later[-1] - later[0] >= LEAST_UPDATES, TOO_SHORT)
    return later
