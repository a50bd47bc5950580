"""A module for any layers and any loss, and the true gradients to hold the monitor against."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

import gradlight as gl
from tests.reference import assert_summarizes, statistics


class Any(pl.LightningModule):
    """Any layers and any loss."""

    def __init__(self, loss_of, **layers):
        super().__init__()
        self.loss_of = loss_of
        for name, layer in layers.items():
            setattr(self, name, layer)

    def training_step(self, batch, batch_idx):
        return self.loss_of(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Truth(pl.Callback):
    """Each step's gradients, by name, and what the monitor said of them."""

    def __init__(self, monitor):
        self.monitor, self.grads, self.records = monitor, [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.grads.append({name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None})

    def on_train_batch_end(self, *_):
        self.records.append(self.monitor.latest)

    def check(self):
        assert self.grads
        for grads, record in zip(self.grads, self.records, strict=True):
            assert list(record.params) == list(grads)
            for name, grad in grads.items():
                assert_summarizes(record[name], grad)
            assert record.grad_norm == pytest.approx(statistics(*grads.values())["norm"], rel=1e-5)


def ones(steps, width=2):
    return DataLoader(torch.ones(steps, width))


def steps_of(folder, tag):
    return gl.read(folder)[tag][0].tolist()
