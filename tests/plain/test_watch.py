"""`gl.watch` among the habits of plain loops. The matrix holds its numbers against the oracle."""

import copy
import inspect
import math
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradlight as gl
from tests.ranks import on_ranks
from tests.reference import statistics
from tests.training.helpers import steps_of


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def batches(count, nan=()):
    made = torch.randn(count, 6, 4, generator=torch.Generator().manual_seed(1))
    made[list(nan), -1, 0] = math.nan
    return made


def step(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := model(batch).square().mean()).backward()
    optimizer.step()
    return loss


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def test_the_default_cadence_and_a_resumed_run(tmp_path):
    model = mlp()
    optimizer = sgd(model)
    for first, count in ((0, 120), (100, 60)):
        with gl.watch(model, optimizer, tmp_path, step=first) as run:
            for batch in batches(count):
                step(model, optimizer, batch)
    assert steps_of(tmp_path, "overview/grad_norm") == [0, 49, 99, 100, 149] and run.latest.step == 149


def test_logs_belong_to_the_update_that_they_are_made_in_or_just_after(tmp_path):
    model = mlp()
    optimizer, losses = sgd(model), []
    with gl.watch(model, optimizer, tmp_path, step=10) as run:
        for batch in batches(3):
            for half in batch.chunk(2):
                (loss := model(half).square().mean()).backward()
                run.log({"inside": loss})
                losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                run.log({"after": model(batch).numel()})
        with pytest.raises(ValueError, match="one number for each tag, but 'many' has shape"):
            run.log({"many": torch.ones(2)})
    curves = gl.read(tmp_path)
    assert curves["inside"][0].tolist() == curves["after"][0].tolist() == [10, 11, 12]
    assert curves["inside"][1] == pytest.approx(np.reshape(losses, (3, 2)).mean(1))


@pytest.mark.parametrize("names_batches", [False, True])
def test_a_generator_that_steps_now_and_then_is_sampled_too(tmp_path, names_batches):
    models = {"maker": nn.Linear(4, 4), "critic": mlp()}
    critic, maker = optimizers = [sgd(models["critic"]), sgd(models["maker"])]
    true = {}
    with gl.watch(models, optimizers, tmp_path, every_n_steps=10) as run:
        for index, batch in enumerate(batches(24)):
            if names_batches:
                run.batch(batch)
            for name, optimizer in (("critic", critic), ("maker", maker))[: 1 + (index % 5 == 1)]:
                optimizer.zero_grad()
                models["critic"](models["maker"](batch)).tanh().mean().backward()
                true[name, index] = statistics(*(p.grad for p in models[name].parameters()))["norm"]
                optimizer.step()
    curves = gl.read(tmp_path)
    assert {11, 21} <= set(curves["grad_norm/maker.weight"][0]) and {0, 9, 19} <= set(
        curves["grad_norm/critic.0.bias"][0]
    )
    for index, name in enumerate(["critic", "maker"]):
        steps, norms = curves[f"overview/grad_norm/{index}"]
        assert norms == pytest.approx([true[name, at] for at in steps], rel=1e-5)
    assert run.findings == []


def test_the_guard_skips_the_users_own_step_and_replay_names_the_line(tmp_path):
    def loss_of(model, batch):
        return model(batch).square().sum(-1).mul(batch[:, 0].abs()).sqrt().mean()

    model, data = mlp(), batches(5)
    optimizer, data[2, 0, 0] = sgd(model), 0
    with gl.watch(model, optimizer, tmp_path, guard=True) as run:
        for index, batch in enumerate(data):
            before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            assert torch.equal(before[0]["0.weight"], model[0].weight) == (index == 2)
    (incident,) = run.incidents
    origin = gl.replay(incident.path, model, step=loss_of).origin
    assert (incident.step, origin.line) == (2, loss_of.__code__.co_firstlineno + 1) and "SqrtBackward" in origin.op


