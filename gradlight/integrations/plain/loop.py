"""The facts of a plain loop."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlight.engine.layout import Layout
from gradlight.engine.loop import Loop
from gradlight.engine.optimizers import parameters_of
from gradlight.engine.units import enabled
from gradlight.errors import FindingStop
from gradlight.guard.incident import Incident
from gradlight.guard.options import absolute
from gradlight.integrations.kinds import Unsupported, is_a
from gradlight.integrations.plain.layout import Spread, find_spread
from gradlight.integrations.plain.prepared import unprepared
from gradlight.integrations.plain.x_axis import XAxis
from gradlight.integrations.sharding.zero import ZeroPieces
from gradlight.model.names import unwrapped

AUTOCAST = {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed"}
_TRUE = {torch.float16: "16-true", torch.bfloat16: "bf16-true", torch.float64: "64-true"}
_STEP_IN_BACKWARD = ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer")  # the last is for layer-wise GaLore and APOLLO


class GuardStop(RuntimeError):
    """The guard has ended the run. It is raised on every rank, by the optimizer's step that was skipped."""


def as_module(model: nn.Module | Mapping[str, nn.Module]) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not isinstance(model, Mapping) or not all(isinstance(part, nn.Module) for part in model.values()):
        raise TypeError(f"the model must be an nn.Module or a dict of them, but got {type(model).__name__}.")
    try:
        return nn.ModuleDict(model)
    except (KeyError, TypeError) as error:
        raise ValueError(f"the keys of a dict of models must be usable as modules' names: {error}") from None


class PlainLoop(Loop):
    """Construction may wait for the other ranks, unless this one trains `alone`: see `find_spread`.

    Attributes:
        autocast: the dtype that the model was last seen to run under.
        incidents: the guard's, for the error that ends a run.
    """

    is_whole_run = False

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        logdir: str | os.PathLike[str],
        scaler: torch.amp.GradScaler | None,
        first_step: int | None,
        alone: bool = False,
    ) -> None:
        self._prepared = list(map(unprepared, optimizer if isinstance(optimizer, Sequence) else [optimizer]))
        self._optimizers = [each.optimizer for each in self._prepared]
        if not self._optimizers or not all(hasattr(each, "param_groups") for each in self._optimizers):
            raise TypeError(f"optimizer must be an optimizer or a list of them, but got {optimizer!r:.80}.")
        if fused := [type(each).__name__ for each in self._optimizers if is_a(each, *_STEP_IN_BACKWARD)]:
            raise Unsupported(
                f"{fused[0]} updates the weights in backward, and keeps no gradients. Choose another optimizer."
            )
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler must be a GradScaler, but got {type(scaler).__name__}.")
        if first_step is not None and (type(first_step) is not int or first_step < 0):
            raise ValueError(f"step must be the number of updates done so far, but got {first_step!r}.")
        self.model, self._logdir = as_module(model), absolute(logdir)
        scaler = scaler or self._prepared[0].scaler
        self._scaler = enabled(scaler)
        spread = Spread(Layout()) if alone else find_spread(self.model, self._held())
        self.layout, self.averages_in_backward, prefix, self.meeting, shared, self.lone_rank = spread
        self._logdir += f"/rank_{self.lone_rank}" if self.lone_rank else ""
        self._unshared = {each for each in self._optimizers if shared and shared.isdisjoint(parameters_of(each))}
        self.x_axis = XAxis(self.model, self._logdir, first_step, self.layout, self.meeting)
        if isinstance(zero := self.layout.pieces, ZeroPieces):
            if len(self._optimizers) > 1:
                raise Unsupported("under DeepSpeed, gl.watch takes the engine's one optimizer.")
            self._optimizers, self._scaler, self.averages_in_backward = [zero.optimizer], zero.scaler, False
        self._parameters = self._held() or list(self.model.parameters())  # a Trainer's groups may all be empty
        if prefix:
            self.model = nn.ModuleDict({prefix: self.model})
        self.autocast: torch.dtype | None = None
        self.incidents: list[Incident] = []

    def _held(self) -> list[Tensor]:
        return [parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer)]

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return self._scaler

    @property
    def device(self) -> torch.device:
        return self._parameters[0].device

    @property
    def precision(self) -> str:
        if (autocast := self.autocast or self._prepared[0].autocast) in AUTOCAST:
            return AUTOCAST[autocast]
        return _TRUE.get(self._parameters[0].dtype, "32-true")

    @property
    def accumulating(self) -> bool:
        return self._prepared[0].accumulating()

    def is_shared(self, optimizer: Optimizer) -> bool:
        return optimizer not in self._unshared or len(self._unshared) == len(self._optimizers)

    def edits_gradients(self, optimizer: Optimizer) -> bool:
        return not isinstance(self.layout.pieces, ZeroPieces)

    def step(self, updates: int) -> int:
        return self.counts_from + self.x_axis.first_step + updates

    def event_folders(self) -> list[str]:
        return [self._logdir]

    def incident_folder(self) -> str:
        return f"{self._logdir}/incidents"

    def hyperparameters(self) -> dict[str, Any]:
        first = self._optimizers[0]
        facts = {
            "model": type(unwrapped(self.model)).__name__,
            "ranks": self.layout.size,
            "optimizer": type(first).__name__,
            "lr": getattr(first, "defaults", {}).get("lr"),
        }
        return {name: value for name, value in facts.items() if type(value) in (int, float, str)}

    def replay_call(self, path: str) -> str:
        return f"gl.replay({path!r}, model, step=lambda model, batch: YOUR_LOSS)"

    def stop(self, reason: str | FindingStop) -> None:
        if isinstance(reason, FindingStop):
            raise reason
        kept = [incident.path for incident in self.incidents if incident.path][-1:]
        raise GuardStop(" ".join([reason, *(f"The last incident that was kept is in {path}" for path in kept)]))
