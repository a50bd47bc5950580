"""With odd modules and optimizers, the monitor's numbers are right or else withheld."""

import math

import pytest
import torch
from torch import nn

import gradlight as gl
from tests.guard.loops import SAM, Lit, Wrapping, data, loader, mlp, mse, root_loss
from tests.guard.test_origins import jagged_inside, scripted_layer
from tests.guard.test_protection import by_closure, two_steps
from tests.training.harness import trainer


def first(folder, tag):
    return gl.read(folder)[tag][1][0]


def true_norm(net, loss):
    return math.hypot(*(grad.norm() for grad in torch.autograd.grad(loss(net, data()[0]), net.parameters())))


def test_jagged_tensors_under_a_wrapped_optimizer(train, tmp_path):
    train(mlp(), data(1), jagged_inside, Wrapping, monitor={"taps": "net.2"})
    output = mlp()(data()[0][0])
    (grad,) = torch.autograd.grad(root_loss(lambda _: output, data()[0]), output)
    assert first(tmp_path, "overview/grad_norm") == pytest.approx(true_norm(mlp(), root_loss))
    assert first(tmp_path, "tap_norm/net.2") == pytest.approx(grad.norm().item())


@pytest.mark.filterwarnings("ignore:.torch.jit")
def test_a_tap_on_a_torchscript_module(train, tmp_path):
    train(scripted_layer(), data(1), monitor={"taps": "net.*"})
    hidden = (net := mlp())[0](data()[0][0])
    (grad,) = torch.autograd.grad(mse(lambda _: net[1:](hidden), data()[0]), hidden)
    assert first(tmp_path, "tap_norm/net.0") == pytest.approx(grad.norm().item())


def test_a_tap_that_also_runs_under_vmap_is_withheld(train, tmp_path, caplog):
    def loss(net, batch):
        return mse(net, batch) + torch.func.vmap(torch.func.jacrev(net))(batch[0]).square().sum()

    train(mlp(), data(1), loss, monitor={"taps": "net.0"})
    assert "tap 'net.0' is withheld" in caplog.text and "tap_norm/net.0" not in gl.read(tmp_path)
    assert first(tmp_path, "overview/grad_norm") == pytest.approx(true_norm(mlp(), loss))


def test_a_huge_float64_norm_stays_finite(train, tmp_path):
    net = nn.Linear(4, 1, bias=False).double()
    train(net, data(1), lambda net, _: net.weight.sum() * 1e100, lambda p: torch.optim.SGD(p, 0), monitor={})
    assert math.isfinite(first(tmp_path, "overview/grad_norm")) and first(tmp_path, "overview/grad_norm") > 1e38


def test_clipping_through_data_has_a_clipped_norm(train, tmp_path):
    def clamp(net):
        for parameter in net.parameters():
            parameter.grad.data.clamp_(-1e-9, 1e-9)

    train(mlp(), data(1), edit=clamp, monitor={})
    assert first(tmp_path, "overview/grad_norm_clipped") == pytest.approx(1e-9 * math.sqrt(4 * 8 + 8 * 2))


@pytest.mark.parametrize("step", [two_steps, by_closure])
def test_sams_gradient_is_the_one_that_it_descends(train, step, tmp_path):
    train(net := mlp(), data(1), optimizer=SAM, manual=step, monitor={})
    moved = math.hypot(*((a - b).norm().item() for a, b in zip(net.parameters(), mlp().parameters(), strict=True)))
    assert first(tmp_path, "overview/grad_norm") == pytest.approx(moved / 0.05, rel=1e-4)


def test_an_optimizer_that_steps_on_every_fifth_batch_is_sampled_too(tmp_path):
    class Adversaries(Lit):
        def training_step(self, batch, batch_idx):
            critic, generator = self.optimizers()
            for optimizer in (critic, generator) if batch_idx % 5 == 4 else (critic,):
                self.zero_grad()
                self.manual_backward(mse(self.net, batch))
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[at].parameters(), 0.01) for at in (2, 0)]

    model = Adversaries(mlp())
    model.automatic_optimization = False
    trainer(tmp_path, gl.GradientMonitor(every_n_steps=10)).fit(model, loader(data(30)))
    assert len(gl.read(tmp_path)["grad_norm/net.0.weight"][0]) >= 3
