"""`watch`: the monitor and the guard around a training loop that stays as it is."""

import atexit
import contextlib
import functools
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlight.checks.finding import Finding
from gradlight.engine.client import Client, OptimizerStep
from gradlight.engine.engine import Engine
from gradlight.errors import FindingStop
from gradlight.guard.guard import NOT_FINITE, OFF_COURSE, Guard
from gradlight.guard.incident import Incident
from gradlight.guard.memory import Memory
from gradlight.guard.options import Policy, guard_policy
from gradlight.integrations.plain.loop import GuardStop, PlainLoop
from gradlight.integrations.trackers import Tracker, Trackers, active
from gradlight.model._compat import allow_for_a_hook, in_backward, in_function_forward
from gradlight.model.hooks import ModuleHook
from gradlight.model.living import variables_of
from gradlight.model.names import has_forward
from gradlight.monitor.monitor import Monitor
from gradlight.monitor.options import Options, monitor_options
from gradlight.monitor.step_record import StepRecord
from gradlight.reports.report import Report

EVERY_N_STEPS = 50


def watch(
    model: nn.Module | Mapping[str, nn.Module],
    optimizer: Optimizer | Sequence[Optimizer],
    logdir: str | os.PathLike[str],
    scaler: torch.amp.GradScaler | None = None,
    guard: bool | Mapping[str, Any] = False,
    step: int | None = None,
    *,
    to: str | Sequence[str] = (),
    **options: Any,
) -> "Watch":
    """Monitors the loop that follows, until the `with` block ends or `close` is called. Every rank must call it.

    - The x-axis counts updates. With several optimizers, an update ends when all have stepped, when one steps again, or
      at `run.batch`. LBFGS shows a step's first evaluation, and SAM the gradient at the perturbed weights.
    - Call it before a compiled model's first pass. If you call only the model's parts, or used `model.compile()`, mark
      each batch with `run.batch`.
    - A backward pass does not count if it reaches none of the optimizer's parameters, or if you clear its gradients. If
      you build the gradients from several passes, as in PCGrad, the loss and the taps get no point.
    - Neighbouring ranks whose parameters have the same names and shapes count as replicas, and others as pipeline
      stages. Gradients that you average over ranks yourself are read at the optimizer's step, after any clipping.
    - Steps in a forked process or in a captured CUDA graph are neither measured nor guarded.
    - An uncaught `stop_on` ends the program with status 3. Its error is both a RuntimeError and a SystemExit.

    Args:
        model: perhaps under DDP, FSDP, DeepSpeed, Fabric or compile, or a dict of models. Names are relative to it.
        optimizer: or a list of them. One from Fabric or accelerate brings its loss scaler.
        logdir: for rank 0's event file, and for the guard's incidents.
        guard: True, or a dict of `GradientGuard`'s options. On a bad step `optimizer.step()` then does nothing, and
            it raises a RuntimeError when the guard stops the run.
        step: how many updates were done before, in a run that is resumed. By default it goes on from this process's
            last watch of the same model in the same folder, or else begins at 0.
        to: `wandb` or `mlflow`. That tracker's active run gets the overview curves, the findings and the report's page.
        **options: `GradientMonitor`'s. `every_n_steps` defaults to 50.
    """
    policy, checked = checked_policy(guard), checked_options(monitor_options, "gl.watch", options)
    named = {name: active(name) for name in ([to] if isinstance(to, str) else to or ())}
    loop = PlainLoop(model, optimizer, logdir, scaler, step)
    if loop.layout.rank == 0 and (idle := [name for name, tracker in named.items() if tracker is None]):
        start = "wandb.init()" if idle[0] == "wandb" else "mlflow.start_run()"
        raise ValueError(f"to={idle[0]!r} needs an active run. Call {start} first.")
    return Watch(loop, checked, policy, trackers=list(filter(None, named.values())))


def checked_options(function: Any, owner: str, given: Mapping[str, Any]) -> Any:
    known = inspect.signature(function).parameters
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"{owner} has no option {unknown[0]!r}. Its options are {', '.join(known)}.")
    return function(**given)


def checked_policy(guard: bool | Mapping[str, Any]) -> Policy | None:
    if isinstance(guard, bool):
        return guard_policy() if guard else None
    if not isinstance(guard, Mapping):
        raise TypeError(f"guard must be True, False or a dict of GradientGuard's options, but got {guard!r}.")
    return checked_options(guard_policy, "the guard", guard)  # type: ignore[no-any-return]


