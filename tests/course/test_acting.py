"""The guard holds, stops or recovers, and someone is told."""

import json
import logging
import subprocess
import sys
from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

import gradlight as gl
from tests.cli.program import ROOT, TINY, forked, last_checkpoint, started
from tests.course.runs import ONSET, STEPS, Run, batch, rate
from tests.course.test_divergence import LOOPS
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow
RECOVER = {"on_divergence": "recover"}


def actions(incidents):
    return [(each.step, each.action) for each in incidents if each.kind == "divergence"]


def test_a_stretch_of_spikes_never_becomes_normal_while_it_is_skipped(tmp_path):
    run = Run("inputs", tmp_path, {"on_spike": "skip"})
    with pytest.raises(RuntimeError, match="after skipping 10 steps in a row"):
        run.plain()
    torch.testing.assert_close(run.model.state_dict(), Run("inputs").plain(range(ONSET)).model.state_dict())


def test_a_spike_in_the_loss_alone_is_one(tmp_path):
    run = Run("labels", tmp_path, {"on_spike": "skip", "spike_factor": 1e6, "max_skips": 31}).plain()
    assert "the loss spiked" in run.watcher.incidents[0].message and run.watcher.incidents[0].step == ONSET
    assert gl.replay(run.watcher.incidents[0].path, run.model, step=lambda model, x: model(x).sum()).text


def test_a_guard_that_only_reports_says_when_it_accepts_a_new_level(tmp_path, caplog):
    run = Run("steady", tmp_path, {"on_spike": "report"})
    run.model[0].weight.register_hook(lambda grad: grad + 1e3 * (run.step >= ONSET))
    assert [each.step for each in run.plain().watcher.incidents] == list(range(ONSET, ONSET + 5))
    assert caplog.text.count("so this is its new level") == 1


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("event", ["inputs", "labels"])
def test_recover_skips_exactly_the_bad_batches(tmp_path, loop, event):
    run = getattr(Run(event, tmp_path, RECOVER), loop)()
    clean = Run(event).plain([*range(ONSET), *range(ONSET + 30, STEPS)])
    torch.testing.assert_close(run.model.state_dict(), clean.model.state_dict(), rtol=0, atol=0)
    incidents = (run.the_guard if loop == "lightning" else run.watcher).incidents
    onset = ONSET + (loop == "huggingface")
    assert actions(incidents) == [(onset + 9, "skip"), (onset + 30, "resume")]


@pytest.mark.parametrize("guard", [RECOVER, {"on_spike": "skip", "max_skips": 40}])
def test_a_bad_batch_whose_loss_happens_to_be_low_does_not_end_the_stretch(tmp_path, guard):
    run = Run("large inputs", tmp_path, guard).plain()
    first = run.watcher.incidents[0].step
    assert first < ONSET + 10 and run.optimizer.state[run.model[0].weight]["step"] == STEPS - (ONSET + 30 - first)


def test_small_batches_are_skipped_to_the_end_of_the_stretch(tmp_path):
    run = Run("labels in eights", tmp_path, RECOVER).plain()
    assert actions(run.watcher.incidents)[-1] == (ONSET + 30, "resume")
    assert run.optimizer.state[run.model[0].weight]["step"] <= STEPS - 25


def test_a_new_groups_rate_is_no_leap(tmp_path):
    run = Run("steady", tmp_path, RECOVER).plain(range(ONSET))
    run.optimizer.add_param_group({"params": torch.zeros(1, requires_grad=True), "lr": 1.0})
    run.schedule = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: 1)
    assert actions(run.plain(range(ONSET, STEPS)).watcher.incidents) == []


def test_a_model_that_bad_data_has_harmed_gets_the_good_data_again(tmp_path):
    run = Run("drift", tmp_path, RECOVER).plain()
    assert actions(run.watcher.incidents)[-1] == (ONSET + 30, "resume") and run.accuracy() > 0.9


@pytest.mark.parametrize("event", ["labels", "ramp"])
def test_optimizers_that_share_a_backward_pass_recover_as_one(tmp_path, event):
    model = Run(event).model
    optimizers = [torch.optim.Adam(part.parameters(), 0.01) for part in (model[0], model[1:])]
    with gl.watch(model, optimizers, tmp_path / "two", guard=RECOVER) as watcher:
        for step in range(STEPS):
            x, y = batch(event, step).values()
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = 0.01 * rate(event, step)
                optimizer.step()
    one = Run(event, tmp_path / "one", RECOVER).plain()
    torch.testing.assert_close(model.state_dict(), one.model.state_dict())
    assert actions(watcher.incidents) == actions(one.watcher.incidents) != []


