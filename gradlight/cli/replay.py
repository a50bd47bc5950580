"""`gradlight replay`: rebuilds a run's model from its config, and replays an incident on it."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from gradlight.cli import launch
from gradlight.cli.errors import UsageError, explain
from gradlight.cli.folder import CONFIG, import_paths
from gradlight.cli.world import RankEnv


def _run_folder(incident: Path, given: Path | None) -> Path:
    for folder in [given] if given else incident.resolve().parents:
        if (folder / CONFIG).is_file():
            return folder
    raise UsageError(
        f"found no {CONFIG} {f'in {given}' if given else f'above {incident}'}. Name the run's folder with --run or, "
        "for a run of your own Trainer, call gl.replay(path, module)."
    )


def _replay(incident: Path, run: Path, env: RankEnv | None) -> int:
    import torch
    import torch.distributed as dist

    from gradlight.cli import build
    from gradlight.integrations.replay import replay

    if env:
        if torch.cuda.is_available():
            torch.cuda.set_device(env.rank % torch.cuda.device_count())
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.device_count() >= env.size else "gloo")
    config: Any = OmegaConf.load(run / CONFIG)
    model, _ = build.model_and_data(config)
    model.setup("fit")
    report = replay(incident, model, rules=next(iter(build.rules(config)), None))
    if not env or env.rank == 0:
        print(report)
    if env:
        dist.destroy_process_group()
    return 0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("gradlight replay", description="Names the origin of a bad step.")
    parser.add_argument("incident", type=Path, help="an incident's folder")
    parser.add_argument("--run", type=Path, help="the run's folder, if the incident is not inside it")
    options = parser.parse_args(arguments)
    from gradlight.guard.storage import Stored

    facts, env = Stored(options.incident).summary, RankEnv.detect()
    run = _run_folder(options.incident, options.run)
    sys.path += [os.getcwd(), *import_paths(run)]
    if not facts["communicates"]:
        return _replay(options.incident, run, None)
    if env is None:
        return launch.launch(["replay", *arguments], run, facts["layout"]["replicas"], nodes=1)
    launch.follow_parent()
    try:
        return _replay(options.incident, run, env)
    except Exception as error:
        launch.report_failure(env.rank, explain(error))
        return 1