def test_a_stop_is_an_exception_that_names_the_incident(tmp_path):
    def train():
        with gl.watch(model, optimizer, tmp_path, guard={"on_nonfinite": "stop"}):
            for batch in batches(5, nan=[2]):
                step(model, optimizer, batch)

    optimizer = sgd(model := mlp())
    with pytest.raises(RuntimeError, match="at step 2: the loss is not finite.*step_000002_nonfinite_loss"):
        train()
    assert model[0].weight.isfinite().all() and (tmp_path / "incidents/step_000002_nonfinite_loss").is_dir()


@pytest.mark.parametrize("fails", [False, True])
def test_leaving_the_block_flushes_the_file_and_leaves_nothing_behind(tmp_path, fails):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer, threads, backward = sgd(model), set(threading.enumerate()), torch.autograd.backward
    try:
        with gl.watch(model, optimizer, tmp_path, scaler, guard=True, taps="0", signals=["attention"]) as run:
            scaler.scale(model(batches(1)[0]).sum()).backward()
            scaler.step(optimizer)
            run.log({"last": 1})
            model(batches(1)[0])
            assert not fails
    except AssertionError:
        assert fails
    assert {"last", "tap_norm/0"} <= gl.read(tmp_path).keys() and set(threading.enumerate()) <= threads
    assert torch.autograd.backward is backward and "step" not in {*vars(optimizer), *vars(scaler)}
    assert not optimizer._optimizer_step_pre_hooks and not torch._C._len_torch_dispatch_stack()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.slow
