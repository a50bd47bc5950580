"""A sampled step on its way from one rank's device to one table for all ranks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradlight.engine.layout import Layout
from gradlight.events.text import Place
from gradlight.model.pytree import is_tensor, map_where, tensors_in
from gradlight.stats.summary import Table, alike
from gradlight.stats.tally import Tally
from gradlight.stats.transfer import HostCopy

# A built-in measurement has a plain name. Any other is kept under (owner, name), so that it may have any name. The
# owner is a check's kind, or PUBLIC for a family that a signal writes as tags.
Family = str | tuple[str, str]
PUBLIC = ""
Peak = tuple[str, str, int]  # family, name and size


class Note(NamedTuple):
    """What a record is about."""

    source: str
    name: str
    layer: str
    place: Place | None


class Summed(Protocol):
    """Tensors that must be summed over the ranks before anything can be said of them."""

    form: object  # they are summed only if this is equal on all ranks

    def arrive(self) -> None:
        """Waits for the device."""

    def add(self, other: Any) -> None:
        """On rank 0, with another rank's."""

    def details(self) -> dict[str, dict[str, Any]]:
        """What the sum of all ranks' adds to the sample."""


def _larger(old: Any, new: Any) -> Any:
    """Of two records' values. NaN wins over any number, and the old one over anything else."""
    if isinstance(old, str | list | tuple) or isinstance(new, str | list | tuple):
        return old
    if isinstance(old, Tensor):
        return old.maximum(new.to(old.device)) if isinstance(new, Tensor) else old.clamp(min=new)
    return new.clamp(min=old) if isinstance(new, Tensor) else old if old != old or old >= new else new


@dataclass
class Sample:
    """What one rank gathers during an update. Over ranks, tallies are merged, numbers summed, names and
    details joined, and of peaks and records the largest is kept.

    The kinds of `names`:
        params, groups: the labels that stepped and are shown, and those of them that are merged modules.
        rows: `params`, with the parameters that get gradients and are in no optimizer.
        taps, required, incomplete: all taps, those that must fire, and those that were reported only in part.
        concatenated: the families whose tensors count like a tap's: calls, micro-batches and replicas end to end.
        a signal's name in the safety net: the public families that it added to.
    """

    tallies: defaultdict[Family, Tally[str]] = field(default_factory=partial(defaultdict, Tally))
    numbers: defaultdict[Family, float] = field(default_factory=partial(defaultdict, float))
    names: defaultdict[str, list[Any]] = field(default_factory=partial(defaultdict, list))
    details: defaultdict[str, dict[str, Any]] = field(default_factory=partial(defaultdict, dict))
    peaks: dict[Peak, Tensor] = field(default_factory=dict)
    records: dict[Note, Any] = field(default_factory=dict)
    kept: list[tuple[Family, Any]] = field(default_factory=list)  # small tensors, in any containers
    summed: Summed | None = None
    addends: list[tuple[str, Tensor, float | Tensor]] = field(default_factory=list)

    def add_to_number(self, name: str, value: Tensor, scale: float | Tensor = 1.0) -> None:
        """Adds a tensor's one value as it is now, times the scale, once that has reached the host."""
        value = value.detach().real
        self.addends.append((name, value.to(torch.promote_types(value.dtype, torch.float32), copy=True), scale))

    def record(self, note: Note, value: Any) -> None:
        self.records[note] = _larger(self.records[note], value) if note in self.records else value

    def update_max(self, family: str, name: str, values: Tensor) -> None:
        key, values = (family, name, values.numel()), values.float()
        self.peaks[key] = _larger(self.peaks[key], values) if key in self.peaks else values

    def note(self, kind: str, name: Family) -> None:
        if name not in self.names[kind]:
            self.names[kind].append(name)

    def concatenated_tally(self, family: Family) -> Tally[str]:
        if family not in self.names["concatenated"]:
            self.names["concatenated"].append(family)
        return self.tallies[family]

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @staticmethod
    def joined(samples: Sequence["Sample"]) -> "Sample":
        """The first that is not empty, extended by the others."""
        first, *others = list(filter(None, samples)) or [Sample()]
        for other in others:
            first.extend(other)
        return first

    def extend(self, other: "Sample") -> None:
        for family, tally in other.tallies.items():
            self.tallies[family].extend(tally)
        for key, value in other.numbers.items():
            self.numbers[key] += value
        for kind, names in other.names.items():
            self.names[kind] += names
        for kind, details in other.details.items():
            self.details[kind] |= details
        for (family, name, _), values in other.peaks.items():
            self.update_max(family, name, values)
        for note, value in other.records.items():
            self.record(note, value)
        self.kept += other.kept
        self.addends += other.addends

    def start_copy(self) -> HostCopy:
        values = [*self.peaks.values(), *self.records.values(), *(tensors_in(self.kept) if self.kept else ())]
        for tally in self.tallies.values():
            values += tally.tensors()
        for _, *factors in self.addends:
            values += factors
        return HostCopy([value for value in values if isinstance(value, Tensor)])

    def on_host(self, copy: HostCopy, off: dict[str, str]) -> "HostSample":
        made = {tally: tally.table(copy) for tally in set(self.tallies.values()) if tally}  # families may share one
        tables = {family: made[tally] for family, tally in self.tallies.items() if tally in made}
        numbers = dict(self.numbers)
        for name, value, scale in self.addends:
            factor = copy[scale].item() if isinstance(scale, Tensor) else scale
            numbers[name] = numbers.get(name, 0.0) + copy[value].item() * factor
        peaks = {key: copy[values] for key, values in self.peaks.items()}
        records = {note: copy[own].item() if isinstance(own, Tensor) else own for note, own in self.records.items()}
        if self.summed:
            self.summed.arrive()
        kept = map_where(is_tensor, copy.__getitem__, self.kept) if self.kept else []
        return HostSample(tables, numbers, dict(self.names), dict(self.details), peaks, records, off, self.summed, kept)


