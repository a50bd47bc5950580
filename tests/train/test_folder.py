"""The rules of a run's folder."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from omegaconf import OmegaConf

import gradlight as gl
from gradlight.errors import UsageError
from gradlight.train.folder import checkpoints
from gradlight.train.folder.owner import LAST, PREVIOUS
from tests.cli.program import ROOT, forked, last_checkpoint, train, train_until_killed
from tests.train.planted import FullDisk, KillAfterSeconds, NanWeights, plant

pytestmark = pytest.mark.slow
RUN = ["experiment=incident", "data.padded_step=1"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, *RUN, "trainer.max_steps=4", "checkpoint_every_n_steps=2")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """Four steps, with an incident in the second, and checkpoints after two and four."""
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_a_run_leaves_its_records_and_nothing_else(finished):
    names = {str(path.relative_to(finished)) for path in finished.rglob("*.*") if path.is_file()}
    assert {name for name in names if not name.startswith(("events.", "incidents/"))} == {
        *(f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")),
        *("config.yaml", "hparams.yaml", LAST, PREVIOUS),
    }
    assert "data.padded_step=1" in OmegaConf.load(finished / ".hydra/overrides.yaml")
    assert OmegaConf.load(finished / ".hydra/config.yaml").data.seed == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.optimizer.lr=0.5", "holds a run with model.optimizer.lr=0.003, not 0.5"),
        ("model.depth=3 ckpt_path={finished}/checkpoints/last.ckpt", "holds a run with model.depth=2, not 3"),
        ("taps=[nothing] +logger.tensorboard.sub_dir=a/b", "'nothing' matches nothing"),  # found in the first backward
    ],
)
def test_a_refused_or_failed_start_leaves_the_folder_as_it_was(run, finished, overrides, message):
    before = contents(run)
    assert message in train(run, *RUN, *overrides.format(finished=finished).split(), status=1)
    assert contents(run) == before


def test_a_run_that_died_before_its_first_checkpoint_keeps_its_folder(tmp_path):
    assert train_until_killed(tmp_path, plant(KillAfterSeconds, step=0)) == [-signal.SIGKILL]
    before = contents(tmp_path)
    assert "holds a run with model.depth=2, not 1" in train(tmp_path, "model.depth=1", status=1)
    assert contents(tmp_path) == before


HOLDER = """
import os, pathlib, sys, time
from gradlight.train.folder.lock import Lock
lock = Lock(pathlib.Path(sys.argv[1]))
worker = os.fork()  # as a dataloader's, which outlives the run
if worker:
    print(worker, flush=True)
