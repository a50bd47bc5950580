"""Reads a run's event files, all points of them, while the run goes on or after it."""

import bisect
import functools
import itertools
import json
import logging
import os
import posixpath
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from fsspec.core import url_to_fs
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from gradlight.events import encoding, tags

Steps = NDArray[np.int64]
Curve = tuple[Steps, NDArray[np.float64]]
MISSING = -np.inf  # in a matrix: nothing was written, which is not the same as NaN
_CLAMPED = (np.finfo(np.float32).smallest_subnormal, np.finfo(np.float32).max)
MOST_CHECKUPS = 32
_WIDE = 16  # an event with this many scalars is likely to come again with the same tags


@dataclass
class _Block:
    """Events with the same scalar tags. `order` is each event's place among all that its file holds."""

    order: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    values: bytearray = field(default_factory=bytearray)


@dataclass
class _Checkup:
    step: int
    text: bytes

    @functools.cached_property
    def content(self) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(self.text)
        return content


def _fewer(checkups: list[_Checkup]) -> list[_Checkup]:
    """Keeps the first ones and the last ones, and of the rest those that are furthest apart."""
    while len(checkups) > MOST_CHECKUPS:
        del checkups[min(range(12, len(checkups) - 8), key=lambda at: checkups[at + 1].step - checkups[at - 1].step)]
    return checkups


class _File:
    """What has been read so far of one event file."""

    def __init__(self) -> None:
        self.offset = 0
        self.damaged = 0  # bytes
        self.started = float("inf")
        self.blocks: dict[tuple[str, ...], _Block] = defaultdict(_Block)
        self.histograms: dict[str, list[tuple[int, int]]] = defaultdict(list)  # (step, record's offset)
        self.notes: list[tuple[str, int, dict[str, Any]]] = []
        self.checkups: list[_Checkup] = []
        self._layouts: list[encoding.Scalars] = []

    def add(self, data: bytes) -> None:
        if split := encoding.split_event(data):
            step, summary = split
            for layout in self._layouts:
                if (values := layout.decode(summary)) is not None:
                    self._add_scalars(layout.tags, step, values)
                    summary = summary[layout.size :]
                    break
            self._add_values(step, Summary.FromString(bytes(summary)).value)
        else:
            event = Event.FromString(data)
            self.started = min(self.started, event.wall_time)
            self._add_values(event.step, event.summary.value)

    def _add_values(self, step: int, values: Any) -> None:
        scalars = {}
        for value in values:
            plugin = value.metadata.plugin_data.plugin_name
            if value.HasField("simple_value"):
                scalars[value.tag] = value.simple_value
            elif plugin == "scalars" and value.tensor.float_val:
                scalars[value.tag] = value.tensor.float_val[0]
            elif value.HasField("histo"):
                self.histograms[value.tag].append((step, self.offset))
            elif value.tag == tags.CHECKUP:
                self.checkups = _fewer([*self.checkups, _Checkup(step, value.tensor.string_val[0])])
            elif plugin == tags.PLUGIN:
                self.notes.append((value.tag, step, json.loads(value.tensor.string_val[0])))
        if scalars:
            self._add_scalars(tuple(scalars), step, np.array(list(scalars.values()), "<f4"))
        if len(scalars) >= _WIDE:
            self._layouts = [encoding.scalars(tuple(scalars)), *self._layouts[:7]]
            self._layouts.sort(key=lambda layout: -layout.size)

    def _add_scalars(self, names: tuple[str, ...], step: int, values: NDArray[np.float32]) -> None:
        block = self.blocks[names]
        block.order.append(self.offset)
        block.steps.append(step)
        block.values += values.tobytes()


def _standing(steps: Steps) -> NDArray[np.bool_]:
    """Which points stand: one that is written later replaces all from its step on, as after a resume."""
    lowest_later = np.minimum.accumulate(np.append(steps[1:], np.iinfo(np.int64).max)[::-1])[::-1]
    return steps < lowest_later[: len(steps)]


def _copy(source: Any, rows: Any, columns: list[int], target: Any, to_rows: Any, to_columns: list[int]) -> None:
    """Indexes by slices where it can, which for a hundred million values is ten times faster."""

    def compact(indices: Any) -> Any:
        strides = np.unique(np.diff(indices))
        even = len(strides) == 1 and strides[0] > 0
        return slice(indices[0], indices[-1] + 1, strides[0]) if even else np.array(indices, np.int64)

    def both(first: Any, second: Any) -> Any:
        first, second = compact(first), compact(second)
        return (first, second) if slice in (type(first), type(second)) else np.ix_(first, second)

    target[both(to_rows, to_columns)] = source[both(rows, columns)]


def run_folders(root: str | os.PathLike[str], suffix: str = "") -> list[str]:
    """The folders at or below `root` that hold event files whose names end in `suffix`, relative to it."""
    system, path = url_to_fs(os.fspath(root))
    system.invalidate_cache()
    found = (file for file in system.find(path) if "tfevents" in posixpath.basename(file) and file.endswith(suffix))
    return sorted({posixpath.relpath(posixpath.dirname(file), path) for file in found})