def test_it_never_imports_lightning_and_a_forgotten_close_loses_nothing(tmp_path):
    code = """
import sys, torch, gradlight as gl
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.Adam(model.parameters())
run = gl.watch(model, optimizer, sys.argv[1], guard=True)
for value in (1.0, float("nan"), 1.0):
    optimizer.zero_grad()
    model(torch.full((1, 2), value)).sum().backward()
    optimizer.step()
    run.log({"value": value})
assert gl.replay(run.incidents[0].path, model, step=lambda model, batch: model(batch).sum()).origin.phase == "batch"
assert not {"lightning", "pytorch_lightning", "hydra"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, timeout=120)
    assert steps_of(tmp_path, "value") == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["module", "in place", "function"])
def test_compile_gives_the_same_numbers_with_no_more_graphs(tmp_path, how):
    frames, records = [], []
    for compiled, watched in [(False, True), (True, False), (True, True)]:
        torch.compiler.reset()
        model, backend = mlp(), CompileCounterWithBackend("aot_eager")
        forward, optimizer = model, sgd(model)
        if compiled and how == "in place":
            model.compile(backend=backend, fullgraph=True)
        elif compiled and how == "module":
            forward = model = torch.compile(model, backend=backend, fullgraph=True)
        elif compiled:
            forward = torch.compile(lambda batch, model=model: model(batch), backend=backend, fullgraph=True)
        run = watched and gl.watch(model, optimizer, tmp_path, guard=True, every_n_steps=2, taps="0")
        for batch in batches(8):
            step(forward, optimizer, batch)
        if run:
            run.close()
            records.append(run.latest.scalars)
        frames.append(backend.frame_count)
    assert frames[1] == frames[2] and records[1] == pytest.approx(records[0], rel=1e-5, abs=1e-9)


def test_mistakes_are_named(tmp_path):
    optimizer = sgd(model := mlp())
    for arguments, options, message in [
        ((optimizer, model), {}, "optimizer must be an optimizer"),
        (([model], optimizer), {}, "must be an nn.Module or a dict"),
        ((model, optimizer), {"every": 5}, "no option 'every'.*every_n_steps"),
        ((model, optimizer), {"guard": {"on_nan": "skip"}}, "no option 'on_nan'.*on_nonfinite"),
        ((model, optimizer), {"step": -1}, "number of updates"),
        ((model, optimizer), {"ignore": "spikes"}, "The kinds are.*spike"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            gl.watch(*arguments, tmp_path, **options)
    scaler = torch.amp.GradScaler("cpu")
    with gl.watch(model, optimizer, tmp_path):
        scaler.scale(model(batches(1)[0]).mean()).backward()
        with pytest.raises(ValueError, match="steps through a GradScaler. Pass it"):
            scaler.step(optimizer)


def _train(model, folder, rank=0, replicas=1, watched=None, average=False):
    optimizer = sgd(model)
    options = {"guard": True, "every_n_steps": 1, "taps": "0", "signals": ["updates"]}
    with gl.watch(watched or model, optimizer, folder, **options) as run:
        for batch in batches(6, nan=[3]):
            optimizer.zero_grad()
            model(batch[rank::replicas]).square().mean().backward()
            for parameter in model.parameters() if average else ():
                dist.all_reduce(parameter.grad.div_(replicas))
            optimizer.step()
    return [(incident.step, incident.ranks) for incident in run.incidents], [each.kind for each in run.findings]


def _layouts(rank, folder):
    sharded, mesh = mlp(), init_device_mesh("cpu", (2,))
    for part in (sharded[0], sharded[2], sharded):
        fully_shard(part, mesh=mesh)
    wrapped = DistributedDataParallel(mlp())
    results = [
        _train(DistributedDataParallel(mlp()), folder / "ddp", rank, 2),
        _train(wrapped, folder / "inner", rank, 2, watched=wrapped.module),
        _train(sharded, folder / "fsdp", rank, 2),
        _train(mlp(), folder / "by hand", rank, 2, average=True),
    ]
    stage = mlp()[2 * rank : 2 * rank + 2]
    optimizer = sgd(stage)
    with gl.watch(stage, optimizer, folder / "stages", every_n_steps=1):
        for batch in batches(6)[:3]:
            optimizer.zero_grad()
            with gl.cross_rank() as scope:
                loss = stage(gl.recv(0)).square().mean() if rank else gl.send(stage(batch), 1)
                scope.join(loss if rank else None).backward()
            optimizer.step()
    return results


@pytest.mark.slow
def test_every_layout_gives_the_numbers_of_one_process_and_skips_on_all_ranks(tmp_path):
    _train(mlp(), tmp_path / "one")
    assert on_ranks(2, _layouts, tmp_path) == [[([(3, [1])], ["nonfinite"])] * 4] * 2
    one = gl.read(tmp_path / "one")
    for layout in ("ddp", "inner", "fsdp", "by hand"):
        many = gl.read(tmp_path / layout)
        assert many.keys() == one.keys()
        for tag, (steps, values) in one.items():
            np.testing.assert_allclose(
                many[tag][1][steps != 3], values[steps != 3], 1e-4, 1e-7, err_msg=f"{layout} {tag}"
            )
    stages = gl.read(tmp_path / "stages")
    for tag in ("overview/grad_norm", "overview/loss", "grad_norm/0.weight", "grad_std/2.bias"):
        assert stages[tag][1] == pytest.approx(one[tag][1][:3], rel=1e-5)


def test_the_step_keeps_its_signature_which_a_scaler_reads(tmp_path):
    optimizer = sgd(model := mlp())
    before = inspect.signature(optimizer.step)
    with gl.watch(model, optimizer, tmp_path / "outer"), gl.watch(model, optimizer, tmp_path / "inner"):
        assert inspect.signature(optimizer.step) == before


def test_rules_and_explicit_taps(tmp_path):
    model = nn.Sequential(nn.Linear(4, 1), gl.Tap("out"))
    optimizer = sgd(model)
    with gl.watch(model, optimizer, tmp_path) as run:
        gl.rewrite(model(torch.ones(1, 4)), gl.rules.Scale(3)).sum().backward()
        optimizer.step()
    assert run.latest["out"].mean == run.latest["0.bias"].mean == 3


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_watched_model_and_its_copy_can_be_exported_to_torchscript(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(1, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with gl.watch(model, optimizer, tmp_path, taps=["0"]) as run:
        for exported in (torch.jit.script(model), torch.jit.script(copy.deepcopy(model))):
            assert torch.equal(exported(x), model[1](model[0].forward(x)))
        model(x).sum().backward()
        optimizer.step()
    assert list(run.latest.taps) == ["0"]
