"""Reads a run's event files, all points of them, while the run goes on or after it."""

import contextlib
import functools
import itertools
import json
import logging
import math
import os
import posixpath
import struct
import time
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from fsspec.core import url_to_fs
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from gradlight.events import encoding, history, tags
from gradlight.events.folders import is_event_file
from gradlight.events.folders import run_folders as run_folders
from gradlight.events.migration import checkup_of_version_1
from gradlight.events.records import Checkup
from gradlight.events.scalars import MISSING as MISSING
from gradlight.events.scalars import Curve as Curve
from gradlight.events.scalars import ScalarStore, Timeline, not_overwritten
from gradlight.events.scalars import Steps as Steps

_CLAMPED = (np.finfo(np.float32).smallest_subnormal, np.finfo(np.float32).max)
_NEVER = int(np.iinfo(np.int64).max)
MOST_CHECKUPS, LATEST_CHECKUPS = 32, 8  # that are kept, and how many of them are always the latest


@dataclass
class _Checkup:
    step: int
    text: bytes

    @functools.cached_property
    def content(self) -> Checkup:
        note = json.loads(self.text)
        return (checkup_of_version_1 if note["version"] == 1 else Checkup.decoded)(self.step, note)


def _fewer(checkups: list[_Checkup]) -> list[_Checkup]:
    """Keeps the first ones and the last ones, and of the rest those that are furthest apart."""

    def gap(at: int) -> int:
        return checkups[at + 1].step - checkups[at - 1].step

    while len(checkups) > MOST_CHECKUPS:
        del checkups[min(range(12, len(checkups) - LATEST_CHECKUPS), key=gap)]
    return checkups


class _File:
    """What has been read so far of one event file. Its scalars go to the run's store."""

    def __init__(self, number: int, scalars: ScalarStore) -> None:
        self.number, self._scalars = number, scalars
        self.offset = 0
        self.damaged = 0  # bytes
        self.started, self.ended = math.inf, -math.inf
        self.first_step = _NEVER  # of the attempt that began with this file
        self.replaced_from = _NEVER  # the first step that a later attempt has trained again
        self.histograms: dict[str, list[tuple[int, int]]] = defaultdict(list)  # (step, record's offset)
        self.notes: list[tuple[str, int, dict[str, Any]]] = []
        self.checkups: list[_Checkup] = []

    def add(self, data: bytes) -> None:
        if split := encoding.split_event(data):
            (self.ended,) = struct.unpack_from("<d", data, 1)
            step, (numbers, values, rest) = split[0], self._scalars.decode(split[1])
            others = Summary.FromString(rest).value if rest else ()
        else:
            event = Event.FromString(data)
            self.started, self.ended = min(self.started, event.wall_time), event.wall_time
            step, numbers, values, others = event.step, b"", b"", event.summary.value
        if others and (scalars := self._sort_out(step, others)):
            numbers += array("i", map(self._scalars.number, scalars)).tobytes()
            values += np.array(list(scalars.values()), "<f4").tobytes()
        if numbers:
            self._scalars.add(self.number, step, numbers, values)

    def _sort_out(self, step: int, values: Any) -> dict[str, float]:
        """Keeps the histograms and notes, and returns the scalars."""
        scalars = {}
        for value in values:
            if value.HasField("simple_value"):
                scalars[value.tag] = value.simple_value
            elif value.HasField("histo"):
                self.histograms[value.tag].append((step, self.offset))
            elif (plugin := value.metadata.plugin_data.plugin_name) == "scalars" and value.tensor.float_val:
                scalars[value.tag] = value.tensor.float_val[0]
            elif value.tag == tags.CHECKUP:
                self.checkups = _fewer([*self.checkups, _Checkup(step, value.tensor.string_val[0])])
            elif plugin == tags.PLUGIN:
                self.notes.append((value.tag, step, json.loads(value.tensor.string_val[0])))
                if value.tag == tags.ATTEMPT:
                    self.first_step = min(self.first_step, step)
        return scalars


