"""`gradlight replay`: rebuilds a run's model from its config, and replays an incident on it.

Without `--trust`, each `_target_` must be a class of module, data module, dataset, loader, sampler, optimizer or
scheduler, or one of gradlight's rules. Its source must show that before it is imported, and must be installed or in the
current folder. Resolvers such as `${oc.env:NAME}` are refused.

This is no sandbox. An accepted class may read or download what its arguments name, so do not unpack other people's
files into the current folder.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from gradlight.errors import UsageError, explain
from gradlight.train.config.paths import import_paths
from gradlight.train.folder.owner import CONFIG
from gradlight.train.launch import processes
from gradlight.train.launch.world import RankEnv


def _run_of(incident: Path, own_config: str | None, given: Path | None) -> tuple[Path, Any]:
    """The run's folder and config. The folder's config may be a later start's, so the incident's own comes first."""
    folders = [given] if given else incident.resolve().parents
    folder = next((folder for folder in folders if (folder / CONFIG).is_file()), None)
    if own_config:
        return folder or incident, OmegaConf.create(own_config)
    if folder:
        return folder, OmegaConf.load(folder / CONFIG)
    raise UsageError(
        f"found no {CONFIG} {f'in {given}' if given else f'above {incident}'}. Name the run's folder with --run or, "
        "for a run of your own Trainer, call gl.replay(path, module)."
    )


def _replay(incident: Path, config: Any, env: RankEnv | None) -> int:
    import torch
    import torch.distributed as dist

    from gradlight.integrations.replay import replay
    from gradlight.train.config import build

    if env:
        if torch.cuda.is_available():
            torch.cuda.set_device(env.rank % torch.cuda.device_count())
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.device_count() >= env.size else "gloo")
    model, _ = build.model_and_data(config)
    model.setup("fit")
    report = replay(incident, model, rules=next(iter(build.rules(config)), None))
    if not env or env.rank == 0:
        print(report)
    if env:
        dist.destroy_process_group()
    return 0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gradlight replay", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("incident", type=Path, help="an incident's folder")
    parser.add_argument("--run", type=Path, help="the run's folder, if the incident is not inside it")
    parser.add_argument(
        "--trust", action="store_true", help="build whatever the incident's config names, and not only models and data"
    )
    options = parser.parse_args(arguments)
    from gradlight.guard.storage import Stored

    facts, env = Stored(options.incident).summary, RankEnv.detect()
    run, config = _run_of(options.incident, facts.get("config"), options.run)
    paths = [os.getcwd(), *import_paths(run, options.trust)]
    if options.trust:
        sys.path += paths
    else:
        from gradlight.train.config import trust

        received = [incident := options.incident.resolve()]
        # Otherwise the config.yaml that was found may be that of the project into which the incident was copied.
        if options.run or "config" not in facts or incident.parent.parent == run:
            received.append(run.resolve())
        sys.path += [path for path in paths if not any(map(Path(path).resolve().is_relative_to, received))]
        config = trust.checked(config, received)
    if not facts["communicates"]:
        return _replay(options.incident, config, None)
    if env is None:
        return processes.launch(["replay", *arguments], run, facts["layout"]["replicas"], nodes=1)
    processes.follow_parent()
    try:
        return _replay(options.incident, config, env)
    except Exception as error:
        processes.report_failure(env.rank, explain(error))
        return 1
