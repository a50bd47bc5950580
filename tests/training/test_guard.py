import copy
import math
import random
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.fsdp import fully_shard

import gradlight as gl
from gradlight.engine.layout import local
from gradlight.guard.guard import Guard
from gradlight.guard.verdict import Numbers, not_finite
from gradlight.model.pytree import map_tensors
from gradlight.stats.spikes import SpikeDetector
from gradlight.stats.tally import Tally
from tests.ranks import on_ranks
from tests.training.faults import BAD_STEP, Faulty, batches
from tests.training.harness import Net, Setup, loader, trainer, trainer_for, weights


class Snapshots(pl.Callback):
    """The model's and the optimizer's state, and the learning rate, after each batch."""

    def __init__(self):
        self.states, self.rates = [], []

    def on_train_batch_end(self, trainer, module, *_):
        state = dict(module.state_dict()), trainer.optimizers[0].state_dict()["state"]
        self.states.append(copy.deepcopy(map_tensors(lambda tensor: local(tensor).clone(), state)))
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])


def scaled(scale=2.0**8, **options):
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale, **options))]}


def assert_skips(folder, fault="nan sample", rank=0, replicas=1, model=None, accumulate=1, **options):
    guard, seen = gl.GradientGuard(on_spike="skip"), Snapshots()
    fit = trainer(folder, guard, seen, accumulate_grad_batches=accumulate, use_distributed_sampler=False, **options).fit
    fit(model or Faulty(fault, norm=True), batches(fault, rank % replicas, replicas))
    assert [incident.step for incident in guard.incidents] == [BAD_STEP // accumulate]
    torch.testing.assert_close(seen.states[BAD_STEP], seen.states[BAD_STEP - accumulate], rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(seen.states[-1][1], seen.states[BAD_STEP][1])
    assert seen.rates[BAD_STEP] == pytest.approx(0.99 * seen.rates[BAD_STEP - accumulate])
    return guard.incidents[0]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.slow
def test_a_skipped_step_changes_nothing_but_the_schedule(tmp_path, fused, accumulate, precision):
    options = scaled() if precision == "16-mixed" else {"precision": precision}
    clip = None if fused else 1.0
    model = Faulty("nan sample", {"fused": fused}, norm=True)
    assert_skips(tmp_path, model=model, accumulate=accumulate, gradient_clip_val=clip, **options)


@pytest.mark.parametrize("fused", [False, True])
def test_a_spike_is_skipped_under_a_scaler(tmp_path, fused):
    model = Faulty("large backward", {"fused": fused})
    assert assert_skips(tmp_path, "large backward", model=model, **scaled(1.0)).kind == "spike"


class Sharded(Faulty):
    def configure_model(self):
        super().configure_model()
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for name in self.layers():
                fully_shard(self.get_submodule(name).linear, mesh=self.device_mesh["data_parallel"])


def _on_ranks(rank, folder):
    assert_skips(folder / "ddp", "sqrt", rank, 2, strategy="ddp", accumulate=2)
    assert_skips(folder / "stages", "log", rank, 1, strategy=gl.GridStrategy(2, 2), **scaled())
    return assert_skips(folder / "fsdp", "sqrt", rank, 2, Sharded("sqrt"), strategy=ModelParallelStrategy(2, 1))


@pytest.mark.slow
def test_all_ranks_skip_together(tmp_path):
    incident, _ = on_ranks(2, _on_ranks, tmp_path)
    assert gl.replay(incident.path, Faulty("sqrt")).origin.rank == 1


@pytest.mark.parametrize(
    "setup", [Setup(), Setup("16-mixed", "fused", accumulate=2), Setup("64-true", "lbfgs")], ids=str
)
def test_a_healthy_run_is_unchanged_and_routine_overflow_is_no_incident(tmp_path, setup):
    plain, guarded, guard = Net(setup), Net(setup), gl.GradientGuard()
    trainer_for(setup, None).fit(plain, loader())
    run = trainer_for(setup, tmp_path, guard)
    run.fit(guarded, loader())
    torch.testing.assert_close(weights(guarded), weights(plain), rtol=0, atol=0)
    assert guard.incidents == [] and not run.optimizers[0]._optimizer_step_pre_hooks


def test_a_scale_that_collapses_is_an_incident(tmp_path):
    guard = gl.GradientGuard()
    trainer(tmp_path, guard, **scaled(4.0)).fit(Faulty("sqrt"), batches("sqrt", bad=range(4)))
    assert [(incident.step, incident.kind) for incident in guard.incidents] == [(3, "scale_collapse")]


def test_the_record_of_an_incident(tmp_path, caplog):
    guard = gl.GradientGuard()
    trainer(tmp_path, gl.GradientMonitor(), guard).fit(Faulty("sqrt"), batches("sqrt"))
    (incident,) = guard.incidents
    assert incident.layers[0].startswith("c.linear") and caplog.text.count("step 7: the gradient is not finite") == 1
    assert list((tmp_path / "incidents").iterdir()) == [incident.path]
    files = {file.name: torch.load(file, weights_only=True) for file in incident.path.iterdir()}
    assert set(files) == {"incident.pt", "rank_0.pt", "weights_0.pt"} and files["incident.pt"]["version"] == 2
    assert files["incident.pt"]["recent"]["norms"].shape == (8, 8)
    torch.testing.assert_close(list(files["rank_0.pt"]["batches"][0]["batch"]), list(batches("sqrt").dataset[BAD_STEP]))
    assert "incidents/step_7_nonfinite_gradient" in EventAccumulator(str(tmp_path)).Reload().Tags()["tensors"]
    assert len(list(tmp_path.glob("*.gradlight"))) == 1 and math.isnan(
        gl.read(tmp_path)["overview/grad_norm"][1][BAD_STEP]
    )


@pytest.mark.parametrize("guard_first", [False, True])
def test_the_guard_shares_the_monitors_pass(tmp_path, guard_first):
    monitor = gl.GradientMonitor(histogram_every_n_steps=0, diagnose=False)
    callbacks = [monitor, gl.GradientGuard()][:: -1 if guard_first else 1]
    reads, add = [], Tally.add_each

    def counted(self, keys, tensors, *options):
        reads.extend(tensor for tensor in tensors if tensor.ndim == 2)
        add(self, keys, tensors, *options)

    with mock.patch.object(Tally, "add_each", counted):
        trainer(tmp_path, *callbacks, max_steps=3).fit(Faulty("none"), batches("none"))
    assert len(reads) == 3 * 4 + 3 * 4  # the guard reads the four weights at the start, and both do at the end


@pytest.mark.parametrize(
    ("options", "bad", "last"), [({"on_nonfinite": "stop"}, [7], 7), ({"max_skips": 3}, [1, 2, 4, 5, 6], 6)]
)
def test_stopping_leaves_a_checkpoint_that_resumes(tmp_path, options, bad, last):
    guard = gl.GradientGuard(**options)
    run = trainer(tmp_path, guard, min_epochs=1)
    run.fit(Faulty("log"), batches("log", bad=bad))
    assert run.global_step == last + 1 and f"step {last}: the loss is not finite" in guard.stop_reason
    model, again = Faulty("none"), gl.GradientGuard()
    trainer(tmp_path, again, max_steps=last + 2).fit(
        model, batches("none"), ckpt_path=tmp_path / "incidents/stopped.ckpt"
    )
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert len(again.state_dict()["log_norms"][0][0]) == last + 2 - len(bad)


@pytest.mark.parametrize("late", [False, True])
def test_report_only_records_and_does_not_repeat_itself_forever(tmp_path, late):
    guard, model, start = gl.GradientGuard("report", max_incidents=2), Faulty("log"), Guard._set_up

    def as_on_cuda(self):
        self._judge_before_update = not late
        start(self)
        self._checks._can_read = lambda: len(self._checks._unread) > 2

    with mock.patch.object(Guard, "_set_up", as_on_cuda):
        trainer(tmp_path, guard).fit(model, batches("log", count=30))
    assert [incident.step for incident in guard.incidents] == list(range(7, 17)) and model.a.linear.weight.isnan().any()
    assert [incident.path is not None for incident in guard.incidents[:3]] == [True, True, False]
    assert (guard.incidents[0].path / "weights_0.pt").exists() != late
    assert gl.replay(guard.incidents[0].path, Faulty("log")).origin.op == "log"


def test_size_limits_and_a_full_disk_cost_only_the_record(tmp_path, caplog):
    (tmp_path / "file").touch()
    guards = [
        gl.GradientGuard(dirpath=tmp_path / "small", max_bytes=6500),
        gl.GradientGuard(dirpath=tmp_path / "file/x"),
    ]
    for guard in guards:
        run = trainer(tmp_path, guard)
        run.fit(Faulty("log"), batches("log"))
        assert run.global_step == 10
    assert sorted(file.name for file in guards[0].incidents[0].path.iterdir()) == ["incident.pt", "rank_0.pt"]
    assert (
        guards[1].incidents[0].path is None
        and "could not save" in caplog.text
        and "weights were left out" in caplog.text
    )


def test_a_batch_that_cannot_be_saved_is_reported(tmp_path, caplog):
    guard, data = gl.GradientGuard(), batches("log")
    data.dataset[BAD_STEP] += (object(),)
    trainer(tmp_path, guard).fit(Faulty("log"), data)
    assert "batch could not be saved, as it holds a object" in caplog.text
    with pytest.raises(ValueError, match="its batch was not saved"):
        gl.replay(guard.incidents[0].path, Faulty("log"))


def test_bad_values_stay_out_of_the_history_and_a_lasting_level_is_accepted():
    detector, chance = SpikeDetector(10), random.Random(0)

    def kinds(norms):
        verdicts = [(not_finite(norm, [Numbers(norm)]), detector.spike(norm)) for norm in norms]
        return [verdict.kind if verdict else usual and "spike" for verdict, usual in verdicts]

    assert not any(kinds(chance.lognormvariate(0, 0.4) for _ in range(2000)))
    before = list(detector.history)
    assert kinds([500, math.nan, 500, math.inf, 0]) == [
        "spike",
        "nonfinite_gradient",
        "spike",
        "nonfinite_gradient",
        None,
    ]
    assert list(detector.history) == before and kinds([1]) == [None]
    assert kinds([500] * 8 + [50_000]) == ["spike"] * 5 + [None] * 3 + ["spike"]


def test_bad_options():
    with pytest.raises(ValueError, match="on_spike must be one of skip, stop, report"):
        gl.GradientGuard(on_spike="ignore")


class PassesItsClosure(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def test_an_optimizer_that_passes_its_closure_by_position(tmp_path):
    model, guard = Faulty("log"), gl.GradientGuard()
    torch.optim.SGD(model.parameters())  # from here on, torch runs the step hooks for both classes
    model.configure_optimizers = lambda: PassesItsClosure(model.parameters(), 0.01)
    trainer(tmp_path, gl.GradientMonitor(), guard).fit(model, batches("log"))
    steps, norms = gl.read(tmp_path)["overview/grad_norm"]
    assert [step for step, norm in zip(steps, norms, strict=True) if not norm > 0] == [BAD_STEP] and len(steps) == 10
    assert [incident.step for incident in guard.incidents] == [BAD_STEP] and model.a.linear.weight.isfinite().all()


def test_a_scheduler_made_late_and_an_expanded_buffer(tmp_path):
    model, guard = Faulty("log"), gl.GradientGuard()
    model.register_buffer("mask", torch.ones(4).expand(3, 4))
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.01)
    averaging = pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)
    trainer(tmp_path, guard, averaging, max_epochs=3).fit(model, batches("log"))
    assert len(guard.incidents) == 3 and model.a.linear.weight.isfinite().all()
