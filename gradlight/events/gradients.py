"""A run's gradient statistics as tables of steps by layers, in the model's order."""

import functools
import math
import re
from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlight.events import tags
from gradlight.events.history import History
from gradlight.events.reader import MISSING, Curve, Run, Steps

VIEWS = ("params", "blocks", "taps", "replicas")
_FAMILIES = {"params": "grad", "taps": "tap", "replicas": "rank"}
_LARGEST = float(np.finfo(np.float32).max)
_DEEPEST = 3  # containers around a model's layers
_EMPTY: Curve = np.zeros(0, np.int64), np.zeros(0)


class Grid(NamedTuple):
    names: list[str]
    steps: Steps
    values: NDArray[np.float32]  # (steps, names), with MISSING where a layer had no gradient


def merged_order(lists: list[list[str]]) -> list[str]:
    """Each list is in the model's order, but a later one may add names, such as layers that were unfrozen."""
    order: list[str] = list(lists[0]) if lists else []
    for names in lists[1:]:
        known, anchor = set(order), None
        added: dict[str | None, list[str]] = {}
        for name in names:
            if name in known:
                anchor = name
            else:
                added.setdefault(anchor, []).append(name)
        first, order = added.get(None, []), [each for name in order for each in (name, *added.get(name, ()))]
        order = order + first if anchor is None else first + order  # with nothing in common, it is the next model
    return order


def module_of(name: str, groups: Container[str]) -> str:
    return name if name in groups else name.rpartition(".")[0] or name


