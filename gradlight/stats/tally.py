"""Collects summaries on the tensors' devices, and brings them to the host together."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from gradlight.stats.bins import Bins, Ints
from gradlight.stats.columns import COLUMNS
from gradlight.stats.launch import Launch, is_plain, launches
from gradlight.stats.memory import LEAST_BYTES
from gradlight.stats.summary import Floats, Key, Summary, Table, merge_rows, numbered
from gradlight.stats.transfer import HostCopy

Name = TypeVar("Name", bound=Hashable)

# Launching a kernel takes longer than copying a small tensor. So one that is added alone, as a tap's gradient is, is
# copied and waits for others to share a launch with.
LARGEST_WAITING, MOST_WAITING = 1 << 17, 1 << 18  # values: of one tensor, and of all that wait
MOST_ROW_BYTES = 1 << 19  # that earlier additions may keep on the device
_adding = threading.RLock()  # DataParallel runs forward, and torch runs backward, on a thread for each device


class _Rows(NamedTuple):
    """On the host. `places` are those of the rows' tensors among the keys, and so are the rows of `bins`."""

    rows: Floats
    places: Ints
    bins: Bins | None

    def shifted(self, by: int) -> "_Rows":
        return _Rows(self.rows, self.places + by, self.bins and self.bins._replace(rows=self.bins.rows + by))


class _Sent:
    """Launches whose rows have left the device."""

    def __init__(self, launched: list[tuple[Ints, Launch]]) -> None:
        copy = HostCopy(launch.rows for _, launch in launched)
        moved = {rows: copy.release(rows) for rows in {launch.rows for _, launch in launched}}
        self._launches = [(places, launch.with_rows(moved[launch.rows])) for places, launch in launched]
        self._state: HostCopy | _Rows = copy

    def merge_if_ready(self) -> None:
        if isinstance(copy := self._state, HostCopy) and copy.ready:
            self.merged()

    def merged(self) -> _Rows:
        """One row for each tensor. Waits for the device."""
        launched = self._launches  # another thread may be here too
        if isinstance(state := self._state, HostCopy):
            rows, places, bins = _on_host(launched, state)
            distinct, groups = np.unique(places, return_inverse=True)
            self._state = state = _Rows(merge_rows(rows, groups, len(distinct)), distinct, bins and bins.summed())
            self._launches = []
        return state


def _on_host(launched: list[tuple[Ints, Launch]], copy: HostCopy) -> _Rows:
    parts = []
    for places, launch in launched:
        rows, owners, bins = launch.on_host(copy)
        parts.append(_Rows(rows, places[owners], bins and bins.moved(places)))
    return _joined(parts)


def _joined(parts: list[_Rows]) -> _Rows:
    if len(parts) == 1:
        return parts[0]
    rows = np.concatenate([np.zeros((0, COLUMNS)), *(part.rows for part in parts)])
    places = np.concatenate([np.zeros(0, np.int64), *(part.places for part in parts)])
    return _Rows(rows, places, Bins.joined([part.bins for part in parts]))


