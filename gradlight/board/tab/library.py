"""The runs that a TensorBoard was pointed at, read as they grow."""

import os
import posixpath
import re
from typing import Any

from gradlight.board.tab.answers import Answers
from gradlight.events import tags
from gradlight.events.reader import Run, run_folders

READ_SECONDS = 1.0  # for one request, so that a huge run fills in while the page stays usable
OPEN_RUNS = 3


class Library:
    def __init__(self, logdir: str, spec: str) -> None:
        # --logdir_spec is NAME:PATH,NAME:PATH, where a name is optional and a path may be a URL.
        named = [re.fullmatch(r"(?:([^:/]+):(?!//))?(.*)", part) for part in spec.split(",") if part]
        roots = [(match[1] or match[2], match[2]) for match in named if match] or [("", logdir)]
        self._roots = [(name, os.path.expanduser(path)) for name, path in roots if path]
        self._folders: dict[str, str] = {}
        self._open: dict[str, Answers] = {}

    def _runs(self) -> list[str]:
        self._folders = {
            posixpath.normpath(posixpath.join(name, inner)): root if inner == "." else f"{root}/{inner}"
            for name, root in self._roots
            for inner in run_folders(root, tags.FILE_SUFFIX)
        }
        return list(self._folders)

    def answer(self, question: str, query: dict[str, str]) -> Any:
        if question == "runs":
            return {"runs": self._runs(), "logdir": ", ".join(path for _, path in self._roots)}
        name = query["run"]
        if name not in self._folders and name not in self._runs():
            raise ValueError(f"there is no run {name!r}")
        answers = self._open.pop(name, None) or Answers(Run(self._folders[name], READ_SECONDS))
        if question == "overview" and answers.run.refresh(READ_SECONDS):
            answers = Answers(answers.run)
        self._open = dict([*self._open.items(), (name, answers)][-OPEN_RUNS:])
        return getattr(answers, question)(query)
