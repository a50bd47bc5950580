"""One small training job, written for Lightning and as a plain loop."""

import contextlib
import linecache
import math
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gradlight as gl
from tests.training.harness import trainer

LOOPS = ("lightning", "plain")


def mlp(*middle, bias=False):
    """Without biases, a row of zeros stays one."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=bias), *(middle or [nn.Tanh()]), nn.Linear(8, 2, bias=bias))


def mse(net, batch):
    return (net(batch[0]) - batch[1]).float().square().mean()


def root_loss(net, batch):
    """It is finite, but its gradient is NaN for a row of zeros."""
    length = net(batch[0]).square().sum(-1).sqrt()
    return (length - batch[1][:, 0]).square().mean()


def data(count=3, bad=(), rows=(2,), factor=math.nan, size=6, seed=1):
    """In the `bad` batches, the inputs of those rows are multiplied by `factor`."""
    random = torch.Generator().manual_seed(seed)
    made = [(torch.randn(size, 4, generator=random), torch.randn(size, 2, generator=random)) for _ in range(count)]
    for step in bad:
        made[step][0][list(rows)] *= factor
    return made


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.02, momentum=0.5)


def as_is(batch):
    return batch


def loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=as_is)


def finite(net):
    return all(value.to_dense().isfinite().all() for value in net.state_dict().values() if torch.is_tensor(value))


def source(site):
    return linecache.getline(site.file, site.line)


class Lit(pl.LightningModule):
    """Its `training_step` takes no batch index."""

    def __init__(self, net, loss=mse, optimizer=sgd, edit=None):
        super().__init__()
        self.net, self.loss, self.make_optimizer, self.edit = net, loss, optimizer, edit

    def training_step(self, batch):
        return self.loss(self.net, batch)

    def on_before_optimizer_step(self, optimizer):
        if self.edit:
            self.edit(self.net)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Manual(Lit):
    """`step(net, batch, optimizer)` is the whole training step."""

    def __init__(self, net, step, optimizer):
        super().__init__(net, step, optimizer)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.loss(self.net, batch, self.optimizers())


class SAM(torch.optim.Optimizer):
    """Sharpness-aware minimization: the update uses the gradient at a point uphill."""

    def __init__(self, parameters, rho=0.5):
        super().__init__(parameters, {})
        self.base, self.rho = torch.optim.SGD(self.param_groups, 0.05), rho
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self):
        parameters = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        for p in parameters:
            self.state[p]["before"] = p.clone()
            p += self.rho * p.grad / norm
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p, state in self.state.items():
            p.copy_(state["before"])
        self.base.step()

    def step(self, closure):
        self.first_step()
        with torch.enable_grad():
            closure()
        self.second_step()


class Wrapping(torch.optim.Optimizer):
    """Like many wrappers, it does not call `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.inner = sgd(parameters)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, self.inner.defaults

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)


@dataclass
class Run:
    """Layers' names begin with `net.` in both loops."""

    model: Any
    step: Any = None
    incidents: list = field(default_factory=list)
    stop_reason: str | None = None
    error: Exception | None = None

    @property
    def found(self):
        return [(incident.step, incident.kind) for incident in self.incidents]

    def replay(self, at=0):
        return gl.replay(self.incidents[at].path, self.model, step=self.step)


def train(loop, folder, net, batches, loss=mse, optimizer=sgd, *, guard=True, monitor=None, raises=(), **options):
    """`guard` is as for `gl.watch`, and `monitor` has the monitor's options. With `folder=None` neither is there.

    Options:
        accumulate, clip, scaler: as in any loop. A scaler brings float16 autocast.
        edit: `edit(net)` runs after backward, before clipping.
        manual: `manual(net, batch, optimizer)` is the whole step.
    """
    run = Run(None)
    try:
        (_fit if loop == "lightning" else _loop)(run, folder, net, batches, loss, optimizer, guard, monitor, **options)
    except raises as error:
        run.error = error
    return run


def _fit(run, folder, net, batches, loss, optimizer, guard, monitor, accumulate=1, clip=None, scaler=None, **steps):
    run.model = Manual(net, steps["manual"], optimizer) if "manual" in steps else Lit(net, loss, optimizer, **steps)
    callbacks = [gl.GradientMonitor(**monitor)] if folder and monitor is not None else []
    if folder and guard:
        callbacks.append(gl.GradientGuard(**({} if guard is True else guard)))
        run.incidents = callbacks[-1].incidents
    options = {"accumulate_grad_batches": accumulate, "gradient_clip_val": clip, "use_distributed_sampler": False}
    options["strategy"] = "ddp" if dist.is_initialized() else "auto"
    options["plugins"] = scaler and [MixedPrecision("16-mixed", "cpu", scaler)]
    trainer(folder, *callbacks, **options).fit(run.model, loader(batches))
    run.stop_reason = callbacks[-1].stop_reason if folder and guard else None


def _loop(run, folder, net, batches, loss, optimizer, guard, monitor, accumulate=1, clip=None, scaler=None, **steps):
    run.model, run.step = {"net": net}, lambda model, batch: loss(model["net"], batch)
    wrapped = DistributedDataParallel(net) if dist.is_initialized() else net
    optimizer, scaler = optimizer(net.parameters()), scaler or torch.amp.GradScaler("cpu", enabled=False)
    options = {"every_n_steps": 1, **(monitor or {})}
    watch = folder and gl.watch({"net": wrapped}, optimizer, folder, scaler, guard, **options)
    try:
        with watch or contextlib.nullcontext():
            for index, batch in enumerate(batches):
                if watch:
                    watch.batch(batch)
                if "manual" in steps:
                    steps["manual"](wrapped, batch, optimizer)
                    continue
                with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                    value = loss(wrapped, batch)
                if value is not None:
                    scaler.scale(value / accumulate).backward()
                if (index + 1) % accumulate == 0:
                    _update(net, optimizer, scaler, clip, **steps)
    except RuntimeError as error:
        if "the guard stopped" not in str(error):
            raise
        run.stop_reason = str(error)
    finally:
        run.incidents = watch.incidents if watch else []


def _update(net, optimizer, scaler, clip, edit=None):
    scaler.unscale_(optimizer)
    if edit:
        edit(net)
    if clip:
        nn.utils.clip_grad_norm_(net.parameters(), clip)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
