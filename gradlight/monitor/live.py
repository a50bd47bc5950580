"""Findings while the run trains. They come from the same code as a report's, on the events as they are written."""

import logging
import math
import time
from collections import deque

from gradlight.diagnosis import EPISODES, diagnose
from gradlight.diagnosis.base import Finding
from gradlight.engine.engine import Engine
from gradlight.events.gradients import Gradients
from gradlight.events.reader import RecentRun
from gradlight.events.text import printable
from gradlight.monitor.step_record import StepRecord

log = logging.getLogger(__name__)

# At first every check-up is judged. Later, that may take only a small share of the time, which matters to tiny models.
EAGER_UPDATES, TIME_SHARE = 500, 1e-3


class LiveFindings:
    """Runs on rank 0, on the publisher's thread."""

    def __init__(self, engine: Engine, on: bool) -> None:
        self._engine, self._on, self._run = engine, on, RecentRun()
        self._events: deque[bytes] = deque(maxlen=1000)
        self._findings: list[Finding] = []
        self._logged: set[tuple[str, ...]] = set()
        self._was_finite, self._rested_at = True, 0.0
        if on:
            engine.events.listeners.append(self._events.append)

    def update(self, judge: bool, record: StepRecord | None = None, final: bool = False) -> list[Finding]:
        """The findings so far. A run's first NaN is judged at once, without waiting for a check-up."""
        if judge and not final and self._engine.updates > EAGER_UPDATES:
            judge = time.monotonic() >= self._rested_at
        if record is not None and self._was_finite and math.isnan(record.grad_norm or 0):
            judge, self._was_finite = True, False
        if self._on:
            self._engine.safety.call("the diagnosis during training", self._update, judge, final)
        return self._findings

    def _update(self, judge: bool, final: bool) -> None:
        while self._events:
            self._run.add(self._events.popleft())
        if not judge:
            return
        start = time.thread_time()
        diagnosis = diagnose(Gradients(self._run), final=final)
        self._rested_at = time.monotonic() + (time.thread_time() - start) / TIME_SHARE
        kinds = {finding.kind for finding in diagnosis.findings} | diagnosis.explained
        forgotten = [each for each in self._findings if each.kind in EPISODES and each.kind not in kinds]
        self._findings = [*diagnosis.findings, *forgotten]
        for finding in diagnosis.findings:
            # Where a condition starts may move as it spreads, which is no news. Two dead layers are two findings.
            several = sum(other.kind == finding.kind for other in diagnosis.findings) > 1
            key = (finding.kind, *finding.layers[:1])
            if key not in self._logged and (several or (finding.kind,) not in self._logged):
                log.warning("gradlight: %s: %s", finding.kind, printable(finding.message))
            self._logged |= {key, (finding.kind,)}
