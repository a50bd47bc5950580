"""From a command line to one call of a function on every rank, for each job of a sweep."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from gradlight.cli import launch
from gradlight.cli.arguments import Arguments
from gradlight.cli.errors import UsageError, explain
from gradlight.cli.folder import checkpoint_to_resume, run_name, search_paths
from gradlight.cli.meeting import Meeting
from gradlight.cli.world import Place, ranks_per_node

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # installed, or a checkout
_GIVEN_FOLDER = [f"hydra.run.dir=${{oc.env:{launch.FOLDER}}}", "hydra.output_subdir=null", "hydra.mode=RUN"]


@dataclass(frozen=True)
class Job:
    config: DictConfig  # resolved, and the same on every rank
    folder: Path
    checkpoint: str | None
    per_node: int
    place: Place | None  # None when this process is the whole job

    @property
    def rank(self) -> int:
        return self.place.rank if self.place else 0


class Program:
    """`gradlight COMMAND`. The same command line serves the process that starts the ranks, and each rank."""

    def __init__(self, command: str, arguments: list[str], work: Callable[[Job], int]) -> None:
        self._command, self._arguments, self._work = command, Arguments.parse(arguments), work
        self._place = None if self._arguments.flags else Place.detect()  # those flags only print something
        self._meeting: Meeting | None = None
        self._status = 0

    def run(self) -> int:
        launch.follow_parent()
        sys.path += search_paths(Path.cwd(), [Path(folder).absolute() for folder in self._arguments.config_dirs])
        try:
            self._compose(self._own_overrides())
        except Exception as error:
            self._fail(error)
        finally:
            if self._meeting:
                self._meeting.leave()
        if self._place and self._status:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(self._status)  # an orderly exit can wait forever for ranks that are gone
        return self._status

    def _own_overrides(self) -> list[str]:
        """Only rank 0 chooses a folder. Under `${now:}`, each rank would choose its own."""
        if self._place and self._arguments.multirun:
            raise UsageError("-m starts each job's ranks itself. Run it without torchrun or srun.")
        if self._place and self._place.size > 1:
            self._meeting = Meeting(self._place)
            if self._place.rank > 0:
                os.environ[launch.FOLDER] = self._meeting.start()[0]
        elif not self._place and launch.node_rank() > 0 and "MASTER_ADDR" in os.environ:
            os.environ[launch.FOLDER] = os.getcwd()
        return _GIVEN_FOLDER if launch.FOLDER in os.environ else []

    def _compose(self, overrides: list[str]) -> None:
        arguments = self._arguments
        run_name()  # from the user's own command line
        OmegaConf.register_new_resolver("run_name", run_name, replace=True)
        words = [*arguments.overrides, *overrides, *arguments.search, *arguments.flags, *["-m"] * arguments.multirun]

        def job(config: DictConfig) -> None:
            try:
                self._status = max(self._status, self._job(config))
            except Exception as error:
                self._fail(error)
            if self._status > 128 and not self._place:  # stopped by a signal, so the rest of a sweep is too
                sys.exit(self._status)

        sys.argv[1:] = words  # Hydra reads nothing else
        if sys.version_info >= (3, 14):  # argparse has begun to reject Hydra's lazy help text
            argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
        hydra.main(str(CONF), "train", version_base="1.3")(job)()

    def _job(self, config: DictConfig) -> int:
        settings = HydraConfig.get()
        folder = Path(settings.runtime.output_dir)
        if settings.mode == RunMode.MULTIRUN:
            print(f"\nJob {settings.job.num}: {' '.join(settings.overrides.task)}", flush=True)
        if self._meeting:
            _, clock = self._meeting.start(str(folder))
            OmegaConf.register_new_resolver(
                "now", lambda form: datetime.fromtimestamp(clock).strftime(form), replace=True
            )
        OmegaConf.resolve(config)
        per_node = ranks_per_node(config.trainer, self._place)
        checkpoint = checkpoint_to_resume(config, folder)
        ranks = per_node * config.trainer.num_nodes
        if config.ranks.stages != 1 and not self._place:
            from gradlight.cli.build import check_layout

            check_layout(config, ranks)
        if self._place or (ranks == 1 and settings.mode == RunMode.RUN):
            if self._meeting:
                resolved: Any = OmegaConf.to_container(config)
                self._meeting.agree({**resolved, "the checkpoint to resume": checkpoint})
            return self._work(Job(config, folder, checkpoint, per_node, self._place))
        overrides = [*settings.overrides.hydra, *settings.overrides.task]
        if settings.mode == RunMode.MULTIRUN:
            overrides += [f"hydra.job.num={settings.job.num}", f"hydra.job.id={settings.job.id}"]
        os.chdir(settings.runtime.cwd)  # with hydra.job.chdir, each rank moves by itself
        words = [self._command, *overrides, *self._arguments.search]
        return launch.launch(words, folder, per_node, config.trainer.num_nodes)

    def _fail(self, error: Exception) -> None:
        self._status = 1
        if self._place:
            launch.report_failure(self._place.rank, explain(error))
        else:
            print(explain(error), file=sys.stderr)
