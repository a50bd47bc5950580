"""One training job under each framework, as its user would write it.

Each loop takes a `Job` and returns the whole final weights, and what watched it.
"""

import contextlib
import dataclasses
import gc
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import gradlight as gl
from tests.training.harness import Net, Setup, loader, weights


class Layers(nn.Module):
    """The layers of a `Net` under the same names, in a module that is not Lightning's."""

    def __init__(self, net):
        super().__init__()
        for name, child in net.named_children():
            self.add_module(name, child)

    def forward(self, x):
        return self.head(self.blocks.get_submodule("1")(self.blocks.get_submodule("0")(self.first(x))))


def squared_error(outputs, targets):
    return (gl.tap(outputs, "out") - targets).square().mean()


@dataclasses.dataclass
class Job:
    setup: Setup
    folder: Path
    options: dict | None = None  # gl.watch's, or None to train without gradlight
    loss: Callable = squared_error
    edit: Callable = lambda batches: batches
    decay: float = 0.9  # of the learning rate, at each update
    shard: object = None  # FSDP's sharding strategy, or ZeRO's stage

    def __post_init__(self):
        self.net = Net(self.setup)
        self.net.configure_model()
        self.model = Layers(self.net)
        self._made = self.net.configure_optimizers()  # it groups by shapes, which FSDP would flatten
        self._made["lr_scheduler"]["scheduler"].gamma = self.decay

    def optimizers(self):
        return self._made["optimizer"], self._made["lr_scheduler"]["scheduler"]

    def batches(self):
        return self.edit(list(loader(self.setup)))

    def windows(self):
        """For each update, its (x, y, whether this batch is the last)."""
        batches, size = self.batches(), self.setup.accumulate
        windows = [batches[at : at + size] for at in range(0, len(batches), size)] * self.setup.epochs
        return [[(*batch, batch is window[-1]) for batch in window] for window in windows]

    def watch(self, model, optimizer, **more):
        if self.options is None:
            return contextlib.nullcontext()
        return gl.watch(model, optimizer, self.folder, every_n_steps=1, **self.options, **more)


def name_batch(run, *batch):
    if run:
        run.batch(batch)


def fabric(job):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import MixedPrecision

    setup, chosen = job.setup, {"precision": job.setup.precision}
    if setup.precision == "16-mixed":  # on a CPU, Fabric would turn that into bf16
        chosen = {"plugins": MixedPrecision("16-mixed", "cpu", setup.scaler())}
    runner = Fabric(accelerator="cpu", devices=setup.replicas, **chosen)
    runner.launch()
    inner, scheduler = job.optimizers()
    model, optimizer = runner.setup(job.model, inner)
    with job.watch(model, optimizer) as run:
        for window in job.windows():
            for x, y, last in window:
                name_batch(run, x, y)
                with runner.no_backward_sync(model, enabled=not last):
                    runner.backward(job.loss(model(x), y) / setup.accumulate)
            if setup.clip:
                runner.clip_gradients(model, optimizer, max_norm=setup.clip_value, error_if_nonfinite=False)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return weights(job.model), run


def fresh_accelerate():
    """accelerate keeps its settings for the life of a process."""
    from accelerate.state import AcceleratorState, GradientState

    gc.freeze()  # these libraries collect garbage often, and would go through all that is imported each time
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextlib.contextmanager
def leaving_no_trace():
    yield
    fresh_accelerate()
    gc.unfreeze()


def _with_scaler(accelerator, setup):
    """accelerate makes none on a CPU."""
    if setup.precision == "16-mixed":
        accelerator.state._mixed_precision, accelerator.native_amp, accelerator.scaler = "fp16", True, setup.scaler()


def accelerate(job):
    from accelerate import Accelerator

    fresh_accelerate()
    setup, (inner, scheduler) = job.setup, job.optimizers()
    half = "bf16" if setup.precision == "bf16-mixed" else "no"
    accelerator = Accelerator(cpu=True, mixed_precision=half, gradient_accumulation_steps=setup.accumulate)
    _with_scaler(accelerator, setup)
    model, optimizer = accelerator.prepare(job.model, inner)
    with job.watch(model, optimizer) as run:
        for window in job.windows():
            accelerator.step = setup.accumulate - len(window)  # a prepared loader would end a short window
            for x, y, last in window:
                name_batch(run, x, y)
                with accelerator.accumulate(model):
                    accelerator.backward(job.loss(model(x), y))
                    if last and setup.clip:
                        accelerator.clip_grad_norm_(model.parameters(), setup.clip_value)
                    optimizer.step()
                    optimizer.zero_grad()
            scheduler.step()
    return weights(job.model), run


def arguments(folder, **options):
    from transformers import TrainingArguments

    fresh_accelerate()
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return TrainingArguments(str(folder), **quiet | options)


def trainer_for(job, **options):
    from transformers import Trainer, TrainerCallback

    setup, (optimizer, scheduler) = job.setup, job.optimizers()

    class OwnBatches(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader([{"x": x, "labels": y} for x, y in job.batches()], batch_size=None)

        def create_optimizer(self, model=None):  # under DeepSpeed, one that is passed in is dropped
            self.optimizer = optimizer
            return optimizer

        def create_scheduler(self, *_, **__):
            self.lr_scheduler = self.lr_scheduler or torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
            return self.lr_scheduler

    class Decay(TrainerCallback):  # the Trainer would hold a scheduler back after an overflow, unlike the oracle
        def on_step_end(self, *_, **__):
            scheduler.step()

    watching = [] if job.options is None else [gl.TransformersCallback(logdir=job.folder, **job.options)]
    chosen = {"num_train_epochs": setup.epochs, "gradient_accumulation_steps": setup.accumulate, "logging_steps": 1}
    chosen |= {"max_grad_norm": setup.clip_value or 0, "bf16": setup.precision == "bf16-mixed"}
    trainer = OwnBatches(
        job.model,
        arguments(
            job.folder, ddp_find_unused_parameters=False, average_tokens_across_devices=False, **chosen | options
        ),
        compute_loss_func=lambda outputs, y, num_items_in_batch: job.loss(outputs, y) / setup.accumulate,
        callbacks=[*watching, Decay()],
    )
    _with_scaler(trainer.accelerator, setup)
    return trainer, next(iter(watching), None)


def transformers(job):
    trainer, callback = trainer_for(job)
    trainer.train()
    return weights(job.model), callback
