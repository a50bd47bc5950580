"""A small model, and Trainers for it in any configuration."""

import dataclasses
import math
from functools import partial

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gradlight as gl

WIDTH, SAMPLES, GLOBAL_BATCH = 8, 54, 12  # four full batches and a short one


@dataclasses.dataclass(frozen=True)
class Setup:
    precision: str = "32-true"
    optimizer: str = "sgd"  # or adam, fused, lbfgs
    accumulate: int = 1
    clip: str | None = None
    checkpoint: str | None = None
    compile: str | None = None
    none_at: int | None = None  # the batch for which training_step returns None
    spare: bool = False  # a parameter that is never used
    replicas: int = 1
    bucket_view: bool = False
    stages: int = 1
    microbatches: int = 1
    schedule: str = "1f1b"
    epochs: int = 2

    def __str__(self):
        changed = [
            f"{f.name}={getattr(self, f.name)}" for f in dataclasses.fields(self) if getattr(self, f.name) != f.default
        ]
        return ",".join(changed) or "plain"

    @property
    def clip_value(self):
        return {None: None, "norm": 0.2, "value": 0.01}[self.clip]

    def scaler(self):
        """It overflows at first, and again after it has grown."""
        enabled = self.precision == "16-mixed"
        return torch.amp.GradScaler("cpu", 2.0**32, 2.0**20, 2.0**-20, growth_interval=3, enabled=enabled)


def linear():
    return nn.Linear(WIDTH, WIDTH, dtype=torch.float32)  # the same values at every precision


class Block(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.kind = setup.checkpoint
        self.body = nn.Sequential(linear(), nn.ELU(inplace=True), linear())
        if setup.spare:
            self.spare = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x + (checkpoint(self.body, x, use_reentrant=self.kind == "reentrant") if self.kind else self.body(x))


class Net(gl.PipelineModule):
    tied = (("first.weight", "head.weight"),)

    def __init__(self, setup=Setup()):
        torch.manual_seed(0)
        super().__init__()
        self.options = setup

    def layers(self):
        block = partial(Block, self.options)
        return {"first": linear, "blocks.0": block, "blocks.1": block, "head": linear}

    def loss(self, outputs, targets):
        return (gl.tap(outputs, "out") - targets).square().mean()

    def training_step(self, batch, batch_idx):
        return None if batch_idx == self.options.none_at else super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        by_name = sorted(self.named_parameters())  # not the model's order, which a checkpoint must not assume
        groups = [
            {"params": [p for _, p in by_name if p.ndim == 2]},
            {"params": [p for _, p in by_name if p.ndim < 2], "lr": 0.02},
        ]
        if self.options.optimizer == "lbfgs":
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3, history_size=2)
        if self.options.optimizer == "sgd":
            optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.01, nesterov=True, foreach=True)
        else:
            optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3, fused=self.options.optimizer == "fused")
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def dataset():
    random = torch.Generator().manual_seed(1)
    return TensorDataset(*torch.randn(2, SAMPLES, 3, WIDTH, generator=random))


def loader(setup=Setup()):
    """It brings its own sampler, because the one that Lightning adds would shuffle."""
    sampler = None
    if torch.distributed.is_initialized():
        replica = torch.distributed.get_rank() % setup.replicas
        sampler = torch.utils.data.DistributedSampler(dataset(), setup.replicas, replica, shuffle=False)
    return DataLoader(dataset(), GLOBAL_BATCH // setup.replicas, sampler=sampler)


def trainer(folder, *callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1,
        "logger": TensorBoardLogger(folder, "", "", default_hp_metric=False) if folder else False,
        "log_every_n_steps": 1,
        "max_epochs": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(callbacks=list(callbacks), **defaults | options)


def trainer_for(setup, folder, *callbacks, **options):
    chosen = {"precision": setup.precision}
    if setup.precision == "16-mixed":  # on a CPU, Lightning would turn that into bf16
        chosen = {"plugins": [MixedPrecision("16-mixed", "cpu", setup.scaler())]}
    ddp = {"gradient_as_bucket_view": setup.bucket_view, "find_unused_parameters": setup.spare}
    if setup.stages * setup.microbatches > 1:
        chosen["strategy"] = gl.GridStrategy(setup.stages, setup.microbatches, setup.schedule, timeout=60, **ddp)
    elif setup.replicas > 1:
        chosen["strategy"] = DDPStrategy(**ddp)
    chosen |= {"accumulate_grad_batches": setup.accumulate, "max_epochs": setup.epochs}
    chosen |= {"gradient_clip_val": setup.clip_value, "gradient_clip_algorithm": setup.clip}
    return trainer(folder, *callbacks, **chosen | options)


def weights(model):
    return {name.replace("_orig_mod.", ""): value.clone() for name, value in model.state_dict().items()}


def steps_in(setup):
    return math.ceil(math.ceil(SAMPLES / GLOBAL_BATCH) / setup.accumulate) * setup.epochs
