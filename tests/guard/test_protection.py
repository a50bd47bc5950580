"""What a bad step must leave unharmed, and what the guard may hold for that."""

import gc
import itertools
import threading

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import gradlight as gl
from tests.guard import loops
from tests.guard.loops import SAM, Lit, Wrapping, data, finite, loader, mlp, mse, root_loss, source
from tests.guard.test_origins import normal
from tests.training.harness import trainer


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        self.mean = x.detach().mean(0) if self.mean is None else 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


def none_for_nan(net, batch):
    return loss if (loss := mse(net, batch)).isfinite() else None


BUFFERS = {
    "begins as None": (Average, 0, mse),
    "is replaced at each step": (Average, 2, mse),
    "is lazy": (nn.LazyBatchNorm1d, 0, mse),
    "has no loss": (lambda: nn.BatchNorm1d(8), 2, none_for_nan),
    "is scripted": (lambda: torch.jit.script(nn.BatchNorm1d(8)), 2, mse),
}


@pytest.mark.filterwarnings("ignore:.torch.jit", "ignore:.training_step. returned")
@pytest.mark.parametrize("case", BUFFERS)
def test_a_run_with_a_bad_batch_ends_as_one_without_it(train, case):
    layer, bad, loss = BUFFERS[case]
    batches = data(4, bad=[bad])
    run = train(net := mlp(layer()), batches, loss)
    loops.train("plain", None, clean := mlp(layer()), batches[:bad] + batches[bad + 1 :])
    torch.testing.assert_close(dict(net.state_dict()), dict(clean.state_dict()), rtol=0, atol=0)
    assert [step for step, _ in run.found] == [bad] and run.replay().samples == [2]


def test_a_batch_that_the_loop_drops_is_kept_if_it_poisoned_a_buffer(train):
    def step(net, batch, optimizer):
        optimizer.zero_grad()
        if (loss := mse(net, batch)).isfinite():
            loss.backward()
            optimizer.step()

    run = train(net := mlp(nn.BatchNorm1d(8)), data(5, bad=[1]), manual=step)
    assert [kind for _, kind in run.found] == ["nonfinite_buffer"] and finite(net) and run.replay().samples == [2]


def test_odd_states_and_an_unused_lazy_module_are_recorded(train):
    net = mlp()
    net[0].state = gl.State(dtype=torch.half, device=torch.device("cpu"), seen={1})
    net[0].spare = nn.LazyLinear(3)
    assert train(net, data(bad=[1])).replay().samples == [2]


def test_a_skipped_batch_leaves_the_loss_scale_alone(train):
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    run = train(mlp(), data(8, bad=[1, 3, 5]), scaler=scaler)
    assert scaler.get_scale() == 1024 and run.found == [(step, "nonfinite_loss") for step in (1, 3, 5)]


def test_bad_gradients_now_and_then_do_not_drain_the_scale(train):
    scaler = torch.amp.GradScaler("cpu", 1.0)
    run = train(mlp(), data(8, bad=[1, 3, 5, 7], factor=0), root_loss, scaler=scaler)
    assert scaler.get_scale() == 0.5 and run.found == [(step, "scale_collapse") for step in (3, 5, 7)]


def two_steps(net, batch, optimizer):
    optimizer.zero_grad()
    root_loss(net, batch).backward()
    optimizer.first_step()
    root_loss(net, batch).backward()
    optimizer.second_step()


def by_closure(net, batch, optimizer):
    optimizer.zero_grad()
    root_loss(net, batch).backward()
    optimizer.step(closure=lambda: root_loss(net, batch).backward())


@pytest.mark.parametrize("step", [two_steps, by_closure])
def test_sam_skips_a_bad_batch_and_its_update_is_measured(train, step, tmp_path):
    batches = data(bad=[1], factor=0)
    run = train(net := mlp(), batches, root_loss, SAM, manual=step, monitor={"signals": ["updates"]})
    loops.train("plain", None, clean := mlp(), batches[::2], optimizer=SAM, manual=step)
    torch.testing.assert_close(net.state_dict(), clean.state_dict(), rtol=0, atol=0)
    assert [step for step, _ in run.found] == [1] and ".sqrt()" in source(run.replay().origin)
    loops.train("plain", None, once := mlp(), batches[:1], optimizer=SAM, manual=step)
    ratio = (once[0].weight - mlp()[0].weight).norm() / mlp()[0].weight.norm()
    assert gl.read(tmp_path)["update_ratio/net.0.weight"][1][0] == pytest.approx(ratio.item(), rel=1e-3)


def test_a_wrapper_that_skips_the_base_constructor(train):
    run = train(net := mlp(), data(bad=[1]), optimizer=Wrapping)
    assert run.found == [(1, "nonfinite_loss")] and finite(net) and run.replay().samples == [2]


