"""The host time that watching adds to a step, which is what a GPU user pays.

The model's tensors are so small that its step is all Python and dispatch, as a step is when a GPU does the arithmetic.
"""

import itertools
import statistics
import sys
import tempfile
import threading
import time

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

import gradlight as gl
from benchmarks.peers import GradNorm, Watch, offline_wandb
from benchmarks.timing import DEVICE, load_kernels, report
from benchmarks.turns import QUIET, take_turns
from gradlight.events.text import table

WARM, NEVER = 60, 10**6  # the early check-ups, which come close together, are over after the warm-up
TURN = 4  # steps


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


def fit(folder, name, make_model, callbacks, steps):
    options = {"max_steps": steps, "log_every_n_steps": 1, "accelerator": DEVICE.type, **QUIET}
    trainer = pl.Trainer(devices=1, callbacks=callbacks, logger=TensorBoardLogger(folder, name), **options)
    trainer.fit(make_model(), itertools.repeat(0))


def compare(title, folder, make_model, variants, steps):
    """Turns are short, so that drift cancels. The first step of each refills the caches, and is dropped."""
    loops = {
        name: lambda turn, name=name: fit(folder, name, make_model, [turn, *variants[name]()], WARM + steps + 1)
        for name in variants
    }
    times = take_turns(loops, WARM, block=1, clock=time.process_time, length=TURN)
    report(title, {name: seconds.reshape(-1, TURN)[:, 1:].mean(1) for name, seconds in times.items()})


class Calls(pl.Callback):
    """Counts the calls of Python functions in each step, on all threads."""

    def __init__(self):
        self.counts, self._count = [], 0

    def note(self, frame, event, argument):
        self._count += event == "call"

    def on_train_batch_start(self, trainer, *_):
        self.counts.append(self._count)
        self._count = 0
        sys.setprofile(self.note if WARM < trainer.global_step < WARM + 12 else None)


def count_calls(folder, variants):
    counts = {}
    for name, callbacks in variants.items():
        threading.setprofile((calls := Calls()).note)
        fit(folder, name, tiny_parameters, [calls, *callbacks()], WARM + 13)
        threading.setprofile(None)
        counts[name] = statistics.median(calls.counts[-11:])
    rows = [[name, f"{count:.0f}", f"{count - counts['no callback']:.0f}"] for name, count in counts.items()]
    print(f"\nPython calls in a step\n{table(['variant', 'calls', 'added'], rows)}", flush=True)


def main(folder):
    torch.set_num_threads(1)
    load_kernels()
    tiny, stock = "288 tiny parameters and 24 taps", "a small stock transformer"
    ours = {"no callback": list, "not sampled": lambda: [monitor(NEVER)], "sampled": lambda: [monitor(1)]}
    ours |= {"with histograms": lambda: [monitor(1, 1)], "the guard": lambda: [gl.GradientGuard()]}
    compare(f"CPU time of a step with {tiny}", folder, tiny_parameters, ours | {"no callback, again": list}, 320)
    variants = {"no callback": list, "sampled": ours["sampled"], "grad_norm + log_dict": lambda: [GradNorm()]}
    compare(f"CPU time of a step of {stock}", folder, stock_transformer, variants | {"no callback, again": list}, 200)
    count_calls(folder, ours)
    variants = {"no callback": list, "grad_norm + log_dict": lambda: [GradNorm()]}
    if run := offline_wandb(folder):
        variants["wandb.watch"] = lambda: [Watch(run)]
    compare(f"The peers, with {tiny}", folder, tiny_parameters, variants, 40)
    if run:
        run.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
