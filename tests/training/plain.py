"""The harness's setups as a loop that a user would write, with no Trainer."""

import contextlib

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.training.harness import loader


class WithLoss(nn.Module):
    """The layers of a `Net`, under the same names."""

    def __init__(self, net):
        super().__init__()
        self.run, self.loss = net.forward, net.loss
        for name, child in net.named_children():
            self.add_module(name, child)

    def forward(self, x, y):
        return self.loss(self.run(x), y)


def train(net, setup, watch):
    """`watch(model, optimizer, scaler)` gives the context to train in."""
    net.configure_model()
    dtype = torch.float64 if setup.precision == "64-true" else torch.float32
    model, made, scaler = WithLoss(net.to(dtype)), net.configure_optimizers(), setup.scaler()
    optimizer, scheduler = (
        (made["optimizer"], made["lr_scheduler"]["scheduler"]) if isinstance(made, dict) else (made, None)
    )
    if setup.replicas > 1:
        model = DistributedDataParallel(
            model, gradient_as_bucket_view=setup.bucket_view, find_unused_parameters=setup.spare
        )
    half = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.get(setup.precision)
    batches = list(enumerate(loader(setup)))
    windows = [batches[at : at + setup.accumulate] for at in range(0, len(batches), setup.accumulate)]

    def backward(window):
        optimizer.zero_grad()
        loss = None
        for index, batch in window:
            if index != setup.none_at:
                with model.no_sync() if setup.replicas > 1 and index != window[-1][0] else contextlib.nullcontext():
                    with torch.autocast("cpu", half, enabled=half is not None):
                        loss = model(*(part.to(dtype) for part in batch))
                    scaler.scale(loss / setup.accumulate).backward()
                if run and not (scheduler is None and evaluations):
                    run.log({"train/loss": loss})
        evaluations.append(loss)
        return loss

    with watch(model, optimizer, scaler) as run:
        for window in windows * setup.epochs:
            evaluations = []
            if scheduler is None:
                optimizer.step(lambda window=window: backward(window))
                continue
            backward(window)
            if setup.clip:
                scaler.unscale_(optimizer)
                clip = nn.utils.clip_grad_norm_ if setup.clip == "norm" else nn.utils.clip_grad_value_
                clip(model.parameters(), setup.clip_value)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
