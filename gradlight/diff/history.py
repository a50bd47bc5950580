"""What one run has logged about each of its updates, from its fingerprints and its sampled statistics alike."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlight.diff.fingerprints import stored
from gradlight.events import tags, update_limits
from gradlight.events.gradients import Gradients
from gradlight.events.reader import MISSING, Run, Steps

Floats = NDArray[np.float64]
TRAINING_LOSSES = ("train/loss", "train/loss_step", "train_loss", "train_loss_step", "loss")  # users' usual tags
_STATISTICS = ("norm", "abs_mean", "abs_max", "mean", "std", "nonfinite")
_FAMILIES = {"data": "input", "outputs": "act", "output_gradients": "tap", "gradients": "grad"}
_STEPS_AT_A_TIME = 512
_WEIGHTS_ERROR = 5e-7  # float32's, relative to a weight. It limits how well the change of that weight is known.


@dataclass
class Rows:
    """A few numbers for each of some tensors, all of which grow in proportion with it.

    Attributes:
        unsigned: how many of the first columns are magnitudes, which stay as they are when the tensor changes sign.
        units: for each value, the magnitude that its rounding is in proportion with.
        sizes: about each tensor's norm.
        counts: its number of elements, or 0 if that is not known.
        noise: how far the values may be off from the way that they were measured.
        summed: the columns that a kernel has summed. Two runs that agree to the bit may have had different kernels.
    """

    names: list[str]
    unsigned: int
    values: Floats
    units: Floats
    sizes: Floats
    counts: Floats
    noise: Floats
    summed: tuple[int, ...] = ()


@dataclass
class Update:
    """`rows` are by kind, as in `fingerprints/stored.py`, and by source. `loss` and `settings` are kinds too."""

    rows: dict[tuple[str, str], Rows] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # those of its fingerprints


class History:
    """Its steps count from 0, whatever the run's x-axis does. Adding `counts_from` gives the run's own."""

    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name, self.gradients = run, name, Gradients(run)
        if not self.gradients:
            raise ValueError(f"{run.folder} has event files, but no gradlight data.")
        self.counts_from = self.gradients.counts_from
        self.notes = {step - self.counts_from: content for step, content in stored.by_step(run).items()}
        self._sampled = self.gradients.steps - self.counts_from
        self.steps: Steps = np.union1d(self._sampled, np.array(list(self.notes), np.int64))
        attempts = [step - self.counts_from for step, _ in run.notes(tags.ATTEMPT)]
        began = {step for place, step in enumerate(attempts) if step <= min(attempts[place:])}  # unless redone later
        self.starts: list[int] = sorted(began | set(self.steps[:1].tolist()))  # where it began, and was resumed
        self._tags = run.tags()
        self._loaded: dict[int, int] = {}
        self._matrices: dict[str, NDArray[np.float32]] = {}

    @functools.cached_property
    def parameters(self) -> list[str]:
        """With the frozen ones, which only fingerprints know."""
        first = (self._tables(step).get("weights") for step in self.starts)
        return list(dict.fromkeys([*self.gradients.params, *(n for table in first if table for n in table["names"])]))

    def place_of(self, parameter: str) -> int:
        """In the model's order. Fingerprints are in the optimizers'."""
        return self._places.get(parameter, 0)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.parameters)}

    @property
    def layers(self) -> list[str]:
        return [*self.parameters, *self.gradients.taps]

    def facts_near(self, step: int) -> dict[str, Any]:
        """The facts stored with the last complete fingerprints up to this step."""
        complete = (at for at, note in self.notes.items() if at <= step and "weights" in note["tables"])
        return self.notes.get(max(complete, default=step), {})

    def layout_near(self, step: int) -> list[Any] | None:
        """The run's settings at this step that affect its rounding, or None if they were not logged."""
        facts = self.facts_near(step)
        return [facts[key] for key in ("ranks", "replicas", "passes", "dtypes", "compiled")] if facts else None

    @functools.cached_property
    def dtypes(self) -> set[str]:
        """The formats that it computed in. Without fingerprints, the unused bits of logged elements give them away."""
        if noted := {dtype for note in self.notes.values() for dtype in note["dtypes"]}:
            return noted
        if self.gradients.loss_scaling:
            return {"float16"}
        largest = self.gradients.grid("params", "abs_max", self.gradients.steps[:8]).values
        bits = largest[np.isfinite(largest) & (largest > 0)].view(np.uint32)
        # bfloat16 leaves the last 16 bits of a float32 zero. A sum over ranks or micro-batches uses a few of them.
        return {"bfloat16" if len(bits) and np.mean(bits & 0x3FF == 0) > 0.4 else "float32"}

    def lost_optimizer_state(self, step: int) -> bool:
        """Whether it was resumed here with an optimizer that keeps state, and had none."""
        has_state = [self.notes.get(at, {}).get("optimizer_state") for at in (step, step + 1)]
        return step > 0 and step in self.starts and has_state == [False, True]

    def at(self, step: int) -> Update:
        update = Update(facts=self.notes.get(step, {}))
        rows = {kind: _of_fingerprints(*stored.unpacked(table)) for kind, table in self._tables(step).items()}
        if (after := rows.pop("new_weights", None)) and "weights" in rows:
            rows["updates"] = _change(rows["weights"], after)
        # A run is often resumed right after a check-up, whose new weights the resumed run must then begin with.
        if "weights" not in rows and step not in self.starts and (table := self._tables(step - 1).get("new_weights")):
            rows["weights"] = _of_fingerprints(*stored.unpacked(table))
        update.rows = {(kind, "fingerprints"): each for kind, each in rows.items()}
        if update.facts.get("loss") is not None:
            update.rows["loss", "statistics"] = _of_numbers([tags.LOSS], np.array([update.facts["loss"]], np.float32))
        for kind, values in self._statistics(step).items():
            names = self._columns[kind][0]
            own = _of_statistics(names, values) if kind in _FAMILIES else _of_numbers(names, values)
            if kind in ("weights", "updates", "settings"):  # norms, and ratios of them
                own.summed = (0,)
            if kind == "updates":
                own.noise += _WEIGHTS_ERROR
            if own.names:
                update.rows[kind, "statistics"] = own
        return update

    def _tables(self, step: int) -> dict[str, Any]:
        return self.notes[step]["tables"] if step in self.notes else {}

    @functools.cached_property
    def _columns(self) -> dict[str, tuple[list[str], list[str]]]:
        """For each kind, the names that have statistics, and their tags."""
        gradients, counts = self.gradients, self.gradients.counts
        known = {"grad": gradients.params, "tap": gradients.taps, **gradients.families}
        columns = {
            kind: (names, [f"{family}_{statistic}/{name}" for name in names for statistic in _STATISTICS])
            for kind, family in _FAMILIES.items()
            if (names := [name for name in known.get(family, ()) if f"{family}_norm/{name}" in self._tags])
        }
        small = sum(counts.values()) <= update_limits.BUDGET
        not_sampled = [name for name in gradients.params if small or counts.get(name, 0) <= update_limits.LEAST]
        for kind, prefix, listed in (
            ("weights", "weight_norm/", gradients.params),
            ("updates", "update_ratio/", not_sampled),
            ("loss", "", [tags.LOSS]),
            ("settings", "", [tags.LEARNING_RATE, tags.GRAD_NORM_CLIPPED]),
            ("logged_losses", "", list(TRAINING_LOSSES)),
        ):
            if names := [name for name in listed if prefix + name in self._tags]:
                columns[kind] = names, [prefix + name for name in names]
        return columns

    def _statistics(self, step: int) -> dict[str, NDArray[np.float32]]:
        place = int(np.searchsorted(self._sampled, step))
        if place == len(self._sampled) or self._sampled[place] != step:
            return {}
        if step not in self._loaded:
            steps = self._sampled[place : place + _STEPS_AT_A_TIME]
            self._loaded = {each: row for row, each in enumerate(steps.tolist())}
            self._matrices = {
                kind: self.run.matrix(wanted, steps + self.counts_from)[1]
                for kind, (_, wanted) in self._columns.items()
            }
        return {kind: matrix[self._loaded[step]] for kind, matrix in self._matrices.items()}


