"""A run's folder: its name, its resolved config, and whether a run in it is to go on."""

import functools
import hashlib
import os
import sys
import time
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from omegaconf import DictConfig, OmegaConf

from gradlight.cli.errors import UsageError
from gradlight.cli.rendezvous import first_difference, flattened

CONFIG = "config.yaml"
LAST = "checkpoints/last.ckpt"


@functools.cache
def run_name() -> str:
    """Under SLURM it depends only on the job and the command, so that a requeued job finds its folder."""
    if job := os.environ.get("SLURM_JOB_ID"):
        return f"slurm_{job}_{hashlib.sha256(ascii(sys.argv[1:]).encode()).hexdigest()[:4]}"
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(2).hex()}"


def _identity(config: Any) -> dict[str, Any]:
    """What must stay the same for a run to be the same run. Its layout and length may change."""
    flat = flattened(OmegaConf.to_container(config, resolve=True))
    return {k: v for k, v in flat.items() if k.split(".")[0] in ("model", "data", "seed") and k != "data.batch_size"}


def checkpoint_to_resume(config: DictConfig, folder: Path) -> str | None:
    """`ckpt_path`, unless the folder holds this same run's later checkpoint."""
    given = None if config.ckpt_path is None else os.path.expanduser(str(config.ckpt_path))
    if (folder / LAST).exists() and (folder / CONFIG).exists():
        saved: Any = OmegaConf.load(folder / CONFIG)
        if given is None and (difference := first_difference(_identity(saved), _identity(config))):
            key, old, new = difference
            raise UsageError(f"{folder} holds a run with {key}={old}, not {new}. Choose another hydra.run.dir.")
        if given is None or config.ckpt_path == saved.ckpt_path:
            return str(folder / LAST)
    if given is not None:
        system, path = url_to_fs(given)
        if not system.isfile(path):
            raise UsageError(f"there is no checkpoint file at ckpt_path={given}. A run keeps its own in {LAST}.")
    return given


def import_paths(folder: Path) -> list[str]:
    """Where the run found its `_target_`s, from Hydra's own record of it."""
    try:
        runtime: Any = OmegaConf.load(folder / ".hydra/hydra.yaml").hydra.runtime
    except FileNotFoundError:
        return []
    dirs = [Path(source.path) for source in runtime.config_sources if source.provider == "command-line"]
    return search_paths(Path(runtime.cwd), dirs)


def search_paths(cwd: Path, config_dirs: list[Path]) -> list[str]:
    """A user's `_target_` may be in the current folder, or in or beside their config folder."""
    return [str(path) for path in (cwd, *config_dirs, *(path.parent for path in config_dirs))]