class Breaks(torch.optim.SGD):
    """Its second update makes a NaN from finite gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.01)
        self.register_step_post_hook(self.spoil)
        self.steps = 0

    @torch.no_grad()
    def spoil(self, *_):
        self.steps += 1
        if self.steps == 2:
            self.param_groups[0]["params"][1][0, 0] = torch.nan


@pytest.mark.parametrize("batches", [2, 5])
def test_weights_that_an_update_spoils_are_named_as_such(train, batches):
    run = train(mlp(), data(batches), optimizer=Breaks)
    (incident,), report = run.incidents, run.replay()
    assert incident.kind == "nonfinite_weights" and "after the optimizer's update at step 1" in incident.message
    assert (report.origin.phase, report.origin.module, report.samples) == ("weights", "net.2.weight", None)
    assert bool(run.stop_reason) == (batches > 2) and "skipped" not in incident.message


def all_finite(checkpoint):
    return all(weight.isfinite().all() for weight in torch.load(checkpoint, weights_only=True)["state_dict"].values())


@pytest.mark.parametrize("last", [True, "link"])
def test_spoiled_weights_replace_no_checkpoint_and_are_not_called_good(tmp_path, caplog, last):
    saving = pl.callbacks.ModelCheckpoint(tmp_path / "kept", every_n_train_steps=1, save_last=last)
    fit = trainer(tmp_path, gl.GradientGuard(), saving, enable_checkpointing=True).fit
    fit(Lit(mlp(), optimizer=Breaks), loader(data(5)))
    assert all_finite(tmp_path / "kept/last.ckpt") and all_finite(tmp_path / "kept/epoch=0-step=1.ckpt")
    assert "good weights" not in caplog.text and "Resume from an earlier checkpoint" in caplog.text


@pytest.mark.skipif(pl.__version__.startswith("2.5."), reason="needs save_on_exception")
def test_nor_do_they_when_a_step_raises_for_them(tmp_path):
    saving = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=1, save_last=True, save_on_exception=True)
    guard, model = gl.GradientGuard(), Lit(mlp(), normal, Breaks)
    run = trainer(tmp_path, guard, saving, enable_checkpointing=True)
    with pytest.raises(ValueError, match="invalid values"):
        run.fit(model, loader(data(5)))
    assert all_finite(tmp_path / "last.ckpt") and gl.replay(guard.incidents[0].path, model).origin.phase == "weights"
    run.save_checkpoint(tmp_path / "last.ckpt")  # after the fit, the user's word holds
    assert not all_finite(tmp_path / "last.ckpt")


@pytest.mark.parametrize("backward", [False, True])
def test_batches_that_no_step_follows_are_not_hoarded(train, backward):
    def count():
        return sum(type(each) is torch.Tensor and each.shape == (64, 2053) for each in gc.get_objects())

    def step(net, batch, optimizer):
        if backward:
            net(batch[:, :4]).sum().backward()
        if batch[0, 0] in (0, 11):
            counts.append(count())

    # Smaller tensors are copied by a check-up, up to a bound of its own.
    counts, batches = [], [torch.full((64, 2053), float(index)) for index in range(12)]
    train(mlp(), batches, manual=step, guard={"max_bytes": 3 * batches[0].nbytes})
    assert counts[0] >= 12 and counts[1] - counts[0] < 3


def test_the_advice_is_a_call_that_works(train, loop, caplog):
    run = train(mlp(), data(bad=[1]))
    call = (
        caplog.text.partition("To find its origin: ")[2]
        .splitlines()[0]
        .replace("lambda model, batch: YOUR_LOSS", "step")
    )
    assert eval(call, {"gl": gl, "module": run.model, "model": run.model, "step": run.step}).reproduced


class SearchesInTheSecondEpoch(pl.callbacks.LearningRateFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


def searching(folder, model, *callbacks):
    model.lr, search = (
        0.1,
        SearchesInTheSecondEpoch(min_lr=10, max_lr=1e30, num_training_steps=8, early_stop_threshold=None),
    )
    trainer(folder, *callbacks, search, default_root_dir=folder, max_epochs=3).fit(model, loader(data(6)))


def test_a_tuners_steps_are_no_incidents(tmp_path):
    guard, guarded, bare = gl.GradientGuard(), Lit(mlp()), Lit(mlp())
    searching(tmp_path / "guarded", guarded, gl.GradientMonitor(), guard)
    searching(tmp_path / "bare", bare)
    torch.testing.assert_close(guarded.state_dict(), bare.state_dict(), rtol=0, atol=0, equal_nan=True)
    assert not guard.incidents


def test_no_thread_or_patch_outlives_a_failed_tuner_run(tmp_path):
    def loss(net, batch):
        if next(calls) == 8:
            raise KeyError("no such field")
        return mse(net, batch)

    calls, before, model = itertools.count(), set(threading.enumerate()), Lit(mlp(), loss)
    with pytest.raises(KeyError):
        searching(tmp_path, model, gl.GradientMonitor(), gl.GradientGuard())
    assert not [thread for thread in set(threading.enumerate()) - before if "gradlight" in thread.name]
    assert not vars(model.trainer.strategy).keys() & {"on_exception", "save_checkpoint"}