class Run:
    """The event files of one folder. `refresh` reads only what has been added since the last call."""

    def __init__(self, folder: str | os.PathLike[str], seconds: float = float("inf")) -> None:
        self.folder = os.fspath(folder)
        self._system, self._path = url_to_fs(self.folder)
        self._forget()
        self.refresh(seconds)

    def _forget(self) -> None:
        self._files: dict[str, _File] = {}  # oldest first
        self._scalars = ScalarStore()

    @classmethod
    def find(cls, root: str | os.PathLike[str]) -> "Run":
        """The run in `root`, or else the only one below it."""
        folders = run_folders(root := os.fspath(root))
        if not folders:
            raise FileNotFoundError(f"there are no event files in {root}. Give the folder of a run.")
        if "." not in folders and len(folders) > 1:
            shown = ", ".join(folders[-5:])
            raise ValueError(f"{root} holds {len(folders)} runs. Give the folder of one, such as: {shown}")
        return cls(root if "." in folders else f"{os.fspath(root)}/{folders[0]}")

    def refresh(self, seconds: float = float("inf")) -> bool:
        """Returns whether anything has changed. If that takes over `seconds`, it stops and sets `behind`."""
        self._deadline, self.behind = time.monotonic() + seconds, False
        self._system.invalidate_cache()
        entries = (entry for entry in self._system.ls(self._path, detail=True) if entry["type"] != "directory")
        # Some file systems give a link's own size.
        sizes = {e["name"]: math.inf if e.get("islink") else e["size"] for e in entries if is_event_file(e["name"])}
        changed = any(sizes.get(name, -1) < file.offset for name, file in self._files.items())
        if changed:  # a file is gone or has shrunk, so the folder may hold another run by now
            self._forget()
        for name, size in sorted(sizes.items()):
            file = self._files.setdefault(name, _File(len(self._files), self._scalars))
            if size > file.offset:
                with contextlib.suppress(FileNotFoundError):  # it was deleted just now
                    changed |= self._read(name, file)
        self._files = dict(sorted(self._files.items(), key=lambda item: (item[1].started, item[0])))
        self._mark_replaced()
        for _, _, content in (note for file in self._files.values() for note in file.notes):
            if content["version"] > tags.FORMAT_VERSION:
                raise ValueError(
                    f"{self.folder} was written in format {content['version']}, and this gradlight reads up "
                    f"to {tags.FORMAT_VERSION}. Upgrade gradlight."
                )
        return changed

    def _mark_replaced(self) -> None:
        """A resumed run replaces all that gradlight wrote from its first step on, even tags that it does not write."""
        attempts = [file for file in self._files.values() if file.first_step != _NEVER]
        for name, file in self._files.items():
            later = (other.first_step for other in attempts if other is not file and other.started >= file.ended)
            file.replaced_from = min(later, default=_NEVER) if name.endswith(tags.FILE_SUFFIX) else _NEVER

    @property
    def _timeline(self) -> Timeline:
        places = np.argsort([file.number for file in self._files.values()])
        return Timeline(places, np.array([file.replaced_from for file in self._files.values()], np.int64)[places])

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
        curves = self._scalars.curves(prefix, self._timeline)
        for step, content in self.notes(tags.WIDE):
            for tag in content["values"].keys() & curves.keys():
                steps, row = curves[tag]
                row[(steps == step) & np.isin(np.abs(row), _CLAMPED)] = content["values"][tag]
        return curves

    def tags(self) -> set[str]:
        """Those of the scalars."""
        return set(self._scalars.tags)

    @property
    def tags_in_order(self) -> list[str]:
        return list(self._scalars.tags)

    def matrix(self, wanted: Sequence[str], only: Steps | None = None) -> tuple[Steps, NDArray[np.float32]]:
        """The steps at which any of these tags was written, or `only` those, and values of shape (steps, tags)."""
        return self._scalars.matrix(wanted, only, self._timeline)

    def notes(self, tag: str, replaced: bool = True) -> list[tuple[int, dict[str, Any]]]:
        """The (step, content) of each note with this tag, oldest first, with or without those a resume `replaced`."""
        return [
            (step, content)
            for file in self._files.values()
            for name, step, content in file.notes
            if name == tag and (replaced or step < file.replaced_from)
        ]

    def checkups(self) -> list[Checkup]:
        """Those that no resume has replaced, oldest first. Of a long run's, only some are kept."""
        found = [each for file in self._files.values() for each in file.checkups if each.step < file.replaced_from]
        stands = not_overwritten(np.array([checkup.step for checkup in found], np.int64))
        return [each.content for each in _fewer(list(itertools.compress(found, stands)))]

    def updates(self) -> history.History:
        parts = [np.zeros(0, history.ROW)]
        for file in self._files.values():
            own = (history.unpacked(content) for tag, _, content in file.notes if tag == tags.HISTORY)
            parts += [rows[rows["step"] < file.replaced_from] for rows in own]
        rows = (joined := np.concatenate(parts))[not_overwritten(joined["step"])]
        return history.History(rows["step"], rows["loss"], rows["lr"])

    def histogram_places(self, tag: str) -> list[tuple[int, str, int]]:
        """The (step, file, offset) of a tag's histograms. They stay on disk until `histograms_at` reads them."""
        places = [
            (step, name, offset)
            for name, file in self._files.items()
            for step, offset in file.histograms.get(tag, ())
            if step < file.replaced_from
        ]
        return list(itertools.compress(places, not_overwritten(np.array([step for step, _, _ in places], np.int64))))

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
            if not (places := self.histogram_places(tag)):
                continue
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
        self._forget()
        self._files[""] = _File(0, self._scalars)

    def add(self, event: bytes) -> None:
        file = self._files[""]
        file.add(event)
        file.offset += 1
        file.histograms.clear()
        if file.offset % self._points == 0:
            self._scalars.keep_latest(self._points)
            frequent = [note for note in file.notes if note[0] in (tags.INCIDENT, tags.WIDE, tags.HISTORY)]
            others = [note for note in file.notes if note[0] not in (tags.INCIDENT, tags.WIDE, tags.HISTORY)]
            file.notes = others + frequent[-self._points :]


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