class Tally(Generic[Key]):
    """Tensors added under one key are summarized as if laid end to end. Adding never waits for a device."""

    def __init__(self) -> None:
        self._keys: list[Key] = []  # one for each tensor
        self._launches: list[tuple[Ints, Launch]] = []  # each with the places of its tensors among the keys
        self._row_bytes = 0  # of those
        self._sent: list[tuple[int, _Sent]] = []  # each with a number to add to its places
        self._waiting: list[tuple[int, Tensor, tuple[float | Tensor, bool]]] = []
        self._waiting_values = 0
        self._dropped: set[Key] = set()

    def __bool__(self) -> bool:
        return bool(self._keys)

    def add(self, items: Iterable[tuple[Key, Tensor]], *, scale: float | Tensor = 1.0, histogram: bool = False) -> None:
        """Takes the tensors' values as they are now, multiplied by `scale`, which is positive."""
        if listed := list(items):
            keys, tensors = zip(*listed, strict=True)
            self.add_each(keys, tensors, scale, histogram)

    def add_each(self, keys: Sequence[Key], tensors: Sequence[Tensor], scale: float | Tensor, histogram: bool) -> None:
        """As `add`, with the keys and the tensors apart."""
        with _adding:
            first = len(self._keys)
            if len(tensors) == 1 and is_plain(only := tensors[0]) and (size := only.numel()) <= LARGEST_WAITING:
                copy = (only.detach() if only.requires_grad else only).clone()
                self._waiting.append((first, copy, (scale, histogram)))
                self._waiting_values += max(size, LEAST_BYTES // 4)
            elif tensors:
                self._make_room()
                self._keep([(first + places, launch) for places, launch in launches(tensors, scale, histogram)])
            self._keys += keys
            if self._waiting_values >= MOST_WAITING:
                self._make_room()
                self._launch_waiting()

    def _keep(self, launched: list[tuple[Ints, Launch]]) -> None:
        self._launches += launched
        for _, launch in launched:
            self._row_bytes += launch.partial.rows.nbytes + LEAST_BYTES

    def _make_room(self) -> None:
        """A kernel leaves up to thousands of rows for a tensor, and an update may add thousands of tensors."""
        if self._row_bytes > MOST_ROW_BYTES:
            self._sent.append((0, _Sent(self._launches)))
            self._launches, self._row_bytes = [], 0
            for _, sent in self._sent:
                sent.merge_if_ready()

    def _launch_waiting(self) -> None:
        if not self._waiting:
            return
        groups = defaultdict[tuple[float | Tensor, bool], dict[int, Tensor]](dict)
        for place, tensor, options in self._waiting:
            groups[options][place] = tensor
        self._waiting, self._waiting_values = [], 0
        for options, group in groups.items():
            places = np.array(list(group))
            self._keep([(places[chosen], launch) for chosen, launch in launches(list(group.values()), *options)])

    def extend(self, other: "Tally[Key]") -> None:
        with _adding:
            first = len(self._keys)
            self._make_room()
            self._keys += other._keys
            self._row_bytes += other._row_bytes
            self._sent += [(first + shift, sent) for shift, sent in other._sent]
            self._launches += [(first + places, launch) for places, launch in other._launches]
            self._waiting += [(first + place, tensor, options) for place, tensor, options in other._waiting]
            self._waiting_values += other._waiting_values
            self._dropped |= other._dropped
            if self._waiting_values >= MOST_WAITING:
                self._launch_waiting()

    def without(self, key: Key) -> "Tally[Key]":
        """Leaves this key's row out of the table."""
        self._dropped.add(key)
        return self

    def renamed(self, names: Iterable[Name]) -> "Tally[Name]":
        """The same summaries under other keys: one for each tensor, in the order they were added."""
        self._launch_waiting()
        other: Tally[Name] = Tally()
        other._keys, other._launches = list(names), list(self._launches)
        other._row_bytes, other._sent = self._row_bytes, list(self._sent)
        return other

    def tensors(self) -> list[Tensor]:
        """What must reach the host before `table` can be called. After a single `add`, that is all its rows."""
        self._launch_waiting()
        return [launch.rows for _, launch in self._launches]

    def table(self, copy: HostCopy | None = None) -> Table[Key]:
        """One row for each key. Waits for the device; `copy` is a transfer of `tensors()` begun earlier."""
        copy = copy or HostCopy(self.tensors())
        keys, row_of = numbered(tuple(self._keys))
        parts = [sent.merged().shifted(shift) for shift, sent in self._sent]
        rows, places, bins = _joined([*parts, _on_host(self._launches, copy)])
        table = Table(keys, merge_rows(rows, row_of[places], len(keys)), bins and bins.moved(row_of).summed())
        return table.only(key for key in keys if key not in self._dropped) if self._dropped else table


def summarize(tensors: Tensor | Iterable[Tensor], histogram: bool = False) -> list[Summary]:
    """One `Summary` for each tensor, from one read of its values and one transfer to the host.

    Sparse tensors are never made dense. A complex element counts as two real ones.
    """
    listed: Sequence[Tensor] = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for place, tensor in enumerate(listed):
        if not isinstance(tensor, Tensor):
            hint = " Leave out parameters whose .grad is None." if tensor is None else ""
            raise TypeError(f"summarize takes tensors, but item {place} is {type(tensor).__name__}.{hint}")
        if tensor.is_meta or tensor.is_nested or hasattr(tensor, "placements"):
            raise ValueError(
                f"summarize cannot read item {place}: a meta, nested or distributed tensor has no plain "
                "values. Pass its .values(), .to_local() or .full_tensor()."
            )
    tally: Tally[int] = Tally()
    tally.add(enumerate(listed), histogram=histogram)
    return list(tally.table().summaries(histograms=True).values())
