"""`GradientGuard`: the callback."""

import logging
import os
from typing import Any

import lightning.pytorch as pl
from torch import Tensor
from torch.optim import Optimizer

from gradlight.diagnosis.spikes import SpikeDetector
from gradlight.guard.guard import Patrol, Policy
from gradlight.guard.recorder import Incident
from gradlight.integrations.lightning._compat import Callback

log = logging.getLogger(__name__)

ACTIONS = ("skip", "stop", "report")
FORMAT_VERSION = 1


class GradientGuard(Callback):
    """Checks every step for a non-finite loss or gradient and for a spike, and acts on all ranks together.

    `skip` leaves the weights, the optimizer's state and the buffers as they were. `stop` skips, saves
    `stopped.ckpt` in `dirpath` and ends the run. `report` only records. Each incident is logged, entered in
    TensorBoard under `incidents/`, and saved for `gl.replay`.

    Args:
        dirpath: where incidents go. By default `incidents` in the logger's folder.
        spike_factor: a spike is at least this many times the recent median norm.
        max_skips: this many skipped steps in a row stop the run.
        max_incidents: how many are kept on disk, at most half of them spikes.
        max_bytes: for each of them. Weights past this are left out.

    Attributes:
        incidents: this run's, each with `step`, `kind`, `action`, `layers`, `ranks`, `message` and `path`.
        stop_reason: why the guard ended the run, or None.
    """

    def __init__(
        self,
        on_nonfinite: str = "skip",
        on_spike: str = "report",
        dirpath: str | os.PathLike[str] | None = None,
        *,
        spike_factor: float = 10.0,
        max_skips: int = 10,
        max_incidents: int = 10,
        max_bytes: int = 1 << 30,
    ) -> None:
        for option, action in (("on_nonfinite", on_nonfinite), ("on_spike", on_spike)):
            if action not in ACTIONS:
                raise ValueError(f"{option} must be one of {', '.join(ACTIONS)}, but got {action!r}.")
        for option, value, least in (
            ("max_skips", max_skips, 1),
            ("max_incidents", max_incidents, 0),
            ("max_bytes", max_bytes, 0),
        ):
            if type(value) is not int or value < least:
                raise ValueError(f"{option} must be an integer of at least {least}, but got {value!r}.")
        if not isinstance(spike_factor, int | float) or not spike_factor > 1:
            raise ValueError(f"spike_factor must be a number above 1, but got {spike_factor!r}.")
        folder = None if dirpath is None else os.fspath(dirpath)
        self._policy = Policy(on_nonfinite, on_spike, folder, max_skips, max_incidents, max_bytes)
        self._factor = spike_factor
        self._config: str | None = None  # train.py's, which each incident then carries
        self._detectors: dict[int, SpikeDetector] = {}
        self._patrol: Patrol | None = None
        self.incidents: list[Incident] = []
        self.stop_reason: str | None = None

    def _detector(self, optimizer: int) -> SpikeDetector:
        return self._detectors.setdefault(optimizer, SpikeDetector(self._factor))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_patrol": None}

    def state_dict(self) -> dict[str, Any]:
        norms = {index: [list(each.history), each.streak] for index, each in self._detectors.items()}
        return {"version": FORMAT_VERSION, "log_norms": norms}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > FORMAT_VERSION:
            raise ValueError(f"the guard was saved in format {state_dict['version']}. Upgrade gradlight.")
        self._detectors = {
            index: SpikeDetector(self._factor, *saved) for index, saved in state_dict["log_norms"].items()
        }

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close(failed=True)
        if trainer.global_step == 0:  # perhaps another model, whose norms are its own
            self._detectors = {}
        self.stop_reason, self._patrol = None, Patrol(trainer, self._policy, self._detector, self.incidents)
        self._patrol.config = self._config

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._patrol:
            self._patrol.begin_batch(batch, batch_idx)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if self._patrol:
            self._patrol.saw_loss(loss)

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: Any, optimizer: Optimizer) -> None:
        if self._patrol:
            self._patrol.check(optimizer)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if not self._patrol:
            return
        self._patrol.end_batch()
        if self._patrol.stop_reason and not self.stop_reason:
            self.stop_reason, trainer.should_stop = self._patrol.stop_reason, True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None  # these would overrule it
            path = f"{self._patrol.dirpath}/stopped.ckpt"
            trainer.save_checkpoint(path, weights_only=False)
            if trainer.is_global_zero:
                log.warning("gradlight: %s The last good weights are in %s", self.stop_reason, path)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._patrol:
            self._patrol.finish()
        self._close(failed=False)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close(failed=True)

    def _close(self, failed: bool) -> None:
        patrol, self._patrol = self._patrol, None
        if patrol:
            patrol.close(failed)