class Run:
    """The event files of one folder. `refresh` reads only what has been added since the last call."""

    def __init__(self, folder: str | os.PathLike[str], seconds: float = float("inf")) -> None:
        self.folder = os.fspath(folder)
        self._system, self._path = url_to_fs(self.folder)
        self._files: dict[str, _File] = {}
        self.refresh(seconds)

    @classmethod
    def find(cls, root: str | os.PathLike[str]) -> "Run":
        """The run in `root`, or else the only one below it."""
        folders = run_folders(root)
        if not folders:
            raise FileNotFoundError(f"there are no event files in {root}. Give the folder of a run.")
        if "." not in folders and len(folders) > 1:
            shown = ", ".join(folders[-5:])
            raise ValueError(f"{root} holds {len(folders)} runs. Give the folder of one, such as: {shown}")
        return cls(root if "." in folders else f"{os.fspath(root)}/{folders[0]}")

    def refresh(self, seconds: float = float("inf")) -> bool:
        """Returns whether there was anything new. If that takes over `seconds`, it stops and sets `behind`."""
        self._deadline, self.behind = time.monotonic() + seconds, False
        self._system.invalidate_cache()
        grew = False
        for entry in self._system.ls(self._path, detail=True):
            if entry["type"] == "directory" or "tfevents" not in posixpath.basename(entry["name"]):
                continue
            file = self._files.setdefault(entry["name"], _File())
            if entry["size"] > file.offset or entry.get("islink"):
                grew |= self._read(entry["name"], file)
        self._files = dict(sorted(self._files.items(), key=lambda item: (item[1].started, item[0])))
        for _, _, content in (note for file in self._files.values() for note in file.notes):
            if content["version"] > tags.FORMAT_VERSION:
                raise ValueError(
                    f"{self.folder} was written in format {content['version']}, and this gradlight reads up "
                    f"to {tags.FORMAT_VERSION}. Upgrade gradlight."
                )
        return grew

    @property
    def damage(self) -> list[str]:
        """One sentence for each damaged file. A last record that is only cut off, as after a kill, is no damage."""
        return [
            f"{posixpath.basename(name)} is damaged: {file.damaged} of its bytes could not be read, so some points "
            "are missing."
            for name, file in self._files.items()
            if file.damaged
        ]

    def _read(self, name: str, file: _File) -> bool:
        before = file.offset
        with self._system.open(name, "rb") as stream:
            stream.seek(file.offset)
            for data, size in encoding.records(stream):
                try:
                    if data is None:
                        file.damaged += size
                    else:
                        file.add(data)
                except DecodeError as error:
                    raise ValueError(f"{name} holds records that are not TensorBoard events.") from error
                file.offset += size
                if time.monotonic() > self._deadline:
                    self.behind = True
                    break
        return file.offset > before

    def curves(self, prefix: str | tuple[str, ...] = "") -> dict[str, Curve]:
        """The scalars whose tags begin with `prefix`."""
        parts = defaultdict(list)
        for place, file in enumerate(self._files.values()):
            for names, block in file.blocks.items():
                columns = [column for column, tag in enumerate(names) if tag.startswith(prefix)]
                if not columns:
                    continue
                order, steps = np.array(block.order) + (place << 48), np.array(block.steps)
                values = np.frombuffer(block.values, "<f4").reshape(len(steps), -1)[:, columns]
                for column, row in zip(columns, values.T.astype(np.float64, order="C"), strict=True):
                    parts[names[column]].append((order, steps, row))
        curves = {}
        for tag, pieces in parts.items():
            order, steps, row = (np.concatenate(column) for column in zip(*pieces, strict=True))
            written = np.argsort(order, kind="stable")
            kept = written[_standing(steps[written])]
            curves[tag] = steps[kept], row[kept]
        for step, content in self.notes(tags.WIDE):
            for tag in content["values"].keys() & curves.keys():
                steps, row = curves[tag]
                row[(steps == step) & np.isin(np.abs(row), _CLAMPED)] = content["values"][tag]
        return curves

    def tags(self) -> set[str]:
        """Those of the scalars."""
        return {tag for file in self._files.values() for names in file.blocks for tag in names}

    def matrix(self, wanted: Sequence[str], only: Steps | None = None) -> tuple[Steps, NDArray[np.float32]]:
        """The steps at which any of these tags was written, or `only` those, and values of shape (steps, tags)."""
        places = {tag: place for place, tag in enumerate(wanted)}
        found: list[Any] = []  # (block, its events' order, its columns, the matrix's columns)
        for number, file in enumerate(self._files.values()):
            for names, block in file.blocks.items():
                if pairs := [(column, places[tag]) for column, tag in enumerate(names) if tag in places]:
                    found.append((block, np.array(block.order) + (number << 48), *map(list, zip(*pairs, strict=True))))
        order = np.concatenate([np.zeros(0, np.int64), *(order for _, order, _, _ in found)])
        steps = np.array([step for block, *_ in found for step in block.steps], np.int64)
        written = np.argsort(order)
        stands = np.zeros(len(steps), bool)
        stands[written] = _standing(steps[written])
        rows = np.sort(steps[stands]) if only is None else only
        values, start = np.full((len(rows), len(wanted)), MISSING, np.float32), 0
        for block, order, columns, targets in found:
            span = slice(start, start := start + len(order))
            taken = np.flatnonzero(stands[span] & np.isin(steps[span], rows))
            source = np.frombuffer(block.values, "<f4").reshape(len(order), -1)
            _copy(source, taken, columns, values, np.searchsorted(rows, steps[span][taken]), targets)
        return rows, values

    def notes(self, tag: str) -> list[tuple[int, dict[str, Any]]]:
        """The (step, content) of every note with this tag, oldest first."""
        return [(step, content) for f in self._files.values() for name, step, content in f.notes if name == tag]

    def checkups(self) -> list[tuple[int, dict[str, Any]]]:
        """The (step, content) of those that stand, oldest first. Of a long run's, only some are kept."""
        found = [checkup for file in self._files.values() for checkup in file.checkups]
        standing = _standing(np.array([checkup.step for checkup in found], np.int64))
        return [(each.step, each.content) for each in _fewer(list(itertools.compress(found, standing)))]

    def standing_notes(self, tag: str) -> list[tuple[dict[str, Any], bool]]:
        """Each note's content, and whether it stands: it does not if a later attempt began at or before its step."""
        found, resumed_at = [], float("inf")
        for file in reversed(self._files.values()):
            for name, step, content in reversed(file.notes):
                if name == tag:
                    found.append((content, step < resumed_at))
                elif name == tags.ATTEMPT:
                    resumed_at = min(resumed_at, step)
        return found[::-1]

    def histogram_places(self, tag: str) -> list[tuple[int, str, int]]:
        """The (step, file, offset) of a tag's histograms. They stay on disk until `histograms_at` reads them."""
        places = [(step, name, at) for name, f in self._files.items() for step, at in f.histograms.get(tag, ())]
        standing = _standing(np.array([step for step, _, _ in places], np.int64))
        return [place for place, stands in zip(places, standing, strict=True) if stands]

    def histograms_at(self, name: str, offset: int) -> dict[str, NDArray[np.float64]]:
        """One event's histograms, each as rows of (left edge, right edge, count)."""
        with self._system.open(name, "rb") as stream:
            stream.seek(offset)
            data, _ = next(encoding.records(stream))
        found = {value.tag: value.histo for value in Event.FromString(data).summary.value if value.histo.bucket}
        return {tag: np.array([[h.min, *h.bucket_limit[:-1]], h.bucket_limit, h.bucket]).T for tag, h in found.items()}

    def histograms(self) -> dict[str, Curve]:
        events: dict[tuple[str, int], dict[str, NDArray[np.float64]]] = {}
        result = {}
        for tag in dict.fromkeys(tag for file in self._files.values() for tag in file.histograms):
            places = self.histogram_places(tag)
            for _, name, offset in places:
                if (name, offset) not in events:
                    events[name, offset] = self.histograms_at(name, offset)
            buckets = [events[name, offset].get(tag, np.zeros((0, 3))) for _, name, offset in places]
            padded = np.zeros((len(buckets), max(map(len, buckets)), 3))
            for target, rows in zip(padded, buckets, strict=True):
                target[: len(rows)] = rows
            result[tag] = np.array([step for step, _, _ in places]), padded
        return result


