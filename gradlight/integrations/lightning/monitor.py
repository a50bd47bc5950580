"""`GradientMonitor`: the callback."""

import logging
from collections.abc import Callable, Sequence

import lightning.pytorch as pl
import torch

from gradlight.checks.base import Check
from gradlight.checks.finding import Finding
from gradlight.engine.engine import Engine
from gradlight.events import tags
from gradlight.integrations.kinds import is_a
from gradlight.integrations.lightning.callback import EngineCallback
from gradlight.integrations.lightning.destination import other_loggers, trackers_of
from gradlight.integrations.lightning.loop import LightningLoop
from gradlight.integrations.mlflow_names import MlflowNames
from gradlight.integrations.trackers import Trackers
from gradlight.monitor.monitor import Monitor
from gradlight.monitor.options import monitor_options
from gradlight.monitor.step_record import StepRecord
from gradlight.signals.signal import Signal

log = logging.getLogger(__name__)


class GradientMonitor(EngineCallback):
    """Writes statistics of the gradient that the optimizer descends to TensorBoard, from rank 0 for all ranks.

    The tags are `overview/grad_norm`, `overview/grad_norm_clipped`, `grad_*/PARAM`, `tap_*/TAP`, and those of
    the signals. Training gives the same weights with and without it.

    It writes to the folder of the Trainer's TensorBoard logger, which may be an fsspec URL, or else to a folder that it
    names. Other loggers get the scalars through `log_metrics`. For MLflow, a tag's second slash becomes a dot, and a
    name with forbidden characters gets a checksum.

    With `every_n_steps=n`, the first step of a fit is sampled, and then steps n - 1, 2n - 1 and so on, on the x-axis of
    `self.log`. A resumed run replaces what had been written from its first step on. On CUDA a worker thread waits for
    the device, so `callback_metrics` and other loggers get a step's numbers about a batch later.

    `findings` lists what is wrong so far. `latest` maps each parameter and tap to its `Summary` at the last sampled
    step, and has `step`, `grad_norm`, `params`, `taps` and `scalars`.

    Args:
        params: patterns for the parameters to show. The global norm always covers all of them.
        taps: patterns among modules and explicit taps. `None` means every explicit tap and no module.
        exclude: patterns for parameters and taps to leave out.
        every_n_steps: how often to sample. `None` follows the Trainer's `log_every_n_steps`.
        histogram_every_n_steps: `None` is ten times `every_n_steps`, and 0 is never.
        signals: any of `updates`, `activations`, `attention`, `optimizer`, `terms`, `fingerprints`, `ranks`,
            `noise_scale`, `underflow` and `comm`, and instances of `gl.Signal`.
        group_by: patterns for modules whose parameters are shown as one, under the module's name.
        clipped_norm: whether to read the gradients a second time when they have been clipped.
        graph: whether to put the first backward pass in TensorBoard's Graphs tab.
        diagnose: whether to add check-ups, which measure all that the findings need, and to log each new finding.
        ignore: kinds of finding that are never reported for this run.
        checks: instances of `gl.Check`, for kinds of finding of your own.
        experiments: whether to run those of `gl.check_model` after the first update. They call the model again, which
            changes the run if the model keeps state outside its modules.
        on_finding: is called once with each finding, on rank 0, between two batches. An error in it ends nothing.
        stop_on: `certain`, `any` or kinds of finding. At such a finding, all ranks end the run after the same step.

    Attributes:
        stop_reason: why `stop_on` ended the last run, or None.
    """

    def __init__(
        self,
        params: str | Sequence[str] = "*",
        taps: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] = (),
        every_n_steps: int | None = None,
        histogram_every_n_steps: int | None = None,
        signals: Sequence[str | Signal] = ("underflow", "comm"),
        *,
        group_by: str | Sequence[str] = (),
        clipped_norm: bool = True,
        graph: bool = True,
        diagnose: bool = True,
        ignore: str | Sequence[str] = (),
        checks: Sequence[Check] = (),
        experiments: bool = False,
        on_finding: Callable[[Finding], object] | None = None,
        stop_on: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self._options = monitor_options(
            params,
            taps,
            exclude,
            every_n_steps,
            histogram_every_n_steps,
            signals,
            group_by,
            clipped_norm,
            graph,
            diagnose,
            ignore,
            checks,
            experiments,
            on_finding,
            stop_on,
        )
        self._last = StepRecord(-1, {}, {})

    _client: Monitor | None
    _findings: Sequence[Finding] = ()
    stop_reason: str | None = None
    _results = ("_last", "_findings", "stop_reason")

    @property
    def latest(self) -> StepRecord:
        """The last sampled step's summaries by name, the same on every rank, and empty before the first.

        On CUDA, reading this waits until the device has finished that step.
        """
        return self._client.publisher.latest if self._client else self._last

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the run so far, the same on every rank. It waits as `latest` does."""
        return list(self._client.publisher.findings if self._client else self._findings)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        assert self._engine is not None
        # Before the sanity check, because torch.compile ignores hooks added after a module's first call.
        self.stop_reason = None
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        self._client = Monitor(self._engine, self._options, every, None if self._logdir else _ToLightning(trainer))

    def _catch_up(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._client:
            self._client.deliver()

    on_validation_start = on_train_epoch_end = on_train_end = _catch_up

    def _keep_results(self) -> None:
        self._last, self._findings = self.latest, self.findings
        if self._client:
            self.stop_reason = self._client.reactions.stop_reason

    def _after_close(self, engine: Engine) -> None:
        if isinstance(engine.loop, LightningLoop) and not self._logdir:
            Trackers(trackers_of(engine.loop.trainer)).finish(engine)


class _ToLightning:
    """Hands each record to `callback_metrics`, and to the loggers that read no event files."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer, self._loggers = trainer, other_loggers(trainer)
        self._mlflow = MlflowNames()

    def __call__(self, record: StepRecord) -> None:
        users = self._trainer.callback_metrics
        if (norm := record.grad_norm) is not None:
            dtype = torch.float64 if norm > torch.finfo(torch.float32).max else None
            users[tags.GRAD_NORM] = torch.tensor(norm, dtype=dtype, device="cpu")
        for logger in tuple(self._loggers):
            try:
                scalars = record.scalars
                if is_a(logger, "MLFlowLogger"):
                    scalars = {self._mlflow.of(tag, users): value for tag, value in scalars.items()}
                logger.log_metrics(scalars, step=record.step)
            except Exception as error:  # for instance a full disk, or a tag that this logger forbids
                self._loggers.remove(logger)
                log.warning("gradlight: %s gets no more statistics (%s).", type(logger).__name__, error)
