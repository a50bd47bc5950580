"""Other ways to watch gradients."""

import importlib
import os

import lightning.pytorch as pl
from lightning.pytorch.utilities import grad_norm


def peer(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        print(f"({name} is not installed, so it is left out; `make bench` installs it)")
        return None


def offline_wandb(folder):
    os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false", WANDB_CONSOLE="off")
    wandb = peer("wandb")
    return wandb and wandb.init(dir=folder)


class GradNorm(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log_dict(grad_norm(module, 2))


class Watch(pl.Callback):
    def __init__(self, run):
        self.run = run

    def on_train_start(self, trainer, module):
        self.run.watch(module, log="gradients", log_freq=1)

    def on_train_batch_end(self, *_):
        self.run.log({})
