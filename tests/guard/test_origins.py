"""Replay blames the right line, whatever kind of tensor, module or derivative the step has."""

import math
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlight as gl
from tests.guard import loops
from tests.guard.loops import Lit, data, finite, loader, mlp, mse, root_loss, source
from tests.training.harness import trainer

pytestmark = pytest.mark.filterwarnings("ignore:.torch.jit")


def penalty_through_abs(net, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).abs().sum(), x, create_graph=True)
    return slope.square().mean()


def with_jacfwd(net, batch):
    return torch.func.vmap(torch.func.jacfwd(net))(batch[0]).square().mean()


def with_hessian(net, batch):
    return torch.func.vmap(torch.func.hessian(lambda x: net(x).abs().sum()))(batch[0]).square().mean()


def through_an_array(net, batch):
    return mse(net, (torch.from_numpy(batch[0]), batch[1]))


@pytest.mark.parametrize("loss", [penalty_through_abs, with_jacfwd, with_hessian, through_an_array])
def test_a_nan_in_the_batch_is_not_blamed_on_the_code(train, loss):
    batches = [(x.numpy() if loss is through_an_array else x, y) for x, y in data(bad=[1])]
    report = train(mlp(), batches, loss).replay()
    assert (report.origin.phase, report.samples) == ("batch", [2]), report


class Bent(nn.Module):
    def forward(self, x):
        bent = (x * x.detach().sign()).pow(1.5)  # its slope at 0 is 0, and its curvature infinite
        return bent + x


def penalty(net, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).tanh().sum(), x, create_graph=True)
    return slope.square().mean()


def test_a_second_derivative_belongs_to_its_forward_line(train):
    origin = train(mlp(Bent()), data(bad=[1], factor=0), penalty).replay().origin
    assert "pow(1.5)" in source(origin) and origin.module == "net.1" and "the derivative of PowBackward0" in origin.op


class Root(nn.Module):
    def forward(self, x):
        return x.square().sum(-1, keepdim=True).sqrt() * x


class Checkpointed(Root):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Locked(Root):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()  # cannot be copied
        self.register_buffer("neighbours", torch.eye(2).to_sparse_csr())  # nor can this, by deepcopy


def jagged(x):
    return torch.nested.as_nested_tensor([x[:2], x[2:]], layout=torch.jagged)


def jagged_inside(net, batch):
    return root_loss(lambda x: net(jagged(x)).values(), batch)


def jagged_root(net, batch):
    return net(jagged(batch[0])).square().sqrt().values().sum()


def sparse_inside(net, batch):
    return root_loss(lambda x: torch.eye(6).to_sparse_csr() @ net(x), batch)


def scripted_layer():
    net = mlp()
    net[0] = torch.jit.script(net[0])
    return net