class Watch:
    """A loop that is being watched. It stands for its folder in `gl.report`, `gl.read` and `gl.findings`.

    It has `latest`, `findings`, `incidents` and `stop_reason`, as the callbacks do. A notebook shows its report.
    """

    def __init__(
        self,
        loop: PlainLoop,
        options: Options,
        policy: Policy | None,
        every: int = EVERY_N_STEPS,
        trackers: Sequence[Tracker] = (),
    ) -> None:
        self._loop, self._engine, self._hooks = loop, Engine(loop), contextlib.ExitStack()
        self._names_batches = self._closed = False
        self._first_called: nn.Module | None = None
        self._trackers = Trackers(trackers if loop.layout.rank == 0 else ())
        self._monitor = Monitor(self._engine, options, every, self._trackers.log_curves if self._trackers else None)
        self._guard = (
            Guard(self._engine, policy, Memory(incidents=loop.incidents)) if policy and loop.lone_rank is None else None
        )
        self._engine.clients.append(_ScalerCheck(self._engine))
        for module in _outermost(loop.model):
            allow_for_a_hook()
            self._hooks.enter_context(ModuleHook(module, functools.partial(self._before_forward, module), before=True))
        atexit.register(self._close, failed=True)
        self._engine.begin_update()

    def batch(self, batch: Any) -> None:
        """Call it before a batch's forward pass, to have the guard save this in place of the model's inputs.

        With several optimizers it also marks where an update ends, if some of them have stepped.
        """
        if not self._closed:
            self._names_batches = True
            if (update := self._engine.update) and any(map(self._loop.is_shared, update.stepped)):
                self._engine.end_update()
            self._engine.begin_batch(batch)

    def log(self, values: Mapping[str, float | Tensor]) -> None:
        """Writes more scalars, averaged over the update's calls and ranks, with no device sync.

        Between an optimizer's step and the next forward pass, they belong to the update that has just ended.
        """
        if self._closed:
            raise RuntimeError("this run is closed, so it can log no more.")
        engine = self._engine
        ended = engine.updates > 0 and engine.update is not None and not engine.update.started
        self._monitor.log(engine.step - 1 if ended else engine.step, values)

    @property
    def latest(self) -> StepRecord:
        """As `GradientMonitor.latest`."""
        return self._monitor.publisher.latest

    @property
    def findings(self) -> list[Finding]:
        """As `GradientMonitor.findings`."""
        return list(self._monitor.publisher.findings)

    @property
    def incidents(self) -> list[Incident]:
        """As `GradientGuard.incidents`. Rank 0 waits until they are on disk."""
        if self._guard is None:
            return []
        self._guard.wait_for_disk()
        return self._guard.incidents

    @property
    def stop_reason(self) -> str | None:
        """Why `stop_on` or the guard ended the run, or None."""
        return self._monitor.reactions.stop_reason or (self._guard.stop_reason if self._guard else None)

    def close(self) -> None:
        """Flushes the file, and removes every hook and thread."""
        self._close(failed=False)

    def __fspath__(self) -> str:
        if not self._closed:
            self._monitor.drain()
            self._engine.events.flush()
        return self._loop.event_folders()[0]

    def _repr_mimebundle_(self, **_: object) -> dict[str, str] | None:
        """A notebook shows its report."""
        if not (self._engine.updates and self._engine.events.was_written):
            return None
        report = Report(self)
        return {"text/html": report._repr_html_(), "text/plain": str(report)}

    def _repr_html_(self) -> str | None:
        return (self._repr_mimebundle_() or {}).get("text/html")

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, GuardStop | FindingStop):
            self.close()
        else:
            self._close(failed=True, error=error)

    def _close(self, failed: bool, error: BaseException | None = None) -> None:
        if not self._closed:
            self._closed = True
            atexit.unregister(self._close)
            self._hooks.close()
            try:
                self._engine.close(failed, error)
            finally:
                self._loop.x_axis.note_end(self._engine.updates)
            self._trackers.finish(self._engine)

    def _doubt_of_weights(self, is_last: bool) -> str | None:
        """Collective. Without a guard they are not looked at."""
        doubt = self._guard.doubt_of_weights(is_last) if self._guard else None
        return doubt or {"divergence": OFF_COURSE, "nonfinite": NOT_FINITE}.get(self._monitor.reactions.stopped_for)

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or in_backward() or in_function_forward():
            return
        if not torch.is_grad_enabled():
            self._engine.begin_evaluation(module, _as_batch(args, kwargs))
            return
        device = self._loop.device.type
        self._loop.autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        # Of several models, the one that runs first gets the batch. The others get what it made of it.
        if self._first_called is None:
            self._first_called = module
        if not self._names_batches and module is self._first_called:
            self._engine.begin_batch(_as_batch(args, kwargs))
        if not module.training:
            self._engine.begin_evaluation(module, _as_batch(args, kwargs))


def _outermost(model: nn.Module) -> Iterator[nn.Module]:
    """The model or, if it is only a container, its members."""
    if has_forward(model):
        yield model
    else:
        yield from (module for child in model.children() for module in _outermost(child))


def _as_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs:
        return (*args, kwargs) if args else kwargs
    return args[0] if len(args) == 1 else args


class _ScalerCheck(Client):
    """A scaler that gradlight was not told of would make every number wrong by its scale."""

    name = "the check for a loss scaler"

    def __init__(self, engine: Engine) -> None:
        self._engine, self._done = engine, engine.loop.scaler is not None

    def begin_step(self, step: OptimizerStep) -> None:
        frame, self._done = None if self._done else inspect.currentframe(), True
        while frame := frame and frame.f_back:
            caller = variables_of(frame).get("self") if frame.f_code.co_name == "step" else None
            if isinstance(caller, torch.amp.GradScaler) and caller.is_enabled():
                self._engine.error = ValueError(
                    "this loop steps through a GradScaler. Pass it: gl.watch(..., scaler=)."
                )
