"""`GradientGuard`: the callback."""

import logging
import os
from typing import Any

import lightning.pytorch as pl

from gradlight.guard import storage
from gradlight.guard.guard import Guard
from gradlight.guard.incident import Incident
from gradlight.guard.memory import Memory
from gradlight.guard.options import guard_policy
from gradlight.guard.steering import Steering
from gradlight.integrations.lightning.callback import EngineCallback
from gradlight.integrations.lightning.checkpoints import (
    is_ending,
    keep_checkpoints_until_teardown,
    keeping_good_checkpoints,
)
from gradlight.integrations.lightning.destination import logger_folder
from gradlight.stats.spikes import SpikeDetector

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class GradientGuard(EngineCallback):
    """Checks every step for a non-finite loss, gradient or buffer and for a spike, and acts on all ranks together.

    `skip` leaves the weights, the optimizer's state and the buffers as they were. `stop` skips, saves
    `stopped.ckpt` in `dirpath` and ends the run. `report` only records. Each incident is logged, entered in
    TensorBoard under `incidents/`, and saved for `gl.replay`. So is an exception inside a training step. Weights
    that are not finite stop the run, and replace no checkpoint.

    An incident's `kind` is one of these. Each optimizer is judged by itself, and the Tuner's steps are not judged.

    - `nonfinite_loss`, `nonfinite_gradient`, `nonfinite_buffer`: NaN or Inf on any rank. A scaler's overflow does not
      count.
    - `scale_collapse`: the gradient overflows although the loss scale is below 1.
    - `nonfinite_weights`: looked for at a bad step and at the end. It stops the run unless `on_nonfinite="report"`.
    - `spike`, `divergence`: as `on_spike` and `on_divergence` say.
    - `exception`: saved by the rank that raised, if it holds the whole step, and memory did not run out.

    Schedulers and `global_step` advance over a skipped step. After ten incidents of one kind in a row, further ones are
    not recorded. Past 4 MiB of buffers, the largest are restored only once they have been seen to change. If the guard
    cannot record, it still skips. If it cannot check, it logs that it no longer protects the run.

    On CUDA the host waits for the device at every step, unless there is one fused optimizer and the actions are the
    defaults. The device then skips a bad step by itself. An incident is then known a step late, and a spike's incident
    holds the weights from after its update. A pipeline, FSDP, DeepSpeed, a `State`, a replaced buffer and `max_skips=1`
    bring the wait back. With both actions `report` it never waits, saves no weights and checks no buffers.

    After a device-side assert nothing on the GPU can be read. So each batch is first copied to the host: 32 MiB of its
    integer tensors, and 1 MiB of the others. Replay that incident in a new process, with weights that you supply.

    Args:
        dirpath: where incidents go. By default `incidents` in the logger's folder.
        spike_factor: a spike is at least this many times the recent median norm.
        on_divergence: `report` leaves a loss that has left its course to the monitor. `stop` ends the run, and lets no
            checkpoint be replaced meanwhile. `recover` skips bad data, and holds down a rate that has become too high.
        max_skips: this many skipped steps in a row stop the run. `None` is 10, and 500 for what `recover` skips.
        max_incidents: how many are kept on disk, at most half of them spikes.
        max_bytes: for each of them. Weights past this are left out.
        wait: on a GPU, whether to wait for the device at every step even where it could skip a bad one by itself.
            Then each incident is known at once, and holds the weights from before its step.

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
        on_divergence: str = "report",
        max_skips: int | None = None,
        max_incidents: int = 10,
        max_bytes: int = 1 << 30,
        wait: bool = False,
    ) -> None:
        super().__init__()
        self._policy = guard_policy(
            on_nonfinite, on_spike, dirpath, spike_factor, on_divergence, max_skips, max_incidents, max_bytes, wait
        )
        self._detectors: dict[int, SpikeDetector] = {}
        self._steerings: dict[int, Steering] = {}
        self.incidents: list[Incident] = []
        self.stop_reason: str | None = None

    _client: Guard | None
    _results = ("incidents", "stop_reason", "_detectors", "_steerings")
    _config: str | None = None  # train.py's, for each incident to carry
    _attempts: tuple[str, ...] = ()  # this run's starts. By them a resumed run knows its incidents, wherever it logs.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_factor" in state:  # pickled by the first release
            state["_policy"] = guard_policy(**vars(state["_policy"]), spike_factor=state.pop("_factor"))
        super().__setstate__({"_steerings": {}} | state)

    def state_dict(self) -> dict[str, Any]:
        norms = {index: [list(each.history), each.streak] for index, each in self._detectors.items()}
        steerings = self._memory.steering_states()
        return {"version": FORMAT_VERSION, "log_norms": norms, "attempts": list(self._attempts), "steerings": steerings}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > FORMAT_VERSION:
            raise ValueError(f"the guard was saved in format {state_dict['version']}. Upgrade gradlight.")
        factor, self._attempts = self._policy.spike_factor, tuple(state_dict.get("attempts", ()))
        self._detectors = {index: SpikeDetector(factor, *saved) for index, saved in state_dict["log_norms"].items()}
        self._steerings = {}
        self._memory.load_steerings(state_dict.get("steerings", []))

    @property
    def _memory(self) -> Memory:
        return Memory(self._detectors, self._steerings, self.incidents)

    def _fears_divergence(self, trainer: pl.Trainer) -> bool:
        return self._client is not None and self._client.fears_divergence(is_ending(trainer))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._engine is None:  # added to the Trainer after fit began
            self.on_fit_start(trainer, pl_module)
        assert self._engine is not None
        if self._client:  # the Tuner has run the loop already
            return
        if trainer.global_step == 0:  # perhaps another model, whose norms are its own
            self._detectors, self._steerings, self._attempts = {}, {}, ()
        facts: dict[str, Any] = {"earlier_attempts": self._attempts} | (
            {"config": self._config} if self._config else {}
        )
        if not (self._logdir or logger_folder(trainer)):  # any number of runs share the Trainer's root folder
            facts["home"] = None
        self.stop_reason, self._client = None, Guard(self._engine, self._policy, self._memory, facts)
        self._attempts += (self._client.facts["attempt"],)
        doubt = self._client.doubt_of_weights
        self._patches.enter_context(keeping_good_checkpoints(trainer, lambda: doubt(is_ending(trainer))))

    def on_train_batch_end(self, trainer: pl.Trainer, *arguments: Any) -> None:
        super().on_train_batch_end(trainer, *arguments)
        if (guard := self._client) and guard.stop_reason and not self.stop_reason:
            name = trainer.strategy.broadcast(
                trainer.is_global_zero and storage.claim(guard.dirpath, "stopped", ".ckpt")
            )
            self.stop_reason, path = guard.stop_reason, f"{guard.dirpath}/{name}"
            if not guard.doubt_of_weights(is_last=True):
                where = f"The last good weights are in {path}"
            else:
                where = "Resume from an earlier checkpoint: none has been replaced by these weights."
            guard.wait_for_disk()  # so that the incident and the checkpoint do not each hold a copy of the weights
            trainer.save_checkpoint(path, weights_only=False)
            if trainer.is_global_zero:
                storage.release(guard.dirpath, str(name))
                log.warning("gradlight: %s %s", self.stop_reason, where)

    def _keep_results(self) -> None:
        if self._client:  # it may have learned of the last step only now
            self.stop_reason = self._client.stop_reason

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        spoiled = self._client is not None and self._client.own_weights_are_spoiled()
        super().on_exception(trainer, pl_module, exception)
        if spoiled:
            keep_checkpoints_until_teardown(trainer)