def test_recover_stops_at_a_max_skips_that_was_given(tmp_path):
    with pytest.raises(RuntimeError, match="after skipping 12 steps in a row"):
        Run("labels", tmp_path, RECOVER | {"max_skips": 12}).plain()


def test_recover_lowers_a_rate_unseen_by_the_scheduler_and_gives_it_back(tmp_path):
    assert Run("ramp").plain().accuracy() < 0.5 < 0.9 < Run("ramp", tmp_path / "ramp", RECOVER).plain().accuracy()
    run = Run("leap", tmp_path / "leap", RECOVER).plain()
    assert actions(run.watcher.incidents) == [(ONSET, "lower_rate"), (ONSET + 20, "restore_rate")]
    assert run.optimizer.param_groups[0]["lr"] == 0.01
    torch.testing.assert_close(run.model.state_dict(), Run("steady").plain().model.state_dict())
    assert "is held at 0.01" in forked("report", tmp_path / "leap")[1]


@pytest.mark.parametrize(("event", "at"), [("ramp", 130), ("labels", ONSET + 9)])
def test_what_recover_has_done_survives_a_resume(tmp_path, event, at):
    unbroken = Run(event, tmp_path / "unbroken", RECOVER).plain().model.state_dict()
    resumed = Run(event, tmp_path / "plain", RECOVER).plain(range(at)).plain(range(at, STEPS))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken, rtol=0, atol=0)
    Run(event, tmp_path / "a", RECOVER).lightning(steps=range(at)).trainer.save_checkpoint(tmp_path / "a.ckpt")
    resumed = Run(event, tmp_path / "b", RECOVER).lightning(steps=range(at, STEPS), resume=tmp_path / "a.ckpt")
    torch.testing.assert_close(resumed.model.state_dict(), unbroken, rtol=0, atol=0)


def _recovering(rank, folder):
    runs = [Run(event, folder / event, RECOVER).plain() for event in ("rank", "ramp")]
    return [(run.accuracy(), [(each.step, each.action) for each in run.watcher.incidents]) for run in runs]


def test_all_ranks_recover_alike(tmp_path):
    first, second = on_ranks(2, _recovering, tmp_path)
    assert first == second and all(accuracy > 0.9 and incidents for accuracy, incidents in first)


def test_stop_keeps_the_last_good_checkpoint(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "kept", "{step}", every_n_train_steps=2, save_last=True)
    run = Run("labels", tmp_path, {"on_divergence": "stop"}).lightning(saver, enable_checkpointing=True)
    assert f"left its course at step {ONSET}" in run.the_guard.stop_reason and run.step == ONSET + 5
    assert (
        torch.load(tmp_path / "kept/last.ckpt")["global_step"] == ONSET
        and (tmp_path / f"kept/step={ONSET}.ckpt").exists()
    )


@pytest.mark.parametrize(("event", "on_spike"), [("leap", "report"), ("ramp", "stop")])
def test_neither_a_leap_nor_a_stop_for_a_spike_replaces_the_good_checkpoint(tmp_path, event, on_spike):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "model", every_n_train_steps=1, enable_version_counter=False)
    run = Run(event, tmp_path, {"on_divergence": "stop", "on_spike": on_spike})
    run.lightning(saver, enable_checkpointing=True).trainer.lightning_module.load_state_dict(
        torch.load(tmp_path / "model.ckpt")["state_dict"]
    )
    assert run.the_guard.stop_reason and run.accuracy() > 0.9


def test_a_doubt_does_not_cost_a_run_its_last_weights(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(
        tmp_path / "kept", "model", every_n_train_steps=1, enable_version_counter=False
    )
    run = Run("labels", tmp_path, {"on_divergence": "stop"})
    run.lightning(saver, steps=range(ONSET + 3), enable_checkpointing=True)
    assert run.the_guard.stop_reason is None and torch.load(tmp_path / "kept/model.ckpt")["global_step"] == ONSET + 3


def test_a_stopped_run_goes_on_once_its_data_is_good(tmp_path):
    run = Run("labels", tmp_path, {"on_divergence": "stop"})
    with pytest.raises(RuntimeError, match="the run diverged"):
        run.plain()
    run.event = "steady"
    assert run.plain(range(ONSET + 6, STEPS)).watcher.stop_reason is None


def _held_under_zero(rank, folder):
    run = Run("leap", folder, RECOVER)
    run.optimizer = ZeroRedundancyOptimizer(run.model.parameters(), torch.optim.Adam, lr=0.01)
    run.schedule = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: rate("leap", step))
    return run.lightning(steps=range(ONSET + 15)).accuracy() > 0.9, run.optimizer.param_groups[0]["lr"]


