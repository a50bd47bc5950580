"""How far two runs' numbers for one update are apart, for each tensor."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlight.diff.history import Floats, History, Rows, Update
from gradlight.events import tags
from gradlight.stats.columns import SUMS_AGREE

Mask = NDArray[np.bool_]
ONE_FACTOR = 0.05  # a factor explains a difference if it leaves at most this share of it
_FEWEST_ELEMENTS = 8  # in a smaller tensor, one factor may fit by chance
_CLEAR_SIGN = 1e-4  # a mean that is smaller than its rounding has no sign
_SMALLEST_MODULE = 1e-3  # beside the largest. Below that, a module's values may be nothing but rounding.
_OF_PARAMETERS = ("weights", "gradients", "updates")
# A parameter that has no row among these got no gradient, or was not updated.
_ABSENT_IS_ZERO = (("gradients", "statistics"), ("updates", "fingerprints"))


@dataclass
class Distances:
    """Between A's and B's tensors of one kind, as one source describes them.

    Attributes:
        a, b: their values, in the units of their rounding. The first `unsigned` columns are magnitudes.
        shares: each parameter's size beside its module's largest. A bias before a normalisation has a gradient of
            pure rounding, so a difference counts only in proportion with this.
        main: whether it is its module's largest parameter. Adam turns such a bias's rounding into full steps.
    """

    names: list[str]
    unsigned: int
    a: Floats
    b: Floats
    noise: Floats
    shares: Floats
    main: Mask
    may_scale: Mask

    @functools.cached_property
    def relative(self) -> Floats:
        """0 for equal tensors, 0.01 for a factor of 1.01, about 1.4 for unrelated ones, and inf for one NaN."""
        return self.beyond(1.0)

    def beyond(self, factor: float | Floats) -> Floats:
        """What remains of the distances once A's values are multiplied by this."""
        a, b = self._times(factor), self.b
        finite_a, finite_b = np.isfinite(self.a).all(1), np.isfinite(b).all(1)
        apart = np.maximum(_rms(a - b) - self.noise, 0) / np.maximum(np.maximum(_rms(a), _rms(b)), 1e-300)
        return np.where(finite_a & finite_b, apart * self.shares, np.where(finite_a == finite_b, 0, np.inf))

    @functools.cached_property
    def factors(self) -> Floats:
        """B's over A's, by least squares."""
        signs = np.where((self.a * self.b)[:, self.unsigned :].sum(1) < -_CLEAR_SIGN, -1.0, 1.0)
        factors: Floats = signs * (self._times(signs) * self.b).sum(1) / (self.a**2).sum(1)
        return factors

    def _times(self, factor: float | Floats) -> Floats:
        column = np.reshape(factor, (-1, 1))
        return self.a * np.where(np.arange(self.a.shape[1]) < self.unsigned, np.abs(column), column)

    @functools.cached_property
    def proportional(self) -> Mask:
        """Whether a tensor differs by one factor, which rounding hardly ever brings about."""
        return self.may_scale & (self.beyond(self.factors) < ONE_FACTOR * self.relative)

    @property
    def exact(self) -> bool:
        return np.array_equal(self.a, self.b, equal_nan=True)

    def among(self, names: list[str]) -> Floats:
        """The distances of the named tensors, with 0 for a name that is not here."""
        known = dict(zip(self.names, self.relative.tolist(), strict=True))
        return np.array([known.get(name, 0.0) for name in names])