def block_of(name: str, groups: Container[str]) -> str:
    """Up to the first number in a parameter's name, as in `blocks.3`, or else its module."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.|$)", name)
    return numbered.group() if numbered else module_of(name, groups)


def blocks_of(names: list[str], groups: Container[str]) -> dict[str, str]:
    """Each parameter's `block_of`. But a block that is much of the model, and is itself a stack of layers, is opened,
    as a whole transformer in an `nn.Sequential` is."""
    blocks = {name: block_of(name, groups) for name in names}
    for _ in range(_DEEPEST):
        for block, size in Counter(blocks.values()).items():
            if 3 * size <= len(names):
                continue
            inner = {n: block_of(n[len(block) + 1 :], ()) for n in names if blocks[n] == block and n != block}
            layers = [count for part, count in Counter(inner.values()).items() if part[-1].isdigit() and count > 2]
            if len(layers) > 1 and 2 * sum(layers) > size:
                blocks |= {name: name if name in groups else f"{block}.{part}" for name, part in inner.items()}
    return blocks


class Gradients:
    """A view of what a `Run` holds now. Make a new one after it has grown."""

    def __init__(self, run: Run) -> None:
        self.run, self._tags = run, run.tags()
        manifests = [content for _, content in run.notes(tags.MANIFEST, replaced=False)]
        # A run that was resumed on another layout is drawn with its latest stages.
        self.stages: dict[str, int] = manifests[-1]["stages"] if manifests else {}
        self.loss_scaling = any(manifest["loss_scaling"] for manifest in manifests)
        self.ignored: list[str] = manifests[-1].get("ignore", []) if manifests else []
        self.hides: dict[str, str] = manifests[-1].get("hides", {}) if manifests else {}  # see `Pieces.hides`
        self.counts_from: int = manifests[-1].get("counts_from", 0) if manifests else 0  # the first update's step
        self.follows_course = any(manifest.get("follows_course") for manifest in manifests)
        self.counts = {name: count for manifest in manifests for name, count in manifest["counts"].items()}
        self.params, self.taps = (merged_order([m[kind] for m in manifests]) for kind in ("params", "taps"))
        self._groups = {name for manifest in manifests for name in manifest["groups"]}
        self._block_of, self.blocks = blocks_of(self.params, self._groups), dict[str, list[str]]()
        for name in self.params:
            self.blocks.setdefault(self.block_of(name), []).append(name)
        self.families = {  # those of signals, each with its names
            family: merged_order([m.get("families", {}).get(family, []) for m in manifests])
            for family in dict.fromkeys(family for m in manifests for family in m.get("families", ()))
        }
        if terms := self.families.get("term"):  # the manifest does not list the pairs
            pairs = (each.removeprefix("term_cos/") for each in run.tags_in_order if each.startswith("term_cos/"))
            self.families["term"] = list(dict.fromkeys([*terms, *pairs]))
        ranks = {tag.removeprefix("rank_norm/") for tag in self._tags if tag.startswith("rank_norm/")}
        self.replicas = sorted(filter(str.isdecimal, ranks.difference(self.families.get("rank", ()))), key=int)
        # `earlier` marks an incident whose step was trained again after a resume.
        kept = {id(each) for _, each in run.notes(tags.INCIDENT, replaced=False)}
        noted = (each | {"earlier": id(each) not in kept} for _, each in run.notes(tags.INCIDENT))
        latest = {(each["step"], each["kind"]): each for each in noted}
        self.incidents: list[dict[str, Any]] = list(latest.values())

    def __bool__(self) -> bool:
        sampled = self.params or self.taps or tags.GRAD_NORM in self._tags
        return bool(sampled or self.incidents or self.run.checkups() or len(self.history.steps))

    @property
    def has_rows(self) -> bool:
        """Whether any layer's gradient was measured."""
        return any(name in self.counts for name in self.params) or any(f"tap_norm/{n}" in self._tags for n in self.taps)

    def module_of(self, name: str) -> str:
        return module_of(name, self._groups)

    def block_of(self, name: str) -> str:
        return self._block_of.get(name) or block_of(name, self._groups)

    def curve(self, tag: str) -> Curve:
        return self.run.curves(tag).get(tag, _EMPTY)

    @functools.cached_property
    def steps(self) -> Steps:
        """Every sampled step."""
        taps = [f"tap_norm/{name}" for name in self.taps[:8]]
        return self.run.matrix([tags.GRAD_NORM, *taps])[0]

    @property
    def stopped_for(self) -> str | None:
        """The kind of finding for which `stop_on` ended the run, unless it has been resumed since."""
        began = max((step for step, _ in self.run.notes(tags.ATTEMPT, replaced=False)), default=0)
        kinds = [note["kind"] for step, note in self.run.notes(tags.STOPPED, replaced=False) if step >= began]
        return kinds[-1] if kinds else None

    @functools.cached_property
    def history(self) -> History:
        """Every update's loss and learning rate."""
        return self.run.updates()

    @property
    def views(self) -> list[str]:
        """The kinds of rows that this run has."""
        return [view for view in (*VIEWS, *self.families) if self.names(view)]

    def names(self, view: str) -> list[str]:
        return list(getattr(self, view) if view in VIEWS else self.families[view])

    @functools.cached_property
    def _measured(self) -> dict[str, set[str]]:
        """Each family's statistics. Where one family's name begins another's, a tag belongs to the longer."""
        rows = {family: set(self.families[family]) for family in sorted(self.families, key=len, reverse=True)}
        found: dict[str, set[str]] = {}
        for head, _, name in (each.partition("/") for each in self._tags):
            family = next((family for family in rows if head.startswith(f"{family}_")), None)
            if family and name in rows[family]:
                found.setdefault(family, set()).add(head.removeprefix(f"{family}_"))
        return found

    def statistics(self, view: str) -> list[str]:
        if view == "replicas":
            return ["norm"]
        if view not in VIEWS:
            own = self._measured.get(view, set())
            usual = [statistic for statistic in (*tags.STATISTICS, *tags.SIGNAL_STATISTICS) if statistic in own]
            return usual + sorted(own.difference(usual))
        extras = {"params": ["update_ratio", "weight_norm"], "taps": ["underflow_frac"]}.get(view, [])
        present = [s for s in extras if any(tag(view, s, name) in self._tags for name in self.names(view))]
        return [*tags.STATISTICS, *present]

    def grid(self, view: str, statistic: str, steps: Steps | None = None, names: list[str] | None = None) -> Grid:
        steps, names = self.steps if steps is None else steps, self.names(view) if names is None else names
        if not names:
            return Grid(names, steps, np.zeros((len(steps), 0), np.float32))
        if view == "blocks":
            return Grid(names, steps, self._of_blocks(statistic, steps, names))
        return Grid(names, *self.run.matrix([tag(view, statistic, name) for name in names], steps))

    @functools.cached_property
    def measured_steps(self) -> Steps:
        """The sampled steps, and the check-ups that have the parameters' norms."""
        return np.union1d(self.steps, np.array(list(self._checkup_norms), np.int64))

    @functools.cached_property
    def _checkup_norms(self) -> dict[int, dict[str, float]]:
        """Of the check-ups between the sampled steps."""
        return {
            each.step: own | each.by_layer("not_optimized", "grad_norm")
            for each in self.run.checkups()
            if each.step not in self.steps and (own := each.by_layer("parameters", "grad_norm"))
        }

    def norms(self, view: str, names: list[str] | None = None) -> Grid:
        """Of `params` or `blocks`, at `measured_steps`."""
        grid = self.grid(view, "norm", self.measured_steps, names)
        rows = [self.blocks[name] if view == "blocks" else [name] for name in grid.names]
        for step, own in self._checkup_norms.items():
            parts = ([own[name] for name in row if name in own] for row in rows)
            norms = [min(math.hypot(*each), _LARGEST) if each else MISSING for each in parts]
            grid.values[grid.steps.searchsorted(step)] = norms
        return grid

    def _of_blocks(self, statistic: str, steps: Steps, blocks: list[str]) -> NDArray[np.float32]:
        """The statistic of each block's parameters laid end to end."""
        members = [name for block in blocks for name in self.blocks[block]]
        starts = np.cumsum([0, *(len(self.blocks[block]) for block in blocks)])[:-1]
        sizes = np.array([self.counts.get(name, 0) for name in members], np.float64)
        result = np.full((len(steps), len(blocks)), MISSING, np.float32)
        raw = {s: self.grid("params", s, steps, members).values for s in {statistic, *["mean"] * (statistic == "std")}}
        for at in range(0, len(steps) * bool(blocks), 2048):  # bounds the float64 temporaries
            present = raw[statistic][at : at + 2048] != MISSING
            parts = {s: np.where(present, values[at : at + 2048], 0).astype(np.float64) for s, values in raw.items()}
            with np.errstate(all="ignore"):
                merged = _merge(statistic, parts, present * sizes, starts)
                result[at : at + 2048] = np.where(np.logical_or.reduceat(present, starts, 1), merged, MISSING)
        return result