def _of_fingerprints(names: list[str], rows: Floats) -> Rows:
    sizes, projected = rows[:, stored.SIZE], rows[:, stored.PROJECTIONS]
    values = np.column_stack([sizes, projected])
    largest = np.maximum(sizes, np.sqrt(np.mean(projected**2, axis=1)))
    units = np.broadcast_to(largest[:, None], values.shape)
    return Rows(names, 1, values, units, sizes, rows[:, stored.COUNT], np.zeros(len(names)), summed=(0,))


def _change(before: Rows, after: Rows) -> Rows:
    """Projections are linear, so an update's are the difference of the weights'."""
    places = {name: place for place, name in enumerate(before.names)}
    known = np.array([name in places for name in after.names])  # a lazy parameter has no value before its first step
    names = list(itertools.compress(after.names, known))
    projected = after.values[known, 1:] - before.values[[places[name] for name in names], 1:]
    change = _of_fingerprints(names, np.column_stack([after.counts[known], stored.size_of(projected), projected]))
    change.noise = _WEIGHTS_ERROR * after.sizes[known]
    return change


def _of_statistics(names: list[str], values: NDArray[np.float32]) -> Rows:
    table = values.reshape(len(names), -1)
    present = table[:, 0] != MISSING
    norm, abs_mean, abs_max, mean, std, nonfinite = table[present].astype(np.float64).T
    rms = np.hypot(mean, std)
    counts = np.where(rms > 0, (norm / rms) ** 2, 0)
    described = np.column_stack([rms, abs_mean, abs_max, mean])
    described[nonfinite > 0] = np.nan
    # The mean is the one number that has a sign. It is usually far smaller than the elements.
    units = np.column_stack([rms, abs_mean, abs_max, np.maximum(np.abs(mean), 4 * rms / np.sqrt(counts + 1))])
    shown = [name for name, is_there in zip(names, present, strict=True) if is_there]
    return Rows(shown, 3, described, units, norm, counts, np.zeros(len(shown)), summed=(0, 1, 3))


def _of_numbers(names: list[str], values: Any) -> Rows:
    present = values != MISSING
    numbers = values[present].astype(np.float64)
    shown = [name for name, is_there in zip(names, present, strict=True) if is_there]
    zeros = np.zeros(len(shown))
    return Rows(shown, 0, numbers[:, None], np.abs(numbers)[:, None], np.abs(numbers), zeros, zeros.copy())
