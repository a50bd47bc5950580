"""A model in which a fault can be planted. The batch's last feature switches it on, sample by sample."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader

import gradlight as gl

WIDTH, BATCH, BATCHES, BAD_STEP, BAD_SAMPLE = 6, 8, 10, 7, 7


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None  # the wrong backward


def masked_attention(x, on):
    mask = (torch.arange(WIDTH) == 0) | on.bool()
    scores = x.masked_fill(mask, float("-inf"))
    return x + scores.softmax(-1)  # the fully masked row


FAULTS = {
    "none": lambda x, on: x,
    "sqrt": lambda x, on: x + ((x.square() + 1) * (1 - on)).sqrt(),
    "log": lambda x, on: x + (x.sigmoid() * (1 - on)).log(),
    "exp": lambda x, on: x + (x.tanh() + 1000 * on).exp(),
    "softmax": masked_attention,
    "inf backward": lambda x, on: WrongBackward.apply(WrongBackward.apply(x, 1 + 1e30 * on), 1 + 1e30 * on),
    "large backward": lambda x, on: WrongBackward.apply(x, 1 + 1e4 * on),
}


class Layer(nn.Module):
    def __init__(self, fault="none", norm=False):
        super().__init__()
        self.linear, self.drop, self.fault = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2), fault
        self.norm = nn.BatchNorm1d(WIDTH) if norm else nn.Identity()
        self.seen = gl.State(total=torch.zeros(()))

    def forward(self, pair):
        x, on = pair
        x = self.norm(self.drop(self.linear(x)))
        self.seen.total = self.seen.total + x.sum()
        x = masked_attention(x, on * 0)  # a deliberate -inf that does no harm
        return FAULTS.get(self.fault, FAULTS["none"])(x, on), on


class Faulty(gl.PipelineModule):
    def __init__(self, fault, optimizer=None, norm=False):
        torch.manual_seed(0)
        super().__init__()
        self.fault, self.norm, self.options = fault, norm, optimizer or {}

    def layers(self):
        plain = partial(Layer, norm=self.norm)
        return {"a": plain, "b": plain, "c": partial(Layer, self.fault), "d": plain}

    def split_batch(self, batch):
        return (batch[0], batch[1].float()), batch[2]

    def loss(self, outputs, targets):
        return (outputs[0] - targets).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3, **self.options)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}]


def batches(fault, replica=0, replicas=1, bad=(BAD_STEP,), count=BATCHES):
    random, made = torch.Generator().manual_seed(2), []
    for step in range(count):
        x, y = torch.randn(2, BATCH, WIDTH, generator=random)
        on = torch.zeros(BATCH, 1, dtype=torch.int64)
        if step in bad:
            on[BAD_SAMPLE] = 1
            x[BAD_SAMPLE] *= {"nan sample": float("nan"), "scaled batch": 1000}.get(fault, 1)
        made.append(tuple(part[replica::replicas] for part in (x, on, y)))
    return DataLoader(made, batch_size=None)
