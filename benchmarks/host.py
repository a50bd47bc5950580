"""The host time that watching adds to a step, which is what a GPU user pays.

The model's tensors are so small that its step is all Python and dispatch, as a step is when a GPU does the arithmetic.
"""

import itertools
import tempfile
import time

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

import gradlight as gl
from benchmarks.peers import GradNorm, Watch, offline_wandb
from benchmarks.timing import DEVICE, report
from benchmarks.turns import QUIET, take_turns

WARM, NEVER = 60, 10**6  # the early check-ups, which come close together, are over after the warm-up


class Model(pl.LightningModule):
    def __init__(self, blocks, shape):
        super().__init__()
        self.blocks, self.shape = nn.Sequential(*blocks), shape

    def training_step(self, batch):
        x = torch.randn(self.shape, device=self.device)
        return nn.functional.mse_loss(self.blocks(x), x.roll(1, -1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def tiny_parameters():
    return Model((nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True) for _ in range(24)), (2, 4, 8))


def stock_transformer():
    return Model((nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(4)), (16, 64, 64))


def monitor(every, histogram_every=0):
    return gl.GradientMonitor(taps="blocks.*", every_n_steps=every, histogram_every_n_steps=histogram_every)


def compare(title, folder, make_model, variants, steps):
    def loop(name):
        def fit(turn):
            logger = TensorBoardLogger(folder, name)
            options = {"max_steps": WARM + steps + 1, "log_every_n_steps": 1, "accelerator": DEVICE.type, **QUIET}
            trainer = pl.Trainer(devices=1, callbacks=[turn, *variants[name]], logger=logger, **options)
            trainer.fit(make_model(), itertools.repeat(0))

        return fit

    report(
        title, take_turns({name: loop(name) for name in variants}, WARM, block=10, clock=time.process_time, length=10)
    )


def main(folder):
    torch.set_num_threads(1)
    tiny, stock = "288 tiny parameters and 24 taps", "a small stock transformer"
    variants = {"no callback": [], "not sampled": [monitor(NEVER)], "sampled": [monitor(1)]}
    variants |= {"with histograms": [monitor(1, 1)], "the guard": [gl.GradientGuard()], "no callback, again": []}
    compare(f"CPU time of a step with {tiny}", folder, tiny_parameters, variants, 200)
    variants = {"no callback": [], "sampled": [monitor(1)], "grad_norm + log_dict": [GradNorm()]}
    compare(f"CPU time of a step of {stock}", folder, stock_transformer, variants, 200)
    variants = {"no callback": [], "grad_norm + log_dict": [GradNorm()]}
    if run := offline_wandb(folder):
        variants["wandb.watch"] = [Watch(run)]
    compare(f"The peers, with {tiny}", folder, tiny_parameters, variants, 50)
    if run:
        run.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
