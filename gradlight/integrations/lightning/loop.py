"""The facts of a Trainer's run."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from torch.optim import Optimizer

from gradlight.engine._compat import ignored_by_ddp, step_hook_count
from gradlight.engine.host_group import gloo_group
from gradlight.engine.layout import Layout
from gradlight.engine.loop import Loop
from gradlight.errors import FindingStop
from gradlight.integrations.kinds import Unsupported, is_a
from gradlight.integrations.lightning import destination
from gradlight.integrations.lightning._compat import collective_timeout, logger_step, overrule_minimum_length
from gradlight.integrations.lightning.units import scaler_of
from gradlight.integrations.sharding import layout_in_pieces
from gradlight.integrations.sharding.zero import ZeroPieces

# The hooks that run after a callback's `on_before_optimizer_step`, and before the update.
_LATE_HOOKS = ("on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients", "clip_grad_by_norm")
_NO_EDITS = ("lightning.", "pytorch_lightning.", "gradlight.")


def layout_of(trainer: pl.Trainer, user: str) -> Layout:
    strategy: Any = trainer.strategy
    if is_a(strategy, "FSDPStrategy", "DeepSpeedStrategy") and (layout := layout_in_pieces(strategy.model)):
        return layout
    if is_a(strategy, "ModelParallelStrategy"):
        replicas, shards = strategy.device_mesh.shape
        return Layout(trainer.global_rank, replicas=replicas, shards=shards, sharded=True)
    own = ignored_by_ddp(trainer.lightning_module)
    if is_a(strategy, "GridStrategy"):
        return Layout(
            trainer.global_rank, strategy.stages, strategy.replicas, borrowed=strategy._borrowed(), rank_local=own
        )
    on_xla = is_a(strategy, "XLAStrategy", "SingleDeviceXLAStrategy")
    if is_a(strategy, "DDPStrategy", "SingleDeviceStrategy") and not on_xla:
        return Layout(trainer.global_rank, replicas=trainer.world_size, rank_local=own)
    raise Unsupported(
        f"{user} does not support {type(strategy).__name__}, which may keep gradients where they cannot be read. "
        "Use one device, DDP, FSDP, DeepSpeed, gl.GridStrategy, or ModelParallelStrategy (FSDP2)."
    )


def host_group(trainer: pl.Trainer) -> Any:
    """Collective. A new gloo group of all ranks, or None if there is only one."""
    return gloo_group(collective_timeout(trainer)) if trainer.world_size > 1 else None


class LightningLoop(Loop):
    """Under manual optimization the module's own code runs backward and clips, as in a plain loop."""

    reports_batches = True

    def __init__(self, trainer: pl.Trainer, user: str, logdir: str | None = None) -> None:
        self._logdir, self._cwd = logdir, os.getcwd()  # the script may change its working folder
        self.trainer, self.model, self.layout = trainer, trainer.lightning_module, layout_of(trainer, user)
        # DeepSpeed accumulates and clips by itself, and Lightning announces a step for it after every batch.
        self.zero = self.layout.pieces if isinstance(self.layout.pieces, ZeroPieces) else None
        self.reports_backward = trainer.lightning_module.automatic_optimization and not self.zero
        self.clips, self.averages_in_backward = bool(trainer.gradient_clip_val) and not self.zero, not self.zero
        self.sets_true_units = is_a(trainer.strategy, "GridStrategy")
        self._ours = {id(each) for each in trainer.callbacks if is_a(each, "EngineCallback")}  # type: ignore[attr-defined]

    @property
    def accumulate(self) -> int | None:
        return self.trainer.accumulate_grad_batches if self.reports_backward else None

    @property
    def last_step(self) -> int | None:
        trainer = self.trainer
        if (total := trainer.estimated_stepping_batches) == math.inf or total < 0:
            return None
        return int(total) - 1 + (logger_step(trainer) - trainer.global_step if self.reports_backward else 0)

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return [self.zero.optimizer] if self.zero else self.trainer.optimizers

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return self.zero.scaler if self.zero else scaler_of(self.trainer)

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @property
    def precision(self) -> str:
        return str(self.trainer.precision)

    @property
    def training(self) -> bool:
        return self.trainer.training

    @property
    def paused(self) -> bool:
        """The Tuner takes the callbacks out of the Trainer while it searches."""
        return self._ours.isdisjoint(map(id, self.trainer.callbacks))  # type: ignore[attr-defined]

    def edits_gradients(self, optimizer: Optimizer) -> bool:
        if self.zero:
            return False
        return not self.reports_backward or self._has_late_hooks or step_hook_count(optimizer) > 1

    @functools.cached_property
    def _has_late_hooks(self) -> bool:
        owners = self.model, self.trainer.precision_plugin, *self.trainer.callbacks  # type: ignore[attr-defined]
        hooks = [getattr(owner, name) for owner in owners for name in _LATE_HOOKS if hasattr(owner, name)]
        return not all(str(getattr(hook, "__module__", "")).startswith(_NO_EDITS) for hook in hooks)

    def step(self, updates: int) -> int:
        return logger_step(self.trainer)

    def event_folders(self) -> list[str]:
        return [self._logdir] if self._logdir else destination.event_folders(self.trainer, self._cwd)

    def incident_folder(self) -> str:
        return f"{self._logdir}/incidents" if self._logdir else destination.incident_folder(self.trainer, self._cwd)

    def from_rank_0(self, find: Callable[[], Any]) -> Any:
        return self.trainer.strategy.broadcast(find() if self.layout.rank == 0 else None)

    def hyperparameters(self) -> dict[str, Any]:
        return destination.hyperparameters(self.trainer)

    def replay_facts(self) -> dict[str, Any]:
        trainer = self.trainer
        layers = getattr(self.model, "_layers", None) if self.layout.stages > 1 else None
        return {
            "global_step": trainer.global_step,
            "epoch": trainer.current_epoch,
            "length": {name: getattr(trainer, name) for name in ("max_steps", "max_epochs", "num_training_batches")},
            "clip": (trainer.gradient_clip_val, getattr(trainer.gradient_clip_algorithm, "value", None)),
            "microbatches": getattr(trainer.strategy, "microbatches", 1),
            "stage_of": layers.stage_of if layers else {},
        }

    def replay_call(self, path: str) -> str:
        return f"gl.replay({path!r}, module)"

    def stop(self, reason: str | FindingStop) -> None:
        self.trainer.should_stop = True
        overrule_minimum_length(self.trainer)
