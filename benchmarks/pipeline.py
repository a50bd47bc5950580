"""A two-stage 1F1B step of the default model. Both sides run under a Trainer, and include the update."""

import itertools

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import gradlight as gl
from benchmarks.timing import now, on_two_ranks, report
from benchmarks.turns import QUIET
from gradlight.recipes.language_model import LanguageModel

MICROBATCHES, WARM, STEPS, ROUNDS = 4, 2, 6, 15


class Untied(LanguageModel):
    tied = ()  # torch's pipeline cannot tie weights across stages


class WithTorch(pl.LightningModule):
    def __init__(self, rank):
        super().__init__()
        self.automatic_optimization, self.rank, whole = False, rank, Untied()
        factories = list(whole.layers().values())
        self.part = nn.Sequential(*(make() for make in (factories[3:] if rank else factories[:3])))
        self.loss = whole.loss

    def on_train_start(self):
        self.schedule = Schedule1F1B(PipelineStage(self.part, self.rank, 2, self.device), MICROBATCHES, self.loss)

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.schedule.step(target=batch[:, 1:]) if self.rank else self.schedule.step(batch[:, :-1].contiguous())
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Clock(pl.Callback):
    def __init__(self):
        self.starts = []

    def on_train_batch_start(self, *_):
        self.starts.append(now())


def step_seconds(model, **options):
    batch, clock = torch.randint(256, (32, 129), generator=torch.Generator().manual_seed(0)), Clock()
    trainer = pl.Trainer(
        max_steps=WARM + STEPS + 1, logger=False, limit_val_batches=0, callbacks=[clock], **QUIET, **options
    )
    trainer.fit(model, itertools.repeat(batch))
    return np.median(np.diff(clock.starts[WARM:]))


def main(rank, device):
    times = {"torch.distributed.pipelining": [], "gradlight": []}
    for _ in range(ROUNDS):
        times["torch.distributed.pipelining"].append(
            step_seconds(WithTorch(rank), strategy=SingleDeviceStrategy(device), accelerator=device.type)
        )
        strategy = gl.GridStrategy(2, MICROBATCHES, balance=[3, 4])
        times["gradlight"].append(step_seconds(Untied(), strategy=strategy, accelerator=device.type, devices=2))
    if rank == 0:
        report(f"A two-stage 1F1B step with {MICROBATCHES} micro-batches, on {dist.get_backend()}", times)


if __name__ == "__main__":
    on_two_ranks(main)