@dataclass
class HostSample:
    """One rank's sample on the host, or all ranks' merged. `off` is the safety net's."""

    tables: dict[Family, Table[str]]
    numbers: dict[Family, float]
    names: dict[str, list[Any]]
    details: dict[str, dict[str, Any]]
    peaks: dict[Peak, NDArray[np.float32]]
    records: dict[Note, Any]
    off: dict[str, str]
    summed: Summed | None = None
    kept: list[tuple[Family, Any]] = field(default_factory=list)
    ranks_in_sum: int = 1

    def add_to_sum(self, others: Iterable["HostSample"]) -> None:
        """As each rank's arrives, so that rank 0 holds only one such sum."""
        for other in others:
            if self.summed and other.summed and self.summed.form == other.summed.form:
                other.summed.add(self.summed)
                self.summed, other.ranks_in_sum = None, other.ranks_in_sum + 1

    def peaks_of(self, family: str) -> dict[str, NDArray[np.float32]]:
        return {name: values for (own, name, _), values in self.peaks.items() if own == family}

    def finite(self, name: str) -> float | None:
        """One of the numbers, or NaN if it is infinite."""
        number = self.numbers.get(name)
        return number if number is None or math.isfinite(number) else math.nan

    def table(self, family: Family) -> Table[str]:
        return self.tables.get(family) or Table()

    def shown(self, family: str) -> Table[str]:
        """A table of parameters without those that the user left out, in the model's order."""
        return self.table(family).only(self.names.get("params", ()))

    @staticmethod
    def merged(ranks: Sequence["HostSample"], layout: Layout) -> "HostSample":
        tables, numbers, names = defaultdict(list), Counter[Family](), defaultdict[str, list[Any]](list)
        concatenated = {family for part in ranks for family in part.names.get("concatenated", ())}
        details, peaks = defaultdict[str, dict[str, Any]](dict), dict[Peak, NDArray[np.float32]]()
        records: dict[Note, Any] = {}
        for rank, part in enumerate(ranks):
            records |= {note: _larger(records.get(note, value), value) for note, value in part.records.items()}
            summed = part.summed.details() if part.summed and part.ranks_in_sum == len(ranks) else {}
            for kind, own in (part.details | summed).items():
                details[kind] |= own
            peaks |= {key: np.maximum(peaks.get(key, values), values) for key, values in part.peaks.items()}
            for family, table in part.tables.items():
                if family in concatenated and rank % layout.shards:
                    table = _without_copies(table, ranks[rank - rank % layout.shards].table(family))
                tables[family].append(table)
            numbers.update(part.numbers)
            for kind, listed in part.names.items():
                if kind in ("params", "rows"):
                    names[kind] = _interleaved(names[kind], listed)
                else:
                    names[kind] = list(dict.fromkeys(names[kind] + listed))
        merged = HostSample(
            {family: parts[0] if len(parts) == 1 else Table.merged(parts) for family, parts in tables.items()},
            dict(numbers),
            dict(names),
            dict(details),
            peaks,
            records,
            {name: reason for part in ranks for name, reason in part.off.items()},
        )
        taps, incomplete = merged.names.get("taps", []), merged.names.get("incomplete", ())
        for family in merged.tables.keys() & concatenated:
            order = dict.fromkeys([*taps, *merged.tables[family].keys])
            merged.tables[family] = merged.tables[family].only([name for name in order if name not in incomplete])
        return merged


def _interleaved(known: list[str], others: list[str]) -> list[str]:
    """Both in the model's order: a name that only `others` has, such as an expert's, goes before the next known one."""
    if not known or others == known:
        return others
    seen, before, new = set(known), {}, list[str]()
    for name in others:
        if name not in seen:
            new.append(name)
        elif new:
            before[name], new = new, []
    return [each for name in known for each in (*before.get(name, ()), name)] + new


def _without_copies(table: Table[str], first: Table[str]) -> Table[str]:
    """Under tensor parallelism an activation is a shard or a copy. A copy has the first rank's statistics."""
    seen = dict(zip(first.keys, first.rows, strict=True))
    rows = enumerate(zip(table.keys, table.rows, strict=True))
    return table.take([at for at, (key, row) in rows if key not in seen or not alike(row, seen[key])])
