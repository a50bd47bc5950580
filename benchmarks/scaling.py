"""Extra memory while summarizing, and how time and memory grow at ten times the layers, values and steps."""

import itertools
import re
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

import gradlight as gl
from benchmarks.timing import interleaved, load_kernels, report
from benchmarks.turns import QUIET


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def extra_memory(tensor):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak; Linux only
    before = megabytes("VmRSS")
    gl.summarize(tensor, histogram=True)
    return megabytes("VmHWM") - before


class Stack(pl.LightningModule):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.starts, self.resident = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))), [], []

    def training_step(self, batch, batch_idx):
        if batch_idx % 10 == 0:
            self.starts.append(time.perf_counter())
            self.resident.append(megabytes("VmRSS"))
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-5)


def fit(layers, steps, watched=True):
    model = Stack(layers)
    callbacks = [gl.GradientMonitor(taps="layers.*", signals=["updates"]), gl.GradientGuard()] if watched else []
    with tempfile.TemporaryDirectory() as folder:
        options = {"logger": TensorBoardLogger(folder), "log_every_n_steps": 1, "accelerator": "cpu", **QUIET}
        pl.Trainer(max_steps=steps, callbacks=callbacks, **options).fit(model, itertools.repeat(torch.ones(2, 4)))
    return np.diff(model.starts) / 10, model.resident


def main():
    gl.summarize(torch.ones(9, 9)[:, ::2], histogram=True)
    large = torch.randn(20_000, 12_500)
    print(
        f"\nExtra memory, 250M values: {extra_memory(large):.1f} MB, or {extra_memory(large[:, ::2]):.1f} MB with gaps"
    )
    report(
        "Ten times the values",
        interleaved({"25M": lambda: gl.summarize(large[:2000]), "250M": lambda: gl.summarize(large)}),
    )
    for title, watched in (("a plain step", False), ("a watched step", True)):
        rounds = [{n: np.median(fit(n, 41, watched)[0][1:]) for n in (100, 1000)} for _ in range(7)]
        report(f"Ten times the layers, {title}", {f"{n} layers": [each[n] for each in rounds] for n in (100, 1000)})
    seconds, resident = fit(4, 20_001)
    report(
        "Ten times the steps, a watched step", {"near step 2,000": seconds[150:200], "near step 20,000": seconds[-50:]}
    )
    print(f"resident memory grew by {resident[-1] - resident[200]:.1f} MB between those")


if __name__ == "__main__":
    load_kernels()
    main()
