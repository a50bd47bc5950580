"""Takes what an update has measured from the training thread, and sends it to rank 0 from a thread of its own.

That thread waits for the device's copy, and launches nothing on a device. No thread waits for another rank, except to
answer the user's question for the latest record or the findings.
"""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from gradlight.checks.finding import Finding
from gradlight.course.vitals import Vitals
from gradlight.engine.engine import Engine
from gradlight.engine.peers import WAITS, PeerFailed
from gradlight.events.text import describe
from gradlight.monitor.inbox import SECONDS_FOR_A_FIRST_LOG, Inbox, Merge, Parcel
from gradlight.monitor.logs import Values
from gradlight.monitor.record_maker import Published, RecordMaker
from gradlight.monitor.step_record import StepRecord
from gradlight.signals.sample import Sample
from gradlight.stats.transfer import ASYNCHRONOUS

SHORT_WAIT = 2.0  # seconds, where the other ranks may have failed, or may have hours of work left
MOST_WAITING = 4  # parcels, each of which holds memory on the device. Past that, training waits for this rank's thread.


class Publisher:
    def __init__(self, engine: Engine, on_record: Callable[[StepRecord], None] | None) -> None:
        self._engine, self._peers, self._on_record = engine, engine.peers, on_record
        self._worker, self._sending = engine.worker("gradlight-publisher"), deque[Future[None]]()
        self._inbox: Inbox | None = None
        self._changed, self._failure = threading.Condition(), list[Exception]()
        self._asked = self._answered = -math.inf  # the step of this rank's last sample, and of the last answer
        # With an optimizer that only some ranks step, the others end an update only when they take their next step.
        self._may_lag = not all(map(engine.loop.is_shared, engine.loop.optimizers))
        self._waits = [SHORT_WAIT] if self._may_lag else list(WAITS)
        self._latest, self._findings, self._undelivered = StepRecord(-1, {}, {}), list[Finding](), deque[StepRecord]()
        self._timer: threading.Timer | None = None
        self._peers.listen("published", self._on_published)
        self._peers.listen("monitor failed", self._on_failure)
        self._peers.listen("may lag", self._on_lag)
        if self._may_lag and self._peers.rank:
            self._peers.post("may lag", True)

    def _on_lag(self, rank: int, _: Any) -> None:
        """That rank's next step may need this one, so its sample must not be waited for long."""
        self._may_lag, self._waits = True, [SHORT_WAIT]

    def open(self, maker: RecordMaker) -> None:
        if self._peers.rank == 0:
            inbox = self._inbox = Inbox(self._peers.size, maker, self._announce)
            self._peers.listen("parcel", lambda rank, parcel: self._settle(inbox.add, rank, parcel))
        self._peers.watch_absences(self._on_absence)

    # What users ask for

    @property
    def latest(self) -> StepRecord:
        self._wait_for_answer()
        return self._latest

    @property
    def findings(self) -> list[Finding]:
        self._wait_for_answer()
        return self._findings

    def _wait_for_answer(self) -> None:
        if self._engine.safety.forked:
            return
        self.drain()
        if not self._wait(lambda: self._answered >= self._asked, self._waits[0] if self._waits else 0):
            self._waits, self._asked = self._waits[1:], self._answered

    def _wait(self, done: Callable[[], bool], seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: done() or bool(self._failure) or 0 in self._peers.gone, seconds)

    def deliver(self, wait: bool = False) -> None:
        """Hands finished records to the loop. Lightning's callbacks decide on them, so there all ranks get one at the
        same batch."""
        if wait or (self._on_record is not None and self._peers.size > 1 and self._engine.loop.reports_batches):
            self._wait_for_answer()
        while self._on_record and self._undelivered:
            self._on_record(self._undelivered.popleft())
        if self._failure:
            raise self._failure[0]

    # Sending

    def publish(
        self,
        step: float,
        logs: Callable[[], Values] | None,
        history: Callable[[], list[Vitals]] | None,
        sample: Sample | None = None,
        merge: Merge | None = None,
        *,
        optional: bool = False,
        urgent: bool = False,
    ) -> None:
        """Nobody ever waits for the answer to an `optional` sample."""
        on_host = sample and functools.partial(sample.on_host, sample.start_copy(), dict(self._engine.safety.off))

        def parcel() -> Parcel:
            return Parcel(step, on_host() if on_host else None, logs and logs(), history and history(), [], optional)

        self._asked = step if sample and not optional else self._asked
        self._send(parcel, merge)
        self.drain(MOST_WAITING if self._engine.loop.device.type in ASYNCHRONOUS or not (sample or urgent) else 0)
        if sample and self._peers.size == 1:
            self.deliver()

    def _send(self, parcel: Callable[[], Parcel], merge: Merge | None = None) -> None:
        def send() -> None:
            if self._inbox:
                self._inbox.add(0, parcel(), merge)
                self._settle_now()
            else:
                self._peers.post("parcel", parcel())

        self._sending.append(self._submit(send))

    def drain(self, most: int = 0) -> None:
        """Waits for this rank's own thread and device, until no more than that many parcels are on their way."""
        while self._sending and (len(self._sending) > most or self._sending[0].done()):
            self._sending.popleft().result()

    def _submit(self, job: Callable[[], None]) -> "Future[None]":
        def guarded() -> None:
            try:
                if not self._failure:
                    job()
            except Exception as error:
                self._failure.append(error)
                self.give_up(describe(error))
            with self._changed:
                self._changed.notify_all()

        return self._worker.submit(guarded)

    # On rank 0

    def _settle(self, change: Callable[..., None] = lambda: None, *arguments: Any) -> None:
        """From any thread."""

        def job() -> None:
            change(*arguments)
            self._settle_now()

        self._submit(job)

    def _settle_now(self) -> None:
        assert self._inbox is not None
        self._inbox.settle()
        if self._peers.size > 1 and self._inbox.awaits_first_logs and not self._timer:
            self._timer = threading.Timer(SECONDS_FOR_A_FIRST_LOG, self._settle)
            self._timer.daemon = True
            self._timer.start()

    def _announce(self, step: float, published: Published | None) -> None:
        self._peers.post("published", (step, published), range(self._peers.size))

    # Receiving, on any thread

    def _on_published(self, _: int, answer: tuple[float, Published | None]) -> None:
        with self._changed:
            self._answered, published = max(self._answered, answer[0]), answer[1]
            if published is not None:
                self._latest = self._latest if published.record is None else published.record
                self._findings = published.findings
                self._undelivered += [published.record] if self._on_record and published.record is not None else []
            self._changed.notify_all()

    def _on_failure(self, source: int, reason: str) -> None:
        if self._peers.rank == 0 and source:
            self._peers.post("monitor failed", reason, range(1, self._peers.size))
        with self._changed:
            self._failure.append(PeerFailed(reason))
            self._changed.notify_all()

    def _on_absence(self, ranks: set[int]) -> None:
        if self._inbox:
            self._settle(self._inbox.note_absent, ranks)
        with self._changed:
            self._changed.notify_all()

    # The end

    def finish(self, last: Callable[[], Parcel], last_word: Callable[[list[str]], Published], failed: bool) -> None:
        """Rank 0 waits for the samples and numbers of the steps that it has taken itself, and for no more."""
        self._send(last)
        if failed and futures.wait(self._sending, SHORT_WAIT).not_done:  # the device may be waiting for a dead rank
            self._sending.clear()
            self._asked = self._answered
            return
        self.drain()
        self._asked = self._asked if failed else math.inf
        if inbox := self._inbox:
            self._wait(lambda: not inbox.holds_samples, SHORT_WAIT if failed or self._may_lag else WAITS[0])
            layout = self._engine.loop.layout
            spread = layout.sharded or layout.stages > 1 or layout.rank_local  # the others have weights of their own
            self._wait(lambda: inbox.all_have_ended if spread else not inbox.holds_numbers, SHORT_WAIT)
            self._submit(lambda: inbox.settle(final=True))
            self._submit(lambda: self._announce(math.inf, last_word(list(dict.fromkeys(inbox.spoiled))))).result()
        self.deliver()

    def give_up(self, reason: str = "it was switched off") -> None:
        if not any(isinstance(each, PeerFailed) for each in self._failure):
            ranks = (0,) if self._peers.rank else range(self._peers.size)
            self._peers.post("monitor failed", f"on rank {self._peers.rank}, {reason}", ranks)
            self._on_failure(0, reason)

    def close(self, failed: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._worker.close(SHORT_WAIT if failed else None)