class RecentRun(Run):
    """A run that is still training, from its events as they are written. It forgets all but the latest points."""

    def __init__(self, points: int = 100) -> None:
        self.folder, self.behind, self._points = "", False, points
        self._files = {"": _File()}

    def add(self, event: bytes) -> None:
        file = self._files[""]
        file.add(event)
        file.offset += 1
        file.histograms.clear()
        if file.offset % self._points == 0:
            for names, block in list(file.blocks.items()):
                old = bisect.bisect_left(block.order, file.offset - self._points)
                del block.order[:old], block.steps[:old], block.values[: old * 4 * len(names)]
                if not block.order:
                    del file.blocks[names]
            passing = [note for note in file.notes if note[0] in (tags.INCIDENT, tags.WIDE)]
            file.notes = [note for note in file.notes if note[0] not in (tags.INCIDENT, tags.WIDE)] + passing[
                -self._points :
            ]


def read(run: str | os.PathLike[str], *, histograms: bool = False) -> dict[str, Curve]:
    """A run's scalars as `{tag: (steps, values)}`, with every point and without importing torch.

    `run` is a folder or fsspec URL with event files, or with exactly one such folder below it. After a resume,
    the newer points replace the older. With `histograms=True`, those tags are included too: their values have
    shape (steps, buckets, 3), each bucket being (left edge, right edge, count), padded with zeros.
    """
    found = Run.find(run)
    for sentence in found.damage:
        logging.getLogger(__name__).warning("gradlight: %s", sentence)
    return found.curves() | (found.histograms() if histograms else {})
