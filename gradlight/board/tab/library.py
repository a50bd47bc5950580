"""The runs that a TensorBoard was pointed at, read as they grow."""

import os
import posixpath
import re
from typing import Any

from gradlight.board.tab.differences import Search
from gradlight.board.tab.maps import Map
from gradlight.board.tab.overview import Snapshot
from gradlight.events import tags
from gradlight.events.folders import event_files, natural_order
from gradlight.events.reader import Run

READ_SECONDS = 1.0  # for one request, so that a huge run fills in while the page stays usable
OPEN_RUNS = 3


def _last_begun(files: list[str]) -> int:
    """An event file's name holds the second in which it was begun, on every file system."""
    return max((int(second) for name in files for second in re.findall(r"tfevents\.([0-9]+)", name)), default=0)


class Library:
    def __init__(self, logdir: str, spec: str) -> None:
        # --logdir_spec is NAME:PATH,NAME:PATH, where a name is optional and a path may be a URL.
        named = [re.fullmatch(r"(?:([^:/]+):(?!//))?(.*)", part) for part in spec.split(",") if part]
        roots = [(match[1] or match[2], match[2]) for match in named if match] or [("", logdir)]
        self._roots = [(name, os.path.expanduser(path)) for name, path in roots if path]
        self._folders: dict[str, str] = {}
        self._open: dict[str, Snapshot] = {}
        self._searches: dict[tuple[Run, Run], Search] = {}

    def answer(self, question: str, query: dict[str, str]) -> Any:
        if question == "runs":
            return self._runs()
        if question == "overview":
            return self._snapshot(query["run"], refresh=True).overview
        if question == "difference":
            return self._difference(self._snapshot(query["run"]), self._snapshot(query["versus"]))
        snapshots = [self._snapshot(name) for name in (query["run"], query.get("versus")) if name]
        return getattr(Map([snapshot.views for snapshot in snapshots], query), question)()

    def _runs(self) -> dict[str, Any]:
        folders, begun = {}, {}
        for prefix, root in self._roots:
            for inner, files in event_files(root, tags.FILE_SUFFIX).items():
                name = posixpath.normpath(posixpath.join(prefix, inner))
                folders[name], begun[name] = root if inner == "." else f"{root}/{inner}", _last_begun(files)
        self._folders, names = folders, sorted(folders, key=natural_order)
        newest = max(reversed(names), key=lambda name: begun[name], default=None)
        return {"runs": names, "newest": newest, "logdir": ", ".join(path for _, path in self._roots)}

    def _difference(self, first: Snapshot, second: Snapshot) -> dict[str, Any]:
        pair, still_open = (first.run, second.run), {snapshot.run for snapshot in self._open.values()}
        self._searches = {
            runs: search for runs, search in self._searches.items() if search.running or still_open.issuperset(runs)
        }
        last = self._searches.get(pair)
        if last is None or last.is_outdated(first, second):
            self._searches[pair] = Search(first, second, last.answer if last else None)
        return self._searches[pair].answer

    def _snapshot(self, name: str, refresh: bool = False) -> Snapshot:
        if name not in self._folders and name not in self._runs()["runs"]:
            raise ValueError(f"there is no run {name!r}")
        if (snapshot := self._open.pop(name, None)) is None:
            snapshot = Snapshot(Run(self._folders[name], READ_SECONDS))
        elif refresh and not any(search.running and snapshot.run in pair for pair, search in self._searches.items()):
            was_behind = snapshot.run.behind
            if snapshot.run.refresh(READ_SECONDS) or was_behind:
                snapshot = Snapshot(snapshot.run)
        self._open = dict([*self._open.items(), (name, snapshot)][-OPEN_RUNS:])
        return snapshot