class Measure:
    """Measures the distances between two runs' updates."""

    def __init__(self, a: History, b: History) -> None:
        self._shared = set(a.parameters) & set(b.parameters)
        self._counts = a.gradients.counts | b.gradients.counts
        self._modules = functools.cache(functools.partial(_modules, a.gradients.module_of, self._counts))

    def __call__(self, a: Update, b: Update) -> dict[tuple[str, str], Distances]:
        found = {}
        for key in a.rows:
            if key in b.rows:
                padded = self._shared if key in _ABSENT_IS_ZERO else ()
                if (distances := self._between(key[0], *_aligned(a.rows[key], b.rows[key], padded))).names:
                    found[key] = distances
        if not any(kind == "gradients" for kind, _ in found) and ("output_gradients", "statistics") in found:
            found["gradients", "statistics"] = found.pop(("output_gradients", "statistics"))  # only taps were logged
        gradients = [each for (kind, _), each in found.items() if kind == "gradients"]
        if any(not np.isfinite(each.a).all() and not np.isfinite(each.b).all() for each in gradients):
            # Both overflowed. How far that spread depends on the layout.
            return {key: each for key, each in found.items() if not key[0].endswith("gradients")}
        return found

    def _between(self, kind: str, a: Rows, b: Rows) -> Distances:
        other_size = (a.counts > 0) & (b.counts > 0) & ~np.isclose(a.counts, b.counts, 1e-3)
        if kind.startswith("output") and other_size.any():  # with no batch dimension, it is counted once a pass
            kept = np.flatnonzero(~other_size)
            a, b = (_taken(rows, [rows.names[place] for place in kept], kept) for rows in (a, b))
        units = np.fmax(np.fmax(a.units, b.units), 1e-300)
        shares, main = np.ones(len(a.names)), np.ones(len(a.names), bool)
        if kind in _OF_PARAMETERS and a.names:
            modules, main = self._modules(tuple(a.names))
            if kind != "updates" or a.values.shape[1] > 1:  # update_ratio does not tell the update's size
                sizes = np.nan_to_num(np.fmax(a.sizes, b.sizes), posinf=0)
                largest = np.zeros(len(sizes))
                np.maximum.at(largest, modules, sizes)
                shares = sizes / np.maximum(largest[modules], max(_SMALLEST_MODULE * sizes.max(), 1e-300))
        may_scale = np.fmax(a.counts, b.counts) >= _FEWEST_ELEMENTS
        if kind == "settings":
            may_scale = np.array([name == tags.LEARNING_RATE for name in a.names])
        noise = np.maximum(a.noise, b.noise) / units[:, 0]
        of_a, of_b = a.values / units, b.values / units
        allowed = SUMS_AGREE * np.isin(np.arange(of_a.shape[1]), a.summed)
        of_b = of_a if ((np.abs(of_a - of_b) <= allowed) | (np.isnan(of_a) & np.isnan(of_b))).all() else of_b
        return Distances(a.names, a.unsigned, of_a, of_b, noise, shares, main, may_scale)


def _modules(module_of: Callable[[str], str], counts: dict[str, int], names: tuple[str, ...]) -> tuple[Any, Mask]:
    """For each parameter, the place of its module's largest, and whether that is its own."""
    largest: dict[str, int] = {}
    for place in sorted(range(len(names)), key=lambda at: -counts.get(names[at], 0)):
        largest.setdefault(module_of(names[place]), place)
    places = np.array([largest[module_of(name)] for name in names])
    return places, places == np.arange(len(names))


def _aligned(a: Rows, b: Rows, padded: Collection[str]) -> tuple[Rows, Rows]:
    """The rows of the names that both have. One of `padded` that only one has is zero in the other."""
    if a.names == b.names:
        return a, b
    in_a, in_b = ({name: place for place, name in enumerate(rows.names)} for rows in (a, b))
    names = [name for name in in_a | in_b if name in padded or (name in in_a and name in in_b)]
    first, second = (np.array([places.get(name, -1) for name in names], np.int64) for places in (in_a, in_b))
    return _taken(a, names, first), _taken(b, names, second)


def _taken(rows: Rows, names: list[str], places: NDArray[np.int64]) -> Rows:
    """The place -1 gives a row of zeros."""
    arrays = (rows.values, rows.units, rows.sizes, rows.counts, rows.noise)
    values, units, sizes, counts, noise = (np.concatenate([each, np.zeros_like(each[:1])])[places] for each in arrays)
    return Rows(names, rows.unsigned, values, units, sizes, counts, noise, rows.summed)


def _rms(values: Floats) -> Floats:
    result: Floats = np.sqrt(np.mean(values**2, axis=1))
    return result
