"""An incident's folder.

incident.pt      the format's version, the step, its layout and precision, and recent per-layer norms
rank_R.pt        that rank's batches, each with the random state before it, and its `State`s
weights_S.pt     the state_dict of pipeline stage S before the step, unless it was past the size limit
"""

import contextlib
import io
import os
import posixpath
from collections.abc import Mapping
from typing import Any

import torch
from fsspec.core import url_to_fs

FORMAT, FORMAT_VERSION = "gradlight incident", 1
SUMMARY = "incident.pt"


def serialized(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def stored_names(dirpath: str) -> list[str]:
    system, path = url_to_fs(dirpath)
    names = map(posixpath.basename, system.ls(path, detail=False) if system.isdir(path) else [])
    return [name for name in names if name.startswith("step_")]


def write(folder: str, files: Mapping[str, bytes]) -> None:
    """The folder appears whole or not at all."""
    system, path = url_to_fs(folder)
    partial = f"{posixpath.dirname(path)}/.{posixpath.basename(path)}.partial"
    try:
        system.makedirs(partial, exist_ok=True)
        for name, data in files.items():
            system.pipe_file(f"{partial}/{name}", data)
        system.mv(partial, path, recursive=True)
    except Exception:
        with contextlib.suppress(Exception):
            system.rm(partial, recursive=True)
        raise


class Stored:
    """An incident that is being read. Its files are loaded with `weights_only`, so they cannot run code."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder).removesuffix(SUMMARY)
        self._system, self._path = url_to_fs(self.folder)
        if not self._system.isfile(f"{self._path}/{SUMMARY}"):
            inside = stored_names(self.folder) + [f"incidents/{n}" for n in stored_names(f"{self.folder}/incidents")]
            hint = f" Give one of those inside it, such as {min(inside)}." if inside else ""
            raise ValueError(f"{self.folder} is not an incident's folder: it has no {SUMMARY}.{hint}")
        self.summary: dict[str, Any] = self.load(SUMMARY)
        if not isinstance(self.summary, dict) or self.summary.get("format") != FORMAT:
            raise ValueError(f"{self.folder} is not an incident that gradlight wrote.")
        if self.summary["version"] > FORMAT_VERSION:
            raise ValueError(f"{self.folder} is in format {self.summary['version']}. Upgrade gradlight to read it.")

    def load(self, name: str) -> Any:
        try:
            with self._system.open(f"{self._path}/{name}", "rb") as file:
                return torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # the unpickler raises whatever the bytes lead it to
            raise ValueError(
                f"{self.folder} is damaged or not an incident: {name} is missing, cut off or of another kind "
                f"({type(error).__name__})."
            ) from error
