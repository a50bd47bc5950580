"""Sends a run's overview curves, its findings and its page to W&B or MLflow. Only rank 0 does."""

import dataclasses
import logging
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gradlight.engine.engine import Engine
from gradlight.engine.safety import strict
from gradlight.events.gradients import peak_places
from gradlight.events.text import describe
from gradlight.integrations.mlflow_names import MlflowNames
from gradlight.monitor.step_record import StepRecord
from gradlight.reports.report import Report

log = logging.getLogger(__name__)

_STEP = "gradlight/step"
_COLUMNS = ["kind", "message", "file", "line", "code"]
_MOST_POINTS = 10_000  # that a chart of W&B draws


class Tracker(ABC):
    """One run of a tracker."""

    name: str

    @abstractmethod
    def log_curves(self, step: int, scalars: dict[str, float]) -> None: ...

    @abstractmethod
    def log_report(self, report: Report) -> None: ...


class Wandb(Tracker):
    """W&B drops what is logged for an earlier step than its own, so nothing here moves that step. While the run trains,
    the latest numbers join the user's next row, with an x-axis of their own. The whole curves come with the report."""

    name = "W&B"

    def __init__(self, run: Any) -> None:
        self._run, self._has_axis = run, False

    def log_curves(self, step: int, scalars: dict[str, float]) -> None:
        if not self._has_axis:
            self._has_axis = True
            self._run.define_metric("overview/*", step_metric=_STEP)
        self._run.log(scalars | {_STEP: step}, commit=False)

    def log_report(self, report: Report) -> None:
        wandb = sys.modules["wandb"]
        rows = [[getattr(finding, column) for column in _COLUMNS] for finding in report.findings]
        media = {"findings": wandb.Table(_COLUMNS, rows), "report": wandb.Html(report.html(), inject=False)}
        for tag, (steps, values) in report.gradients.run.curves("overview/").items():
            peaks = [[int(steps[at]), float(values[at])] for at in peak_places(values, _MOST_POINTS)]
            name = tag.removeprefix("overview/")
            media[name] = wandb.plot.line(wandb.Table(["step", name], peaks), "step", name, title=tag)
        self._run.log({f"gradlight/{name}": each for name, each in media.items()}, commit=False)
        self._run.summary["gradlight/verdict"] = "\n".join(map(str, report.findings)) or "No findings."


class Mlflow(Tracker):
    name = "MLflow"

    def __init__(self, client: Any, run_id: str) -> None:
        self._client, self._run, self._names = client, run_id, MlflowNames()
        self._sending = deque[Any](maxlen=100)

    def log_curves(self, step: int, scalars: dict[str, float]) -> None:
        metric, now = sys.modules["mlflow"].entities.Metric, int(time.time() * 1000)
        metrics = [metric(self._names.of(tag, ()), value, now, step) for tag, value in scalars.items()]
        self._sending.append(self._client.log_batch(self._run, metrics, synchronous=False))

    def log_report(self, report: Report) -> None:
        for each in filter(None, self._sending):
            each.wait()
        findings = list(map(dataclasses.asdict, report.findings))
        self._client.set_tag(self._run, "gradlight.findings", ", ".join(each["kind"] for each in findings) or "none")
        self._client.log_dict(self._run, {"findings": findings}, "gradlight/findings.json")
        self._client.log_text(self._run, report.html(), "gradlight/report.html")


def active(name: str) -> Tracker | None:
    """The run that this process has begun with that library, which is never imported for it."""
    if name not in ("wandb", "mlflow"):
        raise ValueError(f"to must be 'wandb' or 'mlflow', but got {name!r}.")
    if (library := sys.modules.get(name)) is None:
        return None
    if name == "wandb":
        return Wandb(library.run) if library.run else None
    return Mlflow(library.MlflowClient(), run.info.run_id) if (run := library.active_run()) else None


class Trackers:
    """One that fails gets nothing more, and ends nothing."""

    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self._trackers = list(trackers)

    def __bool__(self) -> bool:
        return bool(self._trackers)

    def log_curves(self, record: StepRecord) -> None:
        self._each(lambda tracker: tracker.log_curves(record.step, record.overview))

    def finish(self, engine: Engine) -> None:
        """After the engine has been closed."""
        if self._trackers and engine.events.was_written and not engine.safety.forked:
            self._each(lambda tracker: tracker.log_report(Report(engine.events.folders[0])))

    def _each(self, action: Callable[[Tracker], None]) -> None:
        for tracker in tuple(self._trackers):
            try:
                action(tracker)
            except Exception as error:  # each library has errors of its own
                if strict():
                    raise
                self._trackers.remove(tracker)
                log.warning("gradlight: %s gets nothing more from this run (%s).", tracker.name, describe(error))
