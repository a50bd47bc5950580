"""A user's own signal, and the built-in ones that look at the forward pass and at Adam."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import gradlight as gl
from gradlight.board.tab.library import Library
from gradlight.cli import report
from tests.ranks import on_ranks
from tests.reference import statistics
from tests.training.harness import Net, Setup, loader, trainer, trainer_for
from tests.training.helpers import Any, ones, steps_of


class Mine(gl.Signal):
    def on_forward(self, step, name, output):
        step.add("square", name, output.square())

    def on_gradient(self, step, name, grad):
        step.add("twice", name, 2 * grad)

    def after_update(self, step):
        for name, parameter in step.parameters.items():
            step.add("momentum", name, step.optimizer.state[parameter]["exp_avg"])


def _fit(rank, folder, setup):
    monitor = gl.GradientMonitor(taps="blocks.*", signals=[Mine(), "activations", "optimizer"])
    run = trainer_for(setup, folder, monitor)
    run.fit(model := Net(setup), loader(setup))
    return statistics(run.optimizers[0].state[model.first.bias]["exp_avg"]) if rank == 0 else None


def test_a_users_signal_is_in_the_reader_the_report_and_the_tab(tmp_path, capsys):
    true, curves = _fit(0, tmp_path, Setup(optimizer="adam", epochs=1)), gl.read(tmp_path)
    assert curves["momentum_std/first.bias"][1][-1] == pytest.approx(true["std"], rel=1e-5)
    assert curves["twice_norm/blocks.0"][1] == pytest.approx(2 * curves["tap_norm/blocks.0"][1], rel=1e-5)
    report.main([str(tmp_path), "--json"])
    assert "momentum first.bias" in [row["name"] for row in json.loads(capsys.readouterr().out)["layers"]]
    tab, query = Library(str(tmp_path), ""), {"run": ".", "view": "square", "statistic": "abs_max"}
    assert {"momentum", "square", "act", "adam"} <= tab.answer("overview", query)["views"].keys()
    assert tab.answer("heat_map", query)["names"] == ["blocks.0", "blocks.1"]


@pytest.mark.slow
def test_signals_are_merged_over_replicas_stages_and_microbatches(tmp_path):
    _fit(0, tmp_path / "one", Setup(optimizer="adam", epochs=1))
    on_ranks(4, _fit, tmp_path / "grid", Setup(optimizer="adam", epochs=1, replicas=2, stages=2, microbatches=3))
    one, grid = gl.read(tmp_path / "one"), gl.read(tmp_path / "grid")
    compared = [
        tag for tag in one if tag.startswith(("momentum", "square", "twice", "act_", "input_", "adam_", "overview"))
    ]
    assert len(compared) > 100
    for tag in compared:
        np.testing.assert_allclose(grid[tag], one[tag], rtol=1e-3, atol=1e-6, err_msg=tag)


def test_a_signal_that_fails_is_switched_off_and_listed_as_not_checked(tmp_path, caplog, monkeypatch, capsys):
    class Broken(gl.Signal):
        def after_update(self, step):
            step.add("two words", "name", torch.ones(1))

    monkeypatch.delenv("GRADLIGHT_STRICT")
    trainer(tmp_path, gl.GradientMonitor(signals=[Broken(), "updates"])).fit(Net(), loader())
    assert caplog.text.count("the signal Broken failed") == 1 and len(steps_of(tmp_path, "weight_norm/head.bias")) == 5
    report.main([str(tmp_path), "--json"])
    assert "must be one word" in json.loads(capsys.readouterr().out)["not_checked"]["the signal Broken"]


def test_dead_and_saturated_shares_of_modules_and_of_functions():
    layers = {
        "conv": nn.Conv1d(2, 8, 1),
        "relu": nn.ReLU(inplace=True),
        "wide": nn.Linear(5, 10),
        "last": nn.Linear(10, 6),
    }
    seen = {}

    def loss_of(m, x):
        seen["relu"] = m.relu(m.conv(x))
        seen["wide"] = functional.relu(m.wide(seen["relu"]))
        seen["last"] = torch.tanh(20 * m.last(seen["wide"]))
        return seen["last"].sum()

    model, batch = Any(loss_of, **layers), torch.randn(4, 2, 5)
    model.conv.bias.data[:3] = model.wide.bias.data[:5] = -50
    trainer(None, monitor := gl.GradientMonitor(taps="conv", signals="activations"), fast_dev_run=True).fit(
        model, DataLoader([batch], None)
    )
    scalars = monitor.latest.scalars
    assert scalars["act_dead_frac/relu"] == (seen["relu"].amax((0, 2)) == 0).float().mean() >= 3 / 8
    assert scalars["act_dead_frac/wide"] == pytest.approx(float((seen["wide"].amax((0, 1)) == 0).float().mean()))
    assert 0 < scalars["act_saturated_frac/last"] == pytest.approx(float((seen["last"].abs() > 0.99).float().mean()))
    assert scalars["input_std/batch"] == pytest.approx(statistics(batch)["std"]) and scalars["act_abs_max/conv"] > 40


class Attending(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.mix = how, nn.Linear(8, 8)

    def forward(self, x):
        q = self.mix(x)[:, None]
        self.logits = q @ q.mT / math.sqrt(8)
        if self.how == "by hand":
            return self.logits.softmax(-1) @ q
        return functional.scaled_dot_product_attention(q, q, q, dropout_p=0.1 if self.how == "dropout" else 0)


@pytest.mark.parametrize("how", ["by hand", "fused", "dropout"])
def test_the_largest_attention_logit(how):
    model = Any(lambda m, x: m.attn(x).sum(), attn=Attending(how))
    trainer(None, monitor := gl.GradientMonitor(signals="attention"), fast_dev_run=True).fit(
        model, DataLoader([5 * torch.randn(2, 6, 8)], None)
    )
    true = model.attn.logits.max().item()
    assert true - 1e-3 <= monitor.latest.scalars["attention_max_logit/attn"] <= true + math.log(6)


@pytest.mark.parametrize("fused", [False, True])
def test_adams_state_under_a_scaler(tmp_path, fused):
    weight, slopes = nn.Parameter(torch.zeros(100)), torch.randn(3, 100) * torch.logspace(-6, 0, 100)
    model, scaler = nn.ParameterList([weight]), torch.amp.GradScaler("cpu", 1024.0)
    optimizer, moment = torch.optim.Adam([weight], eps=1e-3, fused=fused), 0
    with gl.watch(model, optimizer, tmp_path, scaler, every_n_steps=1, signals="optimizer") as run:
        for count, slope in enumerate(slopes.double(), 1):
            before = weight.detach().clone()
            optimizer.zero_grad()
            scaler.scale((weight * slope).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            moment = 0.999 * moment + 0.001 * slope**2
            v, scalars = moment / (1 - 0.999**count), run.latest.scalars
            assert scalars["adam_rms/0"] == pytest.approx(float((slope**2 / v.clamp(min=1e-6)).mean().sqrt()), rel=1e-4)
            assert scalars["adam_eps_frac/0"] == pytest.approx(float((v.sqrt() < 1e-3).double().mean()))
            assert scalars["overview/update_norm"] == pytest.approx((weight - before).norm().item(), rel=1e-4)
    assert "update_ratio/0" not in scalars


def test_checkups_add_no_point_to_the_released_tags(tmp_path):
    for diagnose in (False, True):
        monitor = gl.GradientMonitor(taps="a", every_n_steps=7, signals=["noise_scale"], diagnose=diagnose)
        torch.manual_seed(0)
        model = Any(lambda m, x: m.a(x).relu().sum(), a=nn.Linear(2, 4))
        trainer(tmp_path / str(diagnose), monitor, accumulate_grad_batches=2).fit(model, ones(60))
        assert monitor.latest.step == 27
    without, with_checkups = gl.read(tmp_path / "False"), gl.read(tmp_path / "True")
    steps, _ = with_checkups.pop("act_dead_frac/a")
    assert steps.tolist() == [0, 1, 2, 3, 5, 7, 10, 14, 20, 28]
    del with_checkups["overview/update_norm"]
    np.testing.assert_equal(with_checkups, without)
