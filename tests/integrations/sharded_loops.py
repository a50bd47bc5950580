"""The job of loops.py under FSDP 1 and DeepSpeed: in a plain loop, and under both Trainers."""

import contextlib
import gc
import os

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import gradlight as gl
from tests.integrations import loops
from tests.training import harness
from tests.training.harness import Block

CPU = torch.device("cpu")


def under_fsdp(model, shard="FULL_SHARD", **options):
    if shard == "HYBRID_SHARD":
        options["device_mesh"] = init_device_mesh("cpu", (2, torch.distributed.get_world_size() // 2))
    options = {"use_orig_params": True, "auto_wrap_policy": ModuleWrapPolicy([Block])} | options
    return FullyShardedDataParallel(model, sharding_strategy=ShardingStrategy[shard], device_id=CPU, **options)


def whole_weights(model):
    """As each library's own documentation gathers them."""
    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(model):
            return {name: p.detach().clone() for name, p in model.named_parameters()}
    from deepspeed.utils import safe_get_full_fp32_param

    return {name: safe_get_full_fp32_param(p).clone() for name, p in model.module.named_parameters()}


def fsdp(job):
    setup, model = job.setup, under_fsdp(job.model, job.shard)
    (optimizer, scheduler), half = job.optimizers(), setup.precision == "16-mixed"
    scaler = ShardedGradScaler("cpu", 2.0**32, 2.0**-20, 2.0**20, growth_interval=3, enabled=half)
    with job.watch(model, optimizer, scaler=scaler) as run:
        for window in job.windows():
            for x, y, last in window:
                loops.name_batch(run, x, y)
                with model.no_sync() if job.shard == "SHARD_GRAD_OP" and not last else contextlib.nullcontext():
                    with torch.autocast("cpu", torch.float16, enabled=half):
                        loss = job.loss(model(x), y)
                    scaler.scale(loss / setup.accumulate).backward()
            if setup.clip:
                scaler.unscale_(optimizer)
                model.clip_grad_norm_(setup.clip_value)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
    return whole_weights(model), run


def zero_config(job, **zero):
    setup = job.setup
    config = {
        "train_micro_batch_size_per_gpu": harness.GLOBAL_BATCH // setup.replicas,
        "gradient_accumulation_steps": setup.accumulate,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": job.shard, "reduce_bucket_size": 100, "allgather_bucket_size": 100} | zero,
    }
    if job.shard == 3:  # every parameter is cut, and a group takes several buffers
        config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0, "sub_group_size": 50}
    return config | {"gradient_clipping": setup.clip_value or 0.0}


def under_zero(model, optimizer, config, **more):
    import deepspeed

    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, **more)[:2]


def deepspeed(job):
    inner, scheduler = job.optimizers()
    engine, optimizer = under_zero(job.model, inner, zero_config(job))
    with job.watch(engine, optimizer) as run:
        for window in job.windows():
            for x, y, last in window:
                loops.name_batch(run, x, y)
                engine.set_gradient_accumulation_boundary(last)
                engine.backward(job.loss(engine(x), y))
                engine.step()
            scheduler.step()
    return whole_weights(engine), run


def transformers_deepspeed(job):
    trainer, callback = loops.trainer_for(job, deepspeed=zero_config(job), per_device_train_batch_size=6, use_cpu=False)
    trainer.train()
    return whole_weights(trainer.model_wrapped), callback


def transformers_fsdp(job):
    job.model = under_fsdp(job.model, job.shard)  # accelerate itself wraps only on an accelerator
    trainer, callback = loops.trainer_for(job)
    trainer.accelerator.prepare_model = lambda model, **_: model
    trainer.accelerator.clip_grad_norm_ = lambda _, limit: job.model.clip_grad_norm_(limit)
    trainer.train()
    return whole_weights(job.model), callback


class Module(loops.Layers, pl.LightningModule):
    def __init__(self, job):
        super().__init__(job.net)
        self.job = job

    def training_step(self, batch, batch_idx):
        # Lightning and DeepSpeed each divide the loss by the accumulation.
        twice = isinstance(self.trainer.strategy, DeepSpeedStrategy)
        return self.job.loss(self(batch[0]), batch[1]) * (self.job.setup.accumulate if twice else 1)

    def configure_optimizers(self):
        optimizer, scheduler = self.job.optimizers()
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        if self.job.setup.clip and isinstance(self.trainer.strategy, FSDPStrategy):
            self.trainer.strategy.model.clip_grad_norm_(self.job.setup.clip_value)


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses a CPU for both strategies, though the libraries run there."""

    def _setup_model(self, model):
        return under_fsdp(model, self.sharding_strategy.name)


class DeepSpeedOnCPU(DeepSpeedStrategy):
    setup_environment, setup_distributed = DDPStrategy.setup_environment, DDPStrategy.setup_distributed

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        return under_zero(model, optimizer, self.config, lr_scheduler=lr_scheduler)


def _fit(job, strategy):
    setup, callbacks, options = job.setup, [], dict(job.options or {})
    if job.options is not None:
        callbacks = [gl.GradientGuard()] * options.pop("guard", False) + [gl.GradientMonitor(**options)]
    chosen = {"strategy": strategy, "max_epochs": setup.epochs, "accumulate_grad_batches": setup.accumulate}
    trainer = harness.trainer(job.folder, *callbacks, use_distributed_sampler=False, **chosen)
    trainer.fit(Module(job), torch.utils.data.DataLoader(job.batches(), batch_size=None))
    if callbacks:
        callbacks[-1].incidents = getattr(callbacks[0], "incidents", [])
    return whole_weights(strategy.model), callbacks[-1] if callbacks else None


def lightning_fsdp(job):
    return _fit(job, FSDPOnCPU(sharding_strategy=job.shard))


def lightning_deepspeed(job):
    config = zero_config(job)
    del config["gradient_accumulation_steps"]  # Lightning sets it
    return _fit(job, DeepSpeedOnCPU(config=config))


def prepare_deepspeed():
    """Its all-reduce over shared memory would be compiled on first use, and gloo's does as well."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it where the CPU lacks it
    deepspeed.init_distributed("gloo")
    gc.freeze()  # it collects garbage many times as it starts
