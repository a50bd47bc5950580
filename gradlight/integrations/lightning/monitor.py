"""`GradientMonitor`: the callback."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import lightning.pytorch as pl
from torch import Tensor
from torch.optim import Optimizer

from gradlight.autograd.names import patterns
from gradlight.integrations.lightning._compat import Callback
from gradlight.monitor.monitor import Options, Session
from gradlight.monitor.signals import SIGNALS
from gradlight.monitor.step_record import StepRecord
from gradlight.stats.summary import Table


class GradientMonitor(Callback):
    """Writes statistics of the gradient that the optimizer descends to TensorBoard, from rank 0 for all ranks.

    The tags are `overview/grad_norm`, `overview/grad_norm_clipped`, `grad_*/PARAM`, `tap_*/TAP`, and those of
    the signals. Training gives the same weights with and without it.

    Args:
        params: patterns for the parameters to show. The global norm always covers all of them.
        taps: patterns among modules and explicit taps. `None` means every explicit tap and no module.
        exclude: patterns for parameters and taps to leave out.
        every_n_steps: how often to sample. `None` follows the Trainer's `log_every_n_steps`.
        histogram_every_n_steps: `None` is ten times `every_n_steps`, and 0 is never.
        signals: any of `updates`, `ranks`, `noise_scale`, `underflow` and `comm`.
        group_by: patterns for modules whose parameters are shown as one, under the module's name.
        clipped_norm: whether to read the gradients a second time when they have been clipped.
        graph: whether to put the first backward pass in TensorBoard's Graphs tab.
    """

    def __init__(
        self,
        params: str | Sequence[str] = "*",
        taps: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] = (),
        every_n_steps: int | None = None,
        histogram_every_n_steps: int | None = None,
        signals: Sequence[str] = ("underflow", "comm"),
        *,
        group_by: str | Sequence[str] = (),
        clipped_norm: bool = True,
        graph: bool = True,
    ) -> None:
        for option, value, least in (
            ("every_n_steps", every_n_steps, 1),
            ("histogram_every_n_steps", histogram_every_n_steps, 0),
        ):
            if value is not None and (type(value) is not int or value < least):
                raise ValueError(f"{option} must be None or an integer of at least {least}, but got {value!r}.")
        signals = [signals] if isinstance(signals, str) else list(dict.fromkeys(signals))
        if unknown := [name for name in signals if name not in SIGNALS]:
            raise ValueError(f"there is no signal {unknown[0]!r}. The signals are {', '.join(SIGNALS)}.")
        self._options = Options(
            patterns("params", params),
            None if taps is None else patterns("taps", taps),
            patterns("exclude", exclude),
            patterns("group_by", group_by),
            every_n_steps,
            histogram_every_n_steps,
            signals,
            clipped_norm,
            graph,
        )
        self._session: Session | None = None
        self._last = StepRecord(-1, Table(), Table(), {})

    @property
    def latest(self) -> StepRecord:
        """The last sampled step's summaries by name, the same on every rank, and empty before the first.

        On CUDA, reading this waits until the device has finished that step.
        """
        newest = self._newest()
        return newest.result() if newest else self._last

    def _newest(self) -> "Future[StepRecord] | None":
        return self._session.publisher.newest if self._session else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Before the sanity check, because torch.compile ignores hooks added after a module's first call.
        self._close(failed=True)
        self._session = Session(trainer, self._options)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.begin_batch(batch)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if self._session:
            self._session.before_backward(loss)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._session:
            self._session.in_backward = False

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._session:
            self._session.before_clipping(optimizer)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.end_batch()

    def _catch_up(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._session:
            self._session.publisher.deliver(wait=True)

    on_validation_start = on_train_epoch_end = on_train_end = _catch_up

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._close(failed=False)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close(failed=True)

    def _close(self, failed: bool) -> None:
        newest, session, self._session = self._newest(), self._session, None
        if session:
            session.close(failed)
        if newest and newest.done() and not newest.exception():
            self._last = newest.result()