time.sleep(60)
"""


def test_a_second_run_is_refused_only_while_the_first_lives(run):
    with subprocess.Popen([sys.executable, "-c", HOLDER, run / ".lock"], stdout=subprocess.PIPE, cwd=ROOT) as first:
        worker = int(first.stdout.readline())
        try:
            before = contents(run)
            assert f"another run is training in {run}" in train(run, *RUN, status=1) and contents(run) == before
            first.kill()
            first.wait()
            assert "Going on from" in train(run, *RUN, "trainer.max_steps=5")
        finally:
            first.kill()
            os.kill(worker, signal.SIGKILL)


@pytest.mark.exhaustive
def test_a_refusal_by_rank_0_reaches_the_others_in_one_line(run):
    data = (run / LAST).read_bytes()
    (run / LAST).write_bytes(flipped_weight(data, run))  # only rank 0 reads every byte
    output = train(run, *RUN, ranks=2, status=1)
    assert "last.ckpt is damaged" in output and "rank 0 could not start" in output


def chosen(folder, **changes):
    return checkpoints.choose(OmegaConf.merge(OmegaConf.load(folder / "config.yaml"), changes), folder, verify=True)


def flipped_weight(data, run):
    at = data.index(last_checkpoint(run)["state_dict"]["head.weight"].numpy().tobytes())
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda *_: b"", "is empty"), (lambda data, _: data[:9000], "is damaged"), (flipped_weight, "is damaged")],
    ids=["empty", "cut off", "one bit"],
)
def test_a_damaged_checkpoint_is_named_and_the_newest_whole_one_offered(run, damage, message):
    (run / LAST).write_bytes(damage((run / LAST).read_bytes(), run))
    with pytest.raises(UsageError, match=f"last.ckpt {message}.*newest whole one is of step 2") as error:
        chosen(run)
    assert str(error.value).endswith(f"add ckpt_path={run / PREVIOUS}")
    assert chosen(run, ckpt_path=str(run / PREVIOUS)).step == 2
    (run / PREVIOUS).unlink()
    with pytest.raises(UsageError, match="no whole checkpoint"):
        chosen(run)


def test_another_runs_checkpoint_cannot_join_a_folder(run, tmp_path):
    other = last_checkpoint(run)
    other[checkpoints.KEY]["config"] = other[checkpoints.KEY]["config"].replace("seed: 0", "seed: 1")
    torch.save(other, tmp_path / "other.ckpt")
    with pytest.raises(UsageError, match="other.ckpt is of a run with seed=1, not 0"):
        chosen(run, ckpt_path=str(tmp_path / "other.ckpt"))


def test_a_folder_that_lost_its_config_still_holds_its_run(run):
    config = OmegaConf.load(run / "config.yaml")
    (run / "config.yaml").unlink()
    assert checkpoints.choose(config, run, verify=True).step == 4
    with pytest.raises(UsageError, match="holds a run with seed=0, not 1"):
        checkpoints.choose(OmegaConf.merge(config, {"seed": 1}), run, verify=True)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UsageError, match="holds a run that has no config.yaml"):
        checkpoints.choose(config, run, verify=True)


def test_a_newer_checkpoint_format_is_refused(run):
    torch.save(last_checkpoint(run) | {checkpoints.KEY: {"version": checkpoints.FORMAT_VERSION + 1}}, run / LAST)
    with pytest.raises(UsageError, match="Upgrade gradlight"):
        chosen(run)


def test_an_incident_is_replayed_under_its_own_config(run):
    later = {"rules": [{"at": "blocks.0", "rule": "Scale", "factor": 1e300}]}
    OmegaConf.save(OmegaConf.merge(OmegaConf.load(run / "config.yaml"), later), run / "config.yaml")
    status, output = forked("replay", *(run / "incidents").iterdir())
    assert status == 0 and "div in SqrtBackward0" in output, output


def test_the_report_of_a_damaged_run_never_says_no_findings(run):
    file = min(run.glob("*.gradlight"))  # a second one has the experiments
    data = file.read_bytes()
    second = data.index(b"grad_norm/head.weight", data.index(b"grad_norm/head.weight") + 1)
    cut = min(second, data.index(b"incidents/step_1"))
    file.write_bytes(data[:cut] + bytes(len(data) - cut))
    output = forked("report", run)[1]
    assert f"{file.name} is damaged" in output and "No findings" not in output and "Nothing was found" in output
    assert len(json.loads(forked("report", run, "--json")[1])["damage"]) == 1


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_disk_that_is_full_for_a_while_costs_a_warning(tmp_path, ranks):
    options = [plant(FullDisk, step=2, amount=4), "trainer.max_steps=9", "checkpoint_every_n_steps=2"]
    output = train(tmp_path, *options, ranks=ranks)
    assert output.count("cannot write to") == output.count("could not be saved") == 1, output
    assert last_checkpoint(tmp_path)["global_step"] == 9 and "is damaged" not in output
    assert {0, 1, 7, 8} <= {*gl.read(tmp_path)["train/loss"][0]} & {*gl.read(tmp_path)["overview/grad_norm"][0]}


@pytest.mark.exhaustive
def test_a_last_step_that_cannot_be_saved_is_an_error(run):
    output = train(run, *RUN, plant(FullDisk, step=5, amount=9), "trainer.max_steps=7", status=1)
    assert "error: the run's last step could not be saved" in output and last_checkpoint(run)["global_step"] == 4


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_weights_that_are_not_finite_never_replace_the_checkpoint(tmp_path, ranks):
    options = ["~callbacks.guard", "checkpoint_every_n_steps=1", "trainer.max_steps=4", f"ranks.stages={ranks}"]
    output = train(tmp_path, *options, plant(NanWeights, step=2, rank=ranks - 1), ranks=ranks)
    saved = last_checkpoint(tmp_path)
    assert output.count("the weights are not finite after step 3") == 1 and saved["global_step"] == 2
    assert all(tensor.isfinite().all() for tensor in saved["state_dict"].values())