def _merge(statistic: str, parts: dict[str, Any], sizes: Any, starts: Any) -> Any:
    def total(values: Any) -> Any:
        return np.add.reduceat(values, starts, 1)

    def mean(values: Any) -> Any:
        return total(values * sizes) / np.maximum(total(sizes), 1)

    own = parts[statistic]
    if statistic == "norm":
        return np.sqrt(total(own**2))
    if statistic == "std":
        return np.sqrt(np.abs(mean(own**2 + parts["mean"] ** 2) - mean(parts["mean"]) ** 2))
    if statistic == "abs_max":
        return np.maximum.reduceat(own, starts, 1)
    return total(own) if statistic == "nonfinite" else mean(own)


def tag(view: str, statistic: str, name: str) -> str:
    if view == "params" and statistic in ("update_ratio", "weight_norm"):
        return f"{statistic}/{name}"
    return f"{_FAMILIES.get(view, view)}_{statistic}/{name}"


def peak_places(sizes: Any, most: int) -> Steps:
    """The place of the largest size in each of at most so many equal stretches. NaN counts as the largest."""
    parts = np.array_split(np.arange(len(sizes)), min(len(sizes), most)) if len(sizes) else []
    return np.array([part[sizes[part].argmax()] for part in parts], np.int64)


def thinned(steps: Steps, most: int) -> Steps:
    """At most that many, evenly spread, with the first and the last."""
    return steps if len(steps) <= most else steps[np.linspace(0, len(steps) - 1, most).astype(np.int64)]