ROOTS = {
    "jagged inside": (mlp, jagged_inside),
    "jagged root": (mlp, jagged_root),
    "sparse inside": (mlp, sparse_inside),
    "scripted layer": (scripted_layer, root_loss),
    "scripted model": (lambda: torch.jit.script(mlp(nn.BatchNorm1d(8, affine=False).eval())), root_loss),
    "traced model": (lambda: torch.jit.trace(mlp(), torch.ones(6, 4)), root_loss),
    "checkpointed": (lambda: mlp(Checkpointed(False)), mse),
    "reentrant": (lambda: mlp(Checkpointed(True)), mse),
    "locked": (lambda: mlp(Locked()), mse),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("case", ROOTS)
def test_the_root_of_zero_is_found(train, case):
    make, loss = ROOTS[case]
    run = train(net := make(), data(5, bad=[3], factor=0), loss)
    report = run.replay()
    assert run.found == [(3, "nonfinite_gradient")] and finite(net)
    assert report.origin.op.endswith("in SqrtBackward0") and ".sqrt()" in source(report.origin), report
    assert report.samples == [2], report


def test_inside_torchscript_the_module_is_named(train):
    origin = train(mlp(torch.jit.script(Root())), data(5, bad=[3], factor=0)).replay().origin
    assert origin.op.endswith("in SqrtBackward0") and origin.module == "net.1"


def test_a_spike_through_jagged_tensors_and_lazy_zeros(train):
    def loss(net, batch):
        return (net(jagged(batch[0])).values() - batch[1]).square().mean() + penalty_through_abs(net, batch)

    batches = data(8)
    batches[7][1][4] = 1e4
    report = train(mlp(), batches, loss).replay()
    assert (report.origin.phase, report.samples) == ("batch", [4]), report


def test_a_hook_on_a_tensor_is_blamed_at_its_own_line(train):
    def loss(net, batch):
        output = net(batch[0])
        output.register_hook(lambda grad: grad / batch[0].norm(dim=1, keepdim=True))
        return (output - batch[1]).square().mean()

    origin = train(mlp(), data(bad=[1], factor=0), loss).replay().origin
    assert "register_hook" in source(origin) and origin.phase == "backward"


def test_a_nan_from_outside_the_step_is_not_called_made_there(train):
    table = torch.tensor([1, math.nan, 1])
    batches = [(*batch, step) for step, batch in enumerate(data())]
    report = train(mlp(), batches, lambda net, batch: mse(net, batch) * table[batch[2]]).replay()
    assert "was first seen here" in str(report) and report.samples == [] and "table[" in source(report.origin)


def normalise(net):
    for parameter in net.parameters():
        parameter.grad /= parameter.grad.norm()


def test_a_nan_made_after_backward(train, loop):
    run = train(net := mlp(), data(bad=[1], rows=range(6), factor=0), edit=normalise)
    report = run.replay()
    assert run.found == [(1, "nonfinite_gradient")] and finite(net) and "a hook or clipping" in str(report)
    if loop == "lightning":
        assert report.origin.phase == "after backward" and "/= parameter.grad.norm()" in source(report.origin)
    else:
        assert not report.reproduced and "Look at what that code does to net.0.weight" in str(report)


def test_a_nan_made_by_a_manual_step_after_its_backward(tmp_path):
    def step(net, batch, optimizer):
        optimizer.zero_grad()
        mse(net, batch).backward()
        normalise(net)
        optimizer.step()

    run = loops.train("lightning", tmp_path, mlp(), data(bad=[1], rows=range(6), factor=0), manual=step)
    assert "/= parameter.grad.norm()" in source(run.replay().origin)


def test_a_poisoned_buffer_is_traced_to_its_operation(train):
    run = train(net := mlp(nn.BatchNorm1d(8)), data(bad=[1], factor=1e25))
    report = run.replay()
    assert run.found == [(1, "nonfinite_buffer")] and finite(net)
    assert "batch_norm" in report.origin.op and (report.origin.module, report.samples) == ("net.1", [2]), report
    assert "It stayed in the buffer net.1.running_var." in str(report)


def normal(net, batch):
    mean = net(batch[0] / batch[0].abs().sum(-1, keepdim=True))
    return -torch.distributions.Normal(mean, 1.0).log_prob(batch[1]).mean()


def asserting(net, batch):
    loss = mse(net, (batch[0] / batch[0].abs().sum(-1, keepdim=True), batch[1]))
    assert not math.isnan(loss.item())
    return loss


@pytest.mark.parametrize(("loss", "error"), [(normal, ValueError), (asserting, AssertionError)])
def test_an_exception_leaves_an_incident_and_is_raised_as_before(train, loss, error):
    run = train(mlp(), data(4, bad=[3], factor=0), loss, raises=Exception, accumulate=2)
    report = run.replay()
    assert type(run.error) is error and run.found == [(1, "exception")]
    assert f"The step raised it again: {error.__name__}" in str(report)
    assert (report.origin.op, report.origin.batch, report.samples) == ("div", 1, [2])
    assert "abs().sum" in source(report.origin)


def test_an_exception_that_no_nan_caused_is_placed_where_it_was_raised(train):
    def loss(net, batch):
        harmless = torch.where(batch[0] > 0, batch[0].log(), 0)
        return F.cross_entropy(net(harmless), batch[1])

    batches = [(x, torch.zeros(6, dtype=torch.int64)) for x, _ in data()]
    batches[1][1][4] = 99
    report = train(mlp(), batches, loss, raises=IndexError).replay()
    assert (report.origin.op, report.samples) == ("raising IndexError", [4]) and "cross_entropy" in source(
        report.origin
    )


def test_an_exception_that_does_not_come_again_is_not_called_reproduced(train):
    errors = [None, OSError("the disk is busy"), None, OSError("something else")]

    def loss(net, batch):
        if error := errors.pop(0):
            raise error
        return mse(net, batch)

    run = train(mlp(), data(), loss, raises=OSError)
    quiet, other = run.replay(), run.replay()
    assert not quiet.reproduced and "it did not raise OSError: the disk is busy" in str(quiet)
    assert not other.reproduced and "another error, OSError: something else" in str(other)


def test_an_exception_from_a_check_outside_the_step_still_leads_to_the_nan(tmp_path):
    guard = gl.GradientGuard()
    with pytest.raises(RuntimeError, match="returned nan"), pytest.warns(UserWarning, match="Error detected"):
        trainer(tmp_path, guard, detect_anomaly=True).fit(Lit(mlp(), root_loss), loader(data(bad=[1], factor=0)))
    report = gl.replay(guard.incidents[0].path, Lit(mlp(), root_loss))
    assert "did not raise again" in str(report) and ".sqrt()" in source(report.origin) and report.samples == [2]


def test_a_spike_in_a_step_that_calls_backward_itself(train):
    def loss(net, batch):
        return (net(batch[0]) * batch[1]).mean()

    def step(net, batch, optimizer):
        optimizer.zero_grad()
        loss(net, batch).backward()
        optimizer.step()

    batches = [(x, torch.ones(6, 1, dtype=torch.int64)) for x, _ in data(8)]
    batches[7][1][3] = 10_000
    report = train(mlp(), batches, loss, manual=step).replay()
    assert (report.origin.op, report.samples) == ("MulBackward0", [3])


def test_a_step_that_fetches_its_own_batches_is_refused(tmp_path):
    class Fetching(Lit):
        def training_step(self, dataloader_iter):
            return mse(self.net, next(dataloader_iter)[0])

    guard = gl.GradientGuard()
    with pytest.warns(UserWarning, match="dataloader_iter"):
        trainer(tmp_path, guard).fit(Fetching(mlp()), loader(data(bad=[1])))
    with pytest.raises(ValueError, match="takes its batches from dataloader_iter"):
        gl.replay(guard.incidents[0].path, Fetching(mlp()))


def test_a_model_that_is_called_twice_for_one_loss_is_told_to_name_its_batch(tmp_path):
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with gl.watch(net, optimizer, tmp_path, guard=True) as run:
        (net(torch.full((2, 4), np.nan)) * net(torch.ones(2, 4))).sum().backward()
        optimizer.step()
    report = gl.replay(run.incidents[0].path, net, step=lambda model, x: model(x).sum())
    assert not report.reproduced and "must name the batch with run.batch" in str(report)


PLAIN = """
import sys, torch, gradlight as gl
net = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
with gl.watch(net, optimizer, sys.argv[1], guard=True) as run:
    net(torch.tensor([[1.0, 1], [1, torch.nan]])).sum().backward()
    optimizer.step()
assert gl.replay(run.incidents[0].path, net, step=lambda model, x: model(x).sum()).samples == [1]
assert not [name for name in sys.modules if "lightning" in name]
"""


@pytest.mark.exhaustive
def test_a_plain_loop_and_its_replay_never_import_lightning(tmp_path):
    subprocess.run([sys.executable, "-c", PLAIN, tmp_path], check=True, timeout=120)