def test_the_rate_is_held_inside_a_wrapper_too(tmp_path):
    assert on_ranks(2, _held_under_zero, tmp_path) == [(True, 3.0)] * 2


def test_an_error_in_on_finding_ends_nothing_and_it_may_ask_for_the_findings(tmp_path, caplog):
    run = Run("inputs", tmp_path)
    run.options["on_finding"] = lambda finding: 1 / (len(run.watcher.findings) - 1)
    assert run.plain().step == STEPS - 1 and caplog.text.count("on_finding raised ZeroDivisionError") == 1


def _stopped(rank, folder, loop):
    logging.disable(logging.WARNING * (rank > 0))
    run = Run("inputs", folder, stop_on=["divergence"])
    with pytest.raises(RuntimeError, check=lambda stop: stop.code == 3) if loop == "plain" else nullcontext():
        getattr(run, loop)()
    return run.step, run.watcher.stop_reason


@pytest.mark.parametrize(("loop", "ranks"), [("plain", 2), ("lightning", 2), ("huggingface", 1)])
def test_stop_on_ends_all_ranks_after_the_same_step(tmp_path, loop, ranks):
    ((step, reason),) = set(on_ranks(ranks, _stopped, tmp_path, loop, backend="gloo" if ranks > 1 else None))
    assert ONSET < step < ONSET + 30 and "divergence" in reason
    assert json.loads(forked("report", tmp_path, "--json")[1])["stopped_for"] == "divergence"


def test_stop_on_certain_lets_a_judgement_pass_and_a_wrong_kind_is_refused(tmp_path):
    assert Run("inputs", tmp_path, stop_on="certain").plain().step == STEPS - 1
    with pytest.raises(ValueError, match="stop_on takes 'certain', 'any' or kinds of finding, but got 'divergance'"):
        gl.GradientMonitor(stop_on="divergance")
    with pytest.raises(ValueError, match="on_divergence must be one of"):
        gl.GradientGuard(on_divergence="skip")


FORGETFUL = """
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while True:
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""


def test_gradlight_run_exits_with_3_and_no_stack_trace(tmp_path):
    (tmp_path / "script.py").write_text(FORGETFUL)
    command = [sys.executable, "-m", "gradlight", "run", f"--logdir={tmp_path}/run", "--stop-on", "certain"]
    done = subprocess.run([*command, tmp_path / "script.py"], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 3 and "stale_gradient" in done.stderr and "Traceback" not in done.stderr, done.stderr


@pytest.mark.exhaustive
def test_train_py_exits_with_3_through_its_launcher(tmp_path):
    words = ["experiment=diagnose", *TINY, "trainer=ddp_sim", "callbacks.monitor.stop_on=certain"]
    with started(ROOT / "train.py", *words, f"hydra.run.dir={tmp_path}/run", cwd=tmp_path) as process:
        assert process.wait(150) == 3 and "error" not in process.output(), process.output()
    assert last_checkpoint(tmp_path / "run")["global_step"] < 10


@pytest.mark.exhaustive
def test_the_shipped_experiment_is_saved_and_is_lost_without_that(tmp_path):
    final = {}
    for action, status in (("recover", 0), ("report", 0), ("stop", 1)):
        options = [f"callbacks.guard.on_divergence={action}", "checkpoint_every_n_steps=1"][: 1 + (action == "stop")]
        arguments = ["train", "experiment=divergence", "trainer=cpu", f"hydra.run.dir={tmp_path / action}", *options]
        assert forked(*arguments)[0] == status
        final[action] = gl.read(tmp_path / action)["val/loss"][1][-1]
    assert final["recover"] < 2.3 < 2.8 < final["report"]
    (finding,) = gl.findings(tmp_path / "stop")
    stopped_at = finding.evidence["incidents"][-1]["step"]
    assert last_checkpoint(tmp_path / "stop")["global_step"] <= finding.evidence["step"] + 2 < stopped_at
