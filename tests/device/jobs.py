"""One small training job for any device, written for Lightning and as a plain loop."""

import contextlib
import copy
import functools
import math
import types

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

import gradlight as gl
from tests.device import second
from tests.guard.loops import Lit, data, loader
from tests.ranks import on_ranks
from tests.training.harness import trainer

CPU = torch.device("cpu")
FUSED = functools.partial(torch.optim.AdamW, lr=0.01, fused=True)


def _installed(rank, function, arguments):
    return function(second.install(), *arguments)


def on_second_device(function, *arguments, ranks=1):
    """Each rank's result of `function(device, *arguments)`, from processes of their own."""
    if not second.POSSIBLE:
        pytest.skip("this torch cannot register a device from Python")
    return on_ranks(ranks, _installed, function, arguments, backend="gloo" if ranks > 1 else None)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class Net(nn.Module):
    """Its batches' targets tell it what to do wrong, so that it needs to read nothing from its device."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, faults):
        self.total += faults[0]
        out = gl.tap(self.body(x), "out")
        return out + (out * 0 + faults[1]).sqrt() - 1 + faults[2]


def loss(net, batch):
    x, y, faults = batch
    return (net(x, faults).float() - y).square().mean()


FAULTS = {
    None: [0, 1, 0],
    "nonfinite_buffer": [math.nan, 1, 0],
    "nonfinite_gradient": [0, 0, 0],
    "nonfinite_loss": [0, 1, math.inf],
    "spike": [0, 1, 300],
}


def batches(count, faults=None, seed=1):
    """`faults` has a kind for some steps."""
    chosen = [torch.tensor(FAULTS[(faults or {}).get(step)], dtype=torch.float32) for step in range(count)]
    return [(*batch, own) for batch, own in zip(data(count, seed=seed), chosen, strict=True)]


def train(loop, device, folder, given, optimizer=FUSED, guard=True, monitor=None, scale=None, net=None, edit=None):
    """With `folder=None` nothing watches. `scale` brings a loss scaler that starts there."""
    run = types.SimpleNamespace(net=net or Net(), incidents=[], stop_reason=None, waits=[], step=None)
    run.scaler = torch.amp.GradScaler(device.type, scale or 1.0, enabled=scale is not None)
    monitor = monitor or {"diagnose": False, "graph": False, "every_n_steps": 1000}

    def note_waits():
        """Before each batch, those of the one before."""
        run.waits.append(second.log.waits[:])
        second.log.waits.clear()

    (_fit if loop == "lightning" else _loop)(run, device, folder, given, optimizer, guard, monitor, edit, note_waits)
    run.waits = run.waits[1:]
    run.found = [(incident.step, incident.kind, incident.action) for incident in run.incidents]
    state = [run.net.state_dict(), run.optimizer.state_dict()["state"], run.scaler.state_dict().get("scale", 0)]
    run.state = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, copy.copy(state))
    return run


def _fit(run, device, folder, given, optimizer, guard, monitor, edit, note_waits):
    callbacks = [pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: note_waits())]
    if folder:
        callbacks += [gl.GradientMonitor(**monitor), gl.GradientGuard(**({} if guard is True else guard))]
    run.model = Lit(run.net, loss, optimizer, edit)
    plugins = [MixedPrecision("16-mixed", device.type, run.scaler)] if run.scaler.is_enabled() else None
    strategy = SingleDeviceStrategy(device, Accelerator())
    fitting = trainer(folder, *callbacks, accelerator="auto", strategy=strategy, plugins=plugins)
    fitting.fit(run.model, loader(given))
    run.optimizer = fitting.optimizers[0]
    if folder:
        run.incidents, run.stop_reason = callbacks[-1].incidents, callbacks[-1].stop_reason


def _loop(run, device, folder, given, optimizer, guard, monitor, edit, note_waits):
    net, scaler = run.net.to(device), run.scaler
    run.model, run.step, run.optimizer = (
        {"net": net},
        lambda model, b: loss(model["net"], b),
        optimizer(net.parameters()),
    )
    watch = folder and gl.watch(run.model, run.optimizer, folder, scaler, guard, **monitor)
    try:
        with watch or contextlib.nullcontext():
            for batch in [[part.to(device) for part in batch] for batch in given]:
                note_waits()
                if watch:
                    watch.batch(batch)
                run.optimizer.zero_grad()
                value = loss(net, batch)
                scaler.scale(value).backward()
                for parameter in net.parameters() if dist.is_initialized() else ():
                    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
                if edit:
                    edit(net)
                scaler.step(run.optimizer)
                scaler.update()
                if watch:
                    watch.log({"loss": value, "plain": 1.5})
    except RuntimeError as error:
        if "the guard stopped" not in str(error):
            raise
        run.stop_reason = str(error)
    run.incidents = watch.incidents if watch else []
