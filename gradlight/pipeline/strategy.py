"""`GridStrategy`: pipeline stages by DDP replicas."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradlight.comm.grid import Grid, check_grid
from gradlight.comm.scope import Scope
from gradlight.comm.stage import SCHEDULES
from gradlight.engine._compat import share_overflow
from gradlight.engine.host_group import gloo_group
from gradlight.integrations.kinds import is_a
from gradlight.integrations.lightning._compat import (
    accumulating,
    batch_index,
    forks,
    module_versions,
    use_ddp_group,
    versioned,
)
from gradlight.integrations.lightning.units import scaler_of, true_units
from gradlight.model.patching import replaced
from gradlight.pipeline.checkpoints import OptimizerShare, check_same_groups, merged_state_dict
from gradlight.pipeline.layers import Layers
from gradlight.pipeline.module import PipelineModule
from gradlight.pipeline.partition import check_partition
from gradlight.pipeline.rank_local_ddp import RankLocalDDP
from gradlight.pipeline.runner import Runner

BARRIER_SECONDS = 2 * 3600


class GridStrategy(RankLocalDDP):
    """A `DDPStrategy` that can split a `PipelineModule`, and under which any module can send and receive.

    It opens a scope over the stage's replicas for each step, and joins the loss to it. It keeps apart, clips, saves
    and resumes the modules that `gl.rank_local` marks.

    Ranks are numbered as `stage * replicas + replica`. DDP's all-reduce could block a gradient that a peer waits for,
    so in a step that sends it is put off until backward has passed the scope's operations. Checkpointing must then be
    non-reentrant, and an unused parameter gets zeros unless you set `find_unused_parameters`. GPU tensors travel
    through the host until the ranks have agreed on a communicator, which they consider after the first step and every
    100 steps.

    Args:
        stages: how many ranks share one copy of the model. Replicas = ranks / stages.
        microbatches: how many parts each batch is cut into.
        schedule: `1f1b`, or `gpipe`, which keeps every micro-batch's activations at once.
        balance: how many layers each stage takes. By default the stages' parameter counts are evened out.
        timeout: how long a rank waits for another, in seconds or as a timedelta. At Lightning's barriers, as after
            `setup` and after saving, it waits for at least two hours.
        **kwargs: for `DDPStrategy`.
    """

    def __init__(
        self,
        stages: int = 1,
        microbatches: int = 1,
        schedule: str = "1f1b",
        *,
        balance: Sequence[int] | None = None,
        timeout: float | timedelta = 300,
        **kwargs: Any,
    ) -> None:
        for option, value in (("stages", stages), ("microbatches", microbatches)):
            if type(value) is not int or value < 1:
                raise ValueError(f"{option} must be a positive integer, but got {value!r}.")
        if schedule not in SCHEDULES:
            raise ValueError(f"schedule must be one of {', '.join(SCHEDULES)}, but got {schedule!r}.")
        self.stages, self.microbatches, self.schedule = stages, microbatches, schedule
        self._balance = None if balance is None else list(balance)
        if self._pipelined and kwargs.get("static_graph"):
            raise ValueError("static_graph=True does not work with stages or micro-batches. Leave it out.")
        super().__init__(timeout, **kwargs)
        self._runner: Runner | None = None
        self._split: Layers | None = None  # set when this rank holds only some of the layers
        self._shares: list[OptimizerShare] = []

    @property
    def _pipelined(self) -> bool:
        return self.stages > 1 or self.microbatches > 1

    @property
    def replicas(self) -> int:
        return self.world_size // self.stages

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.replicas, "rank": self.global_rank % self.replicas}

    # Refusals come before any process starts: when the Trainer is made, and when it asks for the launcher.

    def set_world_ranks(self) -> None:
        super().set_world_ranks()
        check_grid(self.stages, self.world_size)

    @property
    def launcher(self) -> Any:
        if self.lightning_module is not None:
            check_module(self, self.lightning_module)
        return super().launcher

    # Setting up

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if self._grid is None:
            self._patient_group = gloo_group(timedelta(seconds=max(self._seconds, BARRIER_SECONDS)))
            self._grid = Grid(self.stages, self._seconds)
        if self.stages > 1:
            use_ddp_group(self, self._grid.ddp_group)

    def _adopt(self, module: PipelineModule) -> None:
        """Called by the module's `configure_model`."""
        assert self._grid is not None
        layers = module._build(self._grid.stage, self.stages, self._balance)
        self._split = layers if self.stages > 1 else None
        loose = [name for name, p in module.named_parameters() if p.requires_grad and not layers.layer_of(name)]
        if self._split and loose:
            raise ValueError(f"parameter {loose[0]!r} is in none of the layers, so no stage owns it. Move it into one.")
        if self._pipelined:
            module._runner = self._runner = Runner(
                module,
                module._own_layers,
                lambda: layers.shared(module),
                self._grid,
                self.schedule,
                self.microbatches,
                self._open_scope,
            )

    def _borrowed(self) -> frozenset[Tensor]:
        return self._runner.borrowed if self._runner else frozenset()

    def setup(self, trainer: pl.Trainer) -> None:
        module, grid = self.lightning_module, self._grid
        assert module is not None and grid is not None and self.accelerator is not None
        if self._pipelined and self._runner is None:
            raise ValueError(f"{type(module).__name__}.configure_model must call super().configure_model().")
        if self.stages > 1 and self._local_state():
            raise ValueError("gl.rank_local does not work with pipeline stages. Use one stage.")
        if self._runner is None or self.stages == 1:
            super().setup(trainer)
            return
        if trainer.state.fn == TrainerFn.FITTING:
            super().setup(trainer)
        else:  # DDPStrategy would copy rank 0's weights over every other stage's
            self.accelerator.setup(trainer)
            self.precision_plugin.convert_module(module)
            self.model_to_device()
            self.setup_precision_plugin()
            for tensor in (*module.parameters(), *module.buffers()):
                dist.broadcast(tensor.detach(), group=grid.ddp_group, group_src=0)
        self._runner.copy_tied_weights()
        self._patches.enter_context(replaced(self.precision_plugin, "clip_grad_by_norm", self._runner.clip_by_norm))
        for part in module.modules():  # by default these would wait for the other stages
            if is_a(part, "SyncBatchNorm", "Metric") and part.process_group is None:
                self._patches.enter_context(replaced(part, "process_group", grid.ddp_group))
        if scaler := scaler_of(trainer):
            self._patches.enter_context(share_overflow(scaler, self.root_device, grid.pipeline_group))

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        module = self.lightning_module
        if self._split is None or not isinstance(module, PipelineModule):
            super().setup_optimizers(trainer)
            return
        # configure_optimizers sees the whole model, so its groups and their order are one process's.
        with self._split.with_all_stages(module, module.layers()):
            super().setup_optimizers(trainer)
            assert self._grid is not None
            check_same_groups(self._grid, module, self.optimizers)
        if any(isinstance(optimizer, LBFGS) for optimizer in self.optimizers):
            raise ValueError("LBFGS needs all parameters on one rank, so it cannot train a model in stages.")
        self._shares = [OptimizerShare(optimizer) for optimizer in self.optimizers]

    def teardown(self) -> None:
        module = self.lightning_module
        if self._split and module is not None and forks(self) and not module.trainer.interrupted:
            # Lightning is about to hand rank 0's state_dict to the process that called fit, and this one ends.
            merged = self.lightning_module_state_dict()
            vars(module)["state_dict"] = lambda: merged
        super().teardown()

    # A training step

    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        module = self.lightning_module
        assert module is not None
        if self._runner and batch_index(module.trainer) % module.trainer.accumulate_grad_batches == 0:
            self.optimizers[0].zero_grad()  # Lightning's own comes after most micro-batches' backward
        with true_units(module.trainer, self.replicas):
            return super().training_step(*args, **kwargs)

    def _joined(self, scope: Scope, output: STEP_OUTPUT) -> STEP_OUTPUT:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self._runner and loss is not self._runner.result:
            raise ValueError(
                "with stages or micro-batches, training_step must return the loss of super().training_step() "
                "unchanged, because most of its backward has already run. Put other terms in loss()."
            )
        return super()._joined(scope, output)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        if self._runner is None:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        assert self.lightning_module is not None
        self._runner.before_backward()
        loss = super().backward(closure_loss, optimizer, *args, **kwargs)
        if not accumulating(self.lightning_module.trainer):
            self._runner.sum_tied_gradients()
        return loss

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """Over the stage's replicas, so that `sync_dist=True` works in code that only one stage runs.

        Lightning's own begins with a barrier, which on NCCL makes the host wait for the device.
        """
        if not isinstance(tensor, Tensor) or not dist.is_initialized():
            return tensor
        group = group or (self._grid and self._grid.ddp_group)
        mean = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
        if mean or reduce_op is None:  # gloo cannot average
            reduce_op = dist.ReduceOp.SUM
        elif isinstance(reduce_op, str):
            reduce_op = getattr(dist.ReduceOp, reduce_op.upper())
        dist.all_reduce(tensor, reduce_op, group)
        return tensor.copy_(tensor / dist.get_world_size(group)) if mean else tensor

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """Here the others wait while rank 0 sets its data up or saves, which may take far longer than a step may.

        Over gloo, a rank that has died still ends the wait at once.
        """
        if self._patient_group is None or not dist.is_initialized():
            super().barrier(*args, **kwargs)
        else:
            dist.all_reduce(torch.zeros((), device="cpu"), group=self._patient_group)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self.reduce(torch.tensor(int(decision), device=self.root_device), dist.group.WORLD, "sum")
        return bool(votes == self.world_size if all else votes)

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        own = super().lightning_module_state_dict()
        return merged_state_dict(self._grid, own) if self._split and self._grid else own

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._shares and self._grid:
            return self._shares[self.optimizers.index(optimizer)].gathered(self._grid)
        return super().optimizer_state(optimizer)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if split := self._split:
            saved = checkpoint["state_dict"]
            own = ((key, value) for key, value in saved.items() if split.layer_of(key) in (None, *split.held))
            checkpoint = {"state_dict": versioned(own, module_versions(saved))}
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._shares:
            saved = zip(self._shares, checkpoint["optimizer_states"], strict=True)
            checkpoint = {"optimizer_states": [share.own_part(state) for share, state in saved]}
        super().load_optimizer_state_dict(checkpoint)


def check_module(strategy: GridStrategy, module: pl.LightningModule) -> None:
    if not strategy._pipelined:
        return
    name = type(module).__name__
    if not isinstance(module, PipelineModule):
        raise ValueError(f"stages and micro-batches need a gl.PipelineModule, and {name} is not one.")
    if not module.automatic_optimization:
        raise ValueError(f"stages and micro-batches need automatic optimization, which {name} turns off.")
    check_partition(len(module.layers()), strategy.stages, strategy._balance)
