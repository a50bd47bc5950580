"""Finds the folders that hold event files."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


def is_event_file(path: str) -> bool:
    return "tfevents" in posixpath.basename(path)


def natural_order(name: str) -> list[str | int]:
    """A key that sorts `version_9` before `version_10`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]


def _local_files(root: str) -> Iterator[str]:
    """Follows symbolic links. A folder is listed once, and under a link's name only if it has no other."""
    tops, seen = [root], set()
    for top in tops:
        for folder, inner, files in os.walk(top):
            if (real := os.path.realpath(folder)) in seen:
                inner.clear()
                continue
            seen.add(real)
            tops += filter(os.path.islink, sorted(f"{folder}/{name}" for name in inner))
            yield from (f"{folder}/{name}" for name in files)


def event_files(root: str | os.PathLike[str], suffix: str = "") -> dict[str, list[str]]:
    """The names of those that end in `suffix`, by their folder relative to `root`, which is a path or an fsspec URL."""
    system, path = url_to_fs(os.fspath(root))
    system.invalidate_cache()
    found = defaultdict(list)
    for file in _local_files(path) if isinstance(system, LocalFileSystem) else system.find(path):
        if is_event_file(file) and file.endswith(suffix):
            folder, name = posixpath.split(file)
            found[posixpath.relpath(f"/{folder}", f"/{path}")].append(name)
    return dict(found)


def run_folders(root: str | os.PathLike[str], suffix: str = "") -> list[str]:
    """The folders at or below `root` that hold event files whose names end in `suffix`, relative to it."""
    return sorted(event_files(root, suffix))
