"""Incidents in format 2 go on replaying. `write` made the files in formats/2, which are never rewritten."""

import types
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlight as gl
from tests.guard import loops
from tests.guard.loops import Lit, data, mlp, source

FOLDER = Path(__file__).parents[1] / "formats/2/incidents"


def model():
    net = mlp(nn.Linear(8, 128, bias=False), nn.Linear(128, 8, bias=False))
    net[1].requires_grad_(False)
    net[2].requires_grad_(False)
    return net


def loss(net, batch):
    x = batch.sparse.to_dense() + batch.jagged.values() + torch.from_numpy(batch.array)
    length = net(x).square().sum(-1).sqrt()
    return -torch.distributions.Normal(length, 1.0).log_prob(batch.y[:, 0]).mean()


def write(folder):
    def batch(x, y):
        jagged = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
        return types.SimpleNamespace(sparse=x.to_sparse(), jagged=jagged, array=x.numpy(), y=y)

    batches = data(bad=[1], factor=0)
    batches[2][0][0] = torch.nan
    loops.train("lightning", folder, model(), [batch(*each) for each in batches], loss, raises=ValueError)


@pytest.fixture
def spoiled():
    """So that only the stored weights will do."""
    net = model()
    for parameter in net.parameters():
        parameter.detach().fill_(torch.nan)
    return Lit(net, loss)


def test_a_bad_gradient_with_a_batch_of_every_kind(spoiled):
    origin = gl.replay(FOLDER / "step_000001_nonfinite_gradient", spoiled).origin
    assert origin.op == "div in SqrtBackward0" and ".sqrt()" in source(origin)


def test_an_exception_whose_weights_are_borrowed(spoiled):
    path = FOLDER / "step_000002_exception"
    summary = torch.load(path / "incident.pt", weights_only=True)
    assert summary["version"] == 2 and list(summary["borrowed"]) == ["net.1.weight", "net.2.weight"]
    report = gl.replay(path, spoiled, step=lambda module, batch: loss(module.net, batch))
    assert report.origin.phase == "batch" and "The step raised it again" in str(report)
