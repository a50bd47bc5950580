"""From a command line to one call of a function on every rank, for each job of a sweep."""

import os
import sys
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from gradlight.cli import launch
from gradlight.cli._compat import allow_lazy_help
from gradlight.cli.arguments import Arguments
from gradlight.cli.errors import UsageError, explain
from gradlight.cli.folder import checkpoint_to_resume, run_name, search_paths
from gradlight.cli.job import Job
from gradlight.cli.rendezvous import Rendezvous
from gradlight.cli.world import RankEnv, ranks_per_node

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # installed, or a checkout
_GIVEN_FOLDER = [f"hydra.run.dir=${{oc.env:{launch.FOLDER}}}", "hydra.output_subdir=null", "hydra.mode=RUN"]


class Program:
    """`gradlight COMMAND`. The same command line serves the process that starts the ranks, and each rank."""

    def __init__(self, command: str, arguments: list[str], work: Callable[[Job], int]) -> None:
        self._command, self._arguments, self._work = command, Arguments.parse(arguments), work
        self._env = None if self._arguments.flags else RankEnv.detect()  # those flags only print something
        self._rendezvous: Rendezvous | None = None
        self._status = 0

    def run(self) -> int:
        launch.follow_parent()
        sys.path += search_paths(Path.cwd(), [Path(folder).absolute() for folder in self._arguments.config_dirs])
        try:
            self._compose(self._own_overrides())
        except Exception as error:
            self._fail(error)
        finally:
            if self._rendezvous:
                self._rendezvous.leave()
        if self._env and self._status:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(self._status)  # an orderly exit can wait forever for ranks that are gone
        return self._status

    def _own_overrides(self) -> list[str]:
        """Only rank 0 chooses a folder. Under `${now:}`, each rank would choose its own."""
        if self._env and self._arguments.multirun:
            raise UsageError("-m starts each job's ranks itself. Run it without torchrun or srun.")
        if self._env and self._env.size > 1:
            self._rendezvous = Rendezvous(self._env)
            if self._env.rank > 0:
                os.environ[launch.FOLDER] = self._rendezvous.start()[0]
        elif not self._env and launch.node_rank() > 0 and "MASTER_ADDR" in os.environ:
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
            if self._status > 128 and not self._env:  # stopped by a signal, so the rest of a sweep is too
                sys.exit(self._status)

        sys.argv[1:] = words  # Hydra reads nothing else
        allow_lazy_help()
        hydra.main(str(CONF), "train", version_base="1.3")(job)()

    def _job(self, config: DictConfig) -> int:
        settings = HydraConfig.get()
        folder = Path(settings.runtime.output_dir)
        if settings.mode == RunMode.MULTIRUN:
            print(f"\nJob {settings.job.num}: {' '.join(settings.overrides.task)}", flush=True)
        if self._rendezvous:
            _, clock = self._rendezvous.start(str(folder))
            OmegaConf.register_new_resolver(
                "now", lambda form: datetime.fromtimestamp(clock).strftime(form), replace=True
            )
        OmegaConf.resolve(config)
        per_node = ranks_per_node(config.trainer, self._env)
        checkpoint = checkpoint_to_resume(config, folder)
        ranks = per_node * config.trainer.num_nodes
        if config.ranks.stages != 1 and not self._env:
            from gradlight.cli.build import check_layout

            check_layout(config, ranks)
        if self._env or (ranks == 1 and settings.mode == RunMode.RUN):
            if self._rendezvous:
                resolved: Any = OmegaConf.to_container(config)
                self._rendezvous.agree({**resolved, "the checkpoint to resume": checkpoint})
            return self._work(Job(config, folder, checkpoint, per_node, self._env))
        overrides = [*settings.overrides.hydra, *settings.overrides.task]
        if settings.mode == RunMode.MULTIRUN:
            overrides += [f"hydra.job.num={settings.job.num}", f"hydra.job.id={settings.job.id}"]
        os.chdir(settings.runtime.cwd)  # with hydra.job.chdir, each rank moves by itself
        words = [self._command, *overrides, *self._arguments.search]
        return launch.launch(words, folder, per_node, config.trainer.num_nodes)

    def _fail(self, error: Exception) -> None:
        self._status = 1
        if self._env:
            launch.report_failure(self._env.rank, explain(error))
        else:
            print(explain(error), file=sys.stderr)
