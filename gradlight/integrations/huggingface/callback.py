"""`TransformersCallback`: the monitor and the guard under a Hugging Face Trainer."""

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from gradlight.checks.finding import Finding
from gradlight.guard.incident import Incident
from gradlight.guard.options import absolute
from gradlight.integrations.huggingface._compat import TrainerCallback, checkpoint_folder, outermost_step_method
from gradlight.integrations.huggingface.loop import TrainerLoop
from gradlight.integrations.kinds import is_a
from gradlight.integrations.plain.watch import EVERY_N_STEPS, Watch, checked_options, checked_policy
from gradlight.integrations.trackers import Tracker, active
from gradlight.model.living import variables_of
from gradlight.model.patching import wrapped
from gradlight.monitor.options import monitor_options
from gradlight.monitor.step_record import StepRecord

log = logging.getLogger(__name__)

_TRACKERS = {"wandb": "WandbCallback", "mlflow": "MLflowCallback"}


class TransformersCallback(TrainerCallback):
    """Writes the statistics of `GradientMonitor` from before clipping, under the Trainer's own step numbers.

    Those steps count from 1, and `overview/grad_norm` equals the Trainer's `grad_norm`. In a hyperparameter search,
    trial N writes to the subfolder `trial_N`. A step that the guard skips still advances the schedule, and a resume
    restarts the guard's history of norms. To replay an incident, call `gl.replay(path, model,
    step=trainer.compute_loss)`.

    Args:
        guard: True, or a dict of `GradientGuard`'s options. When it stops the run, `train` returns. A Trainer that
            saves checkpoints first saves one of the last good weights.
        logdir: for rank 0's event file, and for the guard's incidents. By default `gradlight` in `output_dir`.
        **options: `GradientMonitor`'s. `every_n_steps` defaults to the Trainer's `logging_steps`.

    Attributes:
        stop_reason: why the guard or `stop_on` ended the run, or None.
    """

    def __init__(
        self, guard: bool | Mapping[str, Any] = False, logdir: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        if TrainerCallback is object:
            raise ImportError("gl.TransformersCallback needs transformers. Run: pip install transformers accelerate")
        self._policy = checked_policy(guard)
        self._options = checked_options(monitor_options, "gl.TransformersCallback", options)
        self._logdir = None if logdir is None else absolute(logdir)
        self._checkpoints = ""
        self._run: Watch | None = None
        self._loop: TrainerLoop | None = None
        self._patches = contextlib.ExitStack()
        self._results: tuple[StepRecord, list[Finding], list[Incident]] = (StepRecord(-1, {}, {}), [], [])
        self.stop_reason: str | None = None

    @property
    def latest(self) -> StepRecord:
        """As `GradientMonitor.latest`."""
        return self._run.latest if self._run else self._results[0]

    @property
    def findings(self) -> list[Finding]:
        """As `GradientMonitor.findings`."""
        return self._run.findings if self._run else self._results[1]

    @property
    def incidents(self) -> list[Incident]:
        """As `GradientGuard.incidents`, for the latest call of `train`."""
        return self._run.incidents if self._run else self._results[2]

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close(KeyboardInterrupt())  # closes, as a failed run, an earlier `train` that ended without on_train_end
        trainer, logdir = _calling_trainer(), self._logdir or f"{args.output_dir}/gradlight"
        self._checkpoints = checkpoint_folder(trainer)
        if self._checkpoints != args.output_dir:  # a search may run each trial with a copy of this callback
            logdir = f"{logdir}/trial_{os.path.basename(self._checkpoints).removeprefix('run-')}"
        self._loop, self.stop_reason = TrainerLoop(trainer, logdir), None
        every = int(state.logging_steps) or EVERY_N_STEPS
        self._run = run = Watch(self._loop, self._options, self._policy, every, self._trackers_of(trainer))
        # No callback is told of a batch, or of an exception.
        self._patches.enter_context(wrapped(trainer, "training_step", functools.partial(_name_batch, run)))
        self._patches.enter_context(wrapped(trainer, outermost_step_method(trainer), self._close_on_error))

    def _trackers_of(self, trainer: Any) -> list[Tracker]:
        """Those that the Trainer reports to. Its callbacks for them have begun their runs by now."""
        callbacks = trainer.callback_handler.callbacks
        named = (name for name, kind in _TRACKERS.items() if any(is_a(each, kind) for each in callbacks))
        return list(filter(None, map(active, named)))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run is None or self._loop is None:
            return
        stops = self._loop.stop_reason is not None and self.stop_reason is None
        if stops:
            self.stop_reason, control.should_training_stop = self._loop.stop_reason, True
            control.should_save |= args.save_strategy != "no"
        # With save_total_limit, a checkpoint of bad weights would push out a good one.
        if control.should_save and (doubt := self._run._doubt_of_weights(control.should_training_stop)):
            control.should_save = False
            if state.is_world_process_zero:
                log.warning("gradlight: %s, so step %d gets no checkpoint.", doubt, state.global_step)
        if control.should_save and self._run._guard:
            self._run._guard.store_steering()
        if stops and state.is_world_process_zero and self._run._guard and self._run._guard.stop_reason:
            saved = f"The last good weights are in {self._checkpoints}/checkpoint-{state.global_step}"
            log.warning("gradlight: %s %s", self.stop_reason, saved if control.should_save else "")

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close(None)

    def _close_on_error(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._close(error)
            raise

    def _close(self, error: BaseException | None) -> None:
        """It keeps the results and lets go of the Trainer."""
        run, self._run, self._loop = self._run, None, None
        self._patches.close()
        if run:
            run.__exit__(None, error, None)
            self._results = run.latest, run.findings, run.incidents


def _name_batch(run: Watch, training_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kw: Any) -> Any:
    run.batch(dict(inputs) if isinstance(inputs, Mapping) else inputs)  # a tokenizer's own class cannot be stored
    return training_step(model, inputs, *args, **kw)


def _calling_trainer() -> Any:
    """A callback is given neither the Trainer, nor the model inside its DDP or DeepSpeed wrapper."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if is_a(caller := variables_of(frame).get("self"), "Trainer") and hasattr(caller, "model_wrapped"):
            return caller
    raise RuntimeError("gl.TransformersCallback works under a transformers.Trainer. In any other loop, use gl.watch.")
