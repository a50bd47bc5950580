"""Takes samples from the training thread, merges them over ranks, and writes them.

A worker thread does the waiting: for the device's copy, and for the other ranks, over gloo. It launches
nothing on a device.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import lightning.pytorch as pl
import torch

from gradlight.board.stock_tabs import opening_event
from gradlight.engine.host_group import HostGroup, Part, Whole
from gradlight.engine.layout import Layout
from gradlight.engine.units import scaler_of
from gradlight.engine.worker import Worker
from gradlight.events import encoding, tags
from gradlight.integrations.lightning.destination import Events, hyperparameters, other_loggers
from gradlight.monitor.sample import HostSample, Sample
from gradlight.monitor.signals.base import Signal
from gradlight.monitor.step_record import StepRecord, as_event
from gradlight.stats.columns import COUNT

log = logging.getLogger(__name__)


class Publisher:
    def __init__(self, trainer: pl.Trainer, layout: Layout, signals: Sequence[Signal]) -> None:
        self._trainer, self._layout, self._signals = trainer, layout, signals
        self._peers = HostGroup(trainer)
        self.events = Events.open(trainer)
        if layout.rank == 0:
            self.events.write(opening_event(hyperparameters(trainer)))
        self._loggers = other_loggers(trainer)
        self._worker = Worker("gradlight-publisher")
        self._undelivered: deque[Future[StepRecord]] = deque()
        self.newest: Future[StepRecord] | None = None
        self._described: dict[str, set[str]] = defaultdict(set)
        self._silent_taps: set[str] = set()

    def combine(self, part: Part, merge: Callable[[list[Part]], Whole]) -> Whole:
        """`HostGroup.combine`, in its turn among the samples."""
        return self._worker.submit(lambda: self._peers.combine(part, merge)).result()

    def publish(self, step: int, sample: Sample) -> None:
        copy = sample.start_copy()
        self.newest = self._worker.submit(
            lambda: self._peers.combine(sample.measured(copy), lambda ranks: self._record(step, ranks))
        )
        self._undelivered.append(self.newest)
        if self._trainer.strategy.root_device.type != "cuda":
            self.deliver(wait=True)

    def deliver(self, wait: bool) -> None:
        """Hands finished records to Lightning, which must happen on the training thread."""
        while self._undelivered and (wait or self._undelivered[0].done()):
            record = self._undelivered.popleft().result()
            if record.grad_norm is not None:
                self._trainer.callback_metrics[tags.GRAD_NORM] = torch.tensor(record.grad_norm, device="cpu")
            for logger in tuple(self._loggers):
                try:
                    logger.log_metrics(record.scalars, step=record.step)
                except Exception as error:  # for instance a full disk, or a tag that this logger forbids
                    self._loggers.remove(logger)
                    log.warning("gradlight: %s gets no more statistics (%s).", type(logger).__name__, error)

    def close(self, failed: bool) -> None:
        """After a failure the other ranks may be gone, so nothing waits long for them."""
        finished = self._worker.close(timeout=2.0 if failed else None)
        self.events.conclude = bool(self._described)
        self.events.close()
        if finished and not failed:
            self._peers.close()

    def _record(self, step: int, ranks: list[HostSample]) -> StepRecord:
        """Runs on rank 0."""
        whole = HostSample.merged(ranks, self._layout)
        others = {}
        for tag, family in ((tags.GRAD_NORM, "grad"), (tags.GRAD_NORM_CLIPPED, "clipped")):
            if family in whole.tables:
                others[tag] = whole.tables[family].global_norm
        for signal in self._signals:
            others |= signal.scalars(whole)
        record = StepRecord(step, whole.shown("grad"), whole.table("tap"), others)
        self._describe(step, whole, ranks)
        self.events.write(as_event(record))
        return record

    def _describe(self, step: int, whole: HostSample, ranks: list[HostSample]) -> None:
        """Says what the numbers cannot: the model's order, and what had no gradient."""
        manifest = {kind: whole.names.get(kind, []) for kind in ("params", "taps", "groups")}
        grads = whole.table("grad")
        known = {"measured": grads.keys, **manifest}
        if not all(self._described[kind].issuperset(names) for kind, names in known.items()):
            for kind, names in known.items():
                self._described[kind].update(names)
            stages = {
                name: stage
                for rank, part in enumerate(ranks)
                if (stage := self._layout.stage_of(rank))
                for kind in manifest
                for name in part.names.get(kind, ())
            }
            counts = dict(zip(grads.keys, map(int, grads.rows[:, COUNT]), strict=True))
            facts = {"stages": stages, "counts": counts, "loss_scaling": scaler_of(self._trainer) is not None}
            self.events.write(encoding.event(step, encoding.note(tags.MANIFEST, manifest | facts)))
        fired = {*whole.table("tap").keys, *whole.names.get("broken", ()), *self._silent_taps}
        if "grad" in whole.tables and (silent := [n for n in whole.names.get("required", ()) if n not in fired]):
            self._silent_taps.update(silent)
            log.warning(
                "gradlight: no gradient passed these taps in step %d: %s. A module that did not run, that nothing "
                "trainable precedes, or that was compiled before fit has none. 'optional:' silences this.",
                step,
                ", ".join(map(repr, silent)),
            )
