"""The few numbers that are taken of every update. It needs no torch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

LEAST_SAMPLES, ENOUGH_SAMPLES = 4, 32  # in a batch; and for a verdict, for which smaller batches are pooled
_UNFAMILIAR = 0.02  # a class that the model gives less than this share of an even chance, over the whole batch


class Match(NamedTuple):
    """How a batch's predictions go with its targets. What does not apply to its kind of loss is NaN."""

    samples: float
    skill: float  # 1 at best and 0 by chance: Cohen's kappa, or the share of the targets' variance that is explained
    confidence: float = math.nan  # the mean probability of the predicted class
    variety: float = math.nan  # the chance that two samples get different predictions
    regularity: float = math.nan  # how alike the outputs of samples with the same target are: 1 if equal, 0 by chance
    unfamiliar: float = math.nan  # the share of targets whose class the model does not expect at all
    accuracy: float = math.nan
    error: float = math.nan  # the standard error of `regularity`
    link: float = math.nan  # the same regularity of the inputs, in its own standard errors
    size: float = math.nan  # the root mean square of a regression's targets
    parts: Any = None  # of a small batch of classes: the arguments of `of_classes`, as lists

    @staticmethod
    def of_classes(answers: Any, scores: Any, inputs: Any) -> "Match | None":
        """Each argument has a column for each sample.

        Args:
            answers: the predicted class's probability, that class, the target, and the target's mean probability over
                the batch times the number of classes.
            scores: the log-probabilities of some classes.
            inputs: some of the inputs' values, or no rows.
        """
        confidence, predicted, targets, expected = answers
        if (count := len(targets)) < LEAST_SAMPLES:
            return None
        pairs = first, second = np.triu_indices(count, 1)
        variety, is_same = (predicted[first] != predicted[second]).mean(), targets[first] == targets[second]
        regularity, error = _regularity(scores - scores.mean(0), pairs, is_same)
        of_inputs, its_error = _regularity(inputs, pairs, is_same)
        unfamiliar = ~np.isin(targets, targets[expected >= _UNFAMILIAR]) & ~np.isin(targets, predicted)
        accuracy, luck = (predicted == targets).mean(), (predicted[:, None] == targets).mean()
        skill = (accuracy - luck) / (1 - luck) if luck < 1 else math.nan
        numbers = skill, confidence.mean(), variety, regularity, unfamiliar.mean(), accuracy, error
        parts = [each.tolist() for each in (answers, scores, inputs)] if count < ENOUGH_SAMPLES else None
        return Match(count, *map(float, (*numbers, of_inputs / its_error)))._replace(parts=parts)

    def pooled(self, earlier: "Match | None") -> "Match":
        if not (self.parts and earlier and earlier.parts) or [*map(len, self.parts)] != [*map(len, earlier.parts)]:
            return self
        return Match.of_classes(*(np.hstack(both) for both in zip(earlier.parts, self.parts, strict=True))) or self

    @staticmethod
    def of_values(outputs: Any, targets: Any) -> "Match | None":
        if len(targets) < LEAST_SAMPLES:
            return None
        with np.errstate(all="ignore"):
            skill = np.nan_to_num(1 - np.mean((outputs - targets) ** 2) / targets.var(), nan=-1)
            return Match(len(targets), max(float(skill), -1), size=float(np.sqrt(np.mean(targets**2))))


def _regularity(values: Any, pairs: Any, is_same: Any) -> tuple[float, float]:
    """With its standard error. `values` has a column for each sample, and `is_same` an entry for each of the pairs."""
    if not len(values) or is_same.sum() < 3 or not np.isfinite(values).all():
        return math.nan, math.nan
    centred = values - values.mean(1, keepdims=True)
    products = np.einsum("ci,cj->ij", centred, centred)
    if not products[pairs].std() > 0:
        return math.nan, math.nan
    likeness = products[pairs] / products.diagonal().mean()
    return likeness[is_same].mean() - likeness.mean(), likeness.std() / math.sqrt(is_same.sum())


class Vitals(NamedTuple):
    """One update on one rank, or on all. What was not seen is NaN."""

    step: int
    loss: float
    rate: float = math.nan  # the learning rate
    inputs: float = math.nan  # the root mean square of the batch's largest tensor
    scale: float = math.nan  # the loss scale
    stateless: bool = False  # whether the optimizer had no state
    groups: int = 0  # the optimizer's
    match: Match | None = None
    # Of several ranks: the one with the highest loss, to which `inputs` and `match` belong, and a typical other.
    rank: int = -1
    highest: float = math.nan
    others: float = math.nan
    others_inputs: float = math.nan
    bad_inputs: bool = False  # whether the norm of the batch's largest tensor is not finite, on any rank

    @property
    def worst(self) -> float:
        return self.loss if self.rank < 0 else self.highest


def merged(ranks: Mapping[int, Vitals]) -> Vitals:
    """Of the ranks that have a loss, as a pipeline's early stages do not. The rate is the first rank's."""
    first = ranks[min(ranks)]
    losses = sorted((own.loss, rank) for rank, own in ranks.items() if own.loss != -math.inf)
    shared: dict[str, Any] = {"rate": first.rate, "bad_inputs": any(own.bad_inputs for own in ranks.values())}
    if len(losses) < 2:
        return ranks[losses[0][1]]._replace(**shared) if losses else first
    (highest, rank), other = losses[-1], ranks[losses[(len(losses) - 2) // 2][1]]
    mean = sum(loss for loss, _ in losses) / len(losses)
    return ranks[rank]._replace(
        loss=mean, rank=rank, highest=highest, others=other.loss, others_inputs=other.inputs, **shared
    )
