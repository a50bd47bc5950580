"""The monitor's life during one run: the engine's client that samples updates and publishes them."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from gradlight.autograd.graph import backward_graph
from gradlight.board.graph import MAX_DRAWN_NODES, graph_event
from gradlight.board.stock_tabs import opening_event
from gradlight.checks.experimenting import ignores_all
from gradlight.course.reading import VitalsReader
from gradlight.engine.client import Client, OptimizerStep, Update
from gradlight.engine.engine import Engine
from gradlight.engine.optimizers import parameters_of
from gradlight.engine.peers import PeerFailed
from gradlight.events.text import Place
from gradlight.model.names import ModuleNames, known_names, matched_nowhere
from gradlight.model.source import user_place
from gradlight.monitor.afterwards import Afterwards
from gradlight.monitor.cadence import Cadence, CheckupSchedule, Plan
from gradlight.monitor.collector import LOSS_AND_RATE, StepCollector
from gradlight.monitor.evaluations import Evaluations
from gradlight.monitor.experiments import Experiments
from gradlight.monitor.history import Outbox
from gradlight.monitor.inbox import Parcel
from gradlight.monitor.logs import Logs
from gradlight.monitor.options import Options
from gradlight.monitor.publisher import Publisher
from gradlight.monitor.reactions import Reactions
from gradlight.monitor.record_maker import TAPS, Progress, RecordMaker
from gradlight.monitor.signal_set import SignalSet
from gradlight.monitor.step_record import StepRecord
from gradlight.monitor.trouble import LOOK
from gradlight.signals.base import Context, norms, trainable
from gradlight.signals.labels import Labels
from gradlight.signals.sample import HostSample, Sample
from gradlight.stats.tally import Tally
from gradlight.stats.transfer import HostCopy
from gradlight.taps.selection import Taps

_AFTER_A_RESTART = 40  # updates that rank 0 gets at once, as only it knows the course from before


class Monitor(Client):
    """Construction must come before a compiled model's first call, which fixes its hooks.

    Args:
        every_n_steps: what the option of that name stands for when it is None.
        on_record: gets each record on the training thread, at the same batch on every rank.
    """

    name = "the monitor"

    def __init__(
        self,
        engine: Engine,
        options: Options,
        every_n_steps: int,
        on_record: Callable[[StepRecord], None] | None = None,
    ) -> None:
        self._engine, self._options, self._model = engine, options, engine.loop.model
        self._cadence = Cadence(options.every_n_steps or every_n_steps, options.histogram_every_n_steps)
        self._checkups: CheckupSchedule | None = None
        self._plan, self._passes = Plan(), 0
        self._looks: Sequence[int] = ()  # the steps at which rank 0 has asked for a look inside
        self._collector: StepCollector | None = None  # while an update is measured
        self._taps: Taps | None = None
        self._evaluations: Evaluations | None = None
        self._logs, self._vitals = Logs(), VitalsReader(engine, options.follows_course)
        self._history, self.reactions = Outbox(engine, options.follows_course), Reactions(engine, options)
        engine.peers.listen(LOOK, self._on_look)
        self._backward_at: Place | None = None
        self._opened = self._saw_backward = self._patterns_checked = False
        self.publisher = Publisher(engine, on_record)
        engine.clients.append(self)
        afterwards = None if options.experiments else Afterwards.current
        wanted = options.experiments or (afterwards and options.diagnose and engine.loop.layout.rank == 0)
        self.experiments = (
            Experiments(engine, options.ignore, afterwards) if wanted and not ignores_all(options.ignore) else None
        )
        engine.safety.call(self.name, self._set_up, on_failure=self.give_up)

    def _set_up(self) -> None:
        options, safely = self._options, self._engine.safety.call
        labels = Labels(self._model, self._engine.loop.layout, options.params, options.exclude, options.group_by)
        self._context = Context(self._engine, labels, ModuleNames(self._model))
        self._the_collector = StepCollector(self._context, options.clipped_norm)
        self._signals = SignalSet(self._context, options)
        self._evaluations = Evaluations(self._context, self._signals.probes)
        self._maker = RecordMaker(self._engine, self._signals, options, self.reactions.add)
        self.publisher.open(self._maker)
        sinks = self._the_collector.on_gradient, self._the_collector.on_output, functools.partial(safely, TAPS)
        self._taps = safely(TAPS, Taps, self._model, options.taps, options.exclude, *sinks)

    def log(self, step: int, values: Mapping[str, float | Tensor]) -> None:
        self._logs.add(step, values)
        if self.name in self._engine.safety.off:  # no sample will take them
            self._logs = Logs()

    def deliver(self) -> None:
        """Waits for the records that are on their way, and hands them to `on_record`."""
        self._engine.safety.call(self.name, self.publisher.deliver, True, on_failure=self.give_up)

    # The moments

    def begin_update(self, update: Update) -> None:
        if not self._opened:
            self._open(update.first_step)
        plan = self._plan = self._plan_for(update.first_step)
        if self._engine.updates_overlap:
            plan |= self._plan_for(update.first_step + 1)
        if plan.measured:
            self._collector = self._the_collector
            self._collector.begin_update(plan, self._signals.active(plan))
        else:
            self._stop_collecting()
        self.reads_gradients, self.histograms = plan.measured, plan.histograms
        self._arm_taps(plan.sampled)
        if self._taps:
            self._taps.set_resting(not plan.sampled)

    def begin_batch(self, batch: Any, index: int) -> None:
        self._vitals.begin_batch(batch)
        if self._evaluations and self._checkups and not self._engine.loop.reports_batches:
            self._evaluations.begin_batch(batch)
        if self._collector:
            self._arm_taps(self._collector.plan.sampled)
            self._collector.on_batch(batch)

    def begin_evaluation(self, module: nn.Module, batch: Any) -> None:
        if self._evaluations:
            self._evaluations.begin_pass(module, batch)

    def before_backward(self, loss: Tensor) -> None:
        self._vitals.before_backward(loss)
        if self._evaluations:
            self._evaluations.before_backward()
        if self._collector:
            self._collector.before_backward(loss)
        if not self._saw_backward and self._options.graph and self._engine.loop.layout.rank == 0:
            self._engine.safety.call("the drawing of the backward graph", self._draw, loss)
        self._saw_backward = True
        self._passes += 1
        if not self._engine.updates:
            self._backward_at = user_place()

    def after_backward(self, loss: Tensor | None) -> None:
        self._engine.safety.call(LOSS_AND_RATE, self._vitals.after_backward, loss)
        if self._collector:
            self._collector.after_backward(loss)

    def after_foreign_backward(self) -> None:
        if self._collector:
            self._collector.after_foreign_backward()

    def discard_passes(self) -> None:
        self._vitals.discard_passes()
        if self._collector:
            self._collector.discard_passes()

    def begin_step(self, step: OptimizerStep) -> None:
        if self._collector:
            self._collector.begin_step(step)

    def before_clipping(self, step: OptimizerStep) -> None:
        if not self._patterns_checked:
            self._check_patterns()
        self._engine.safety.call(LOSS_AND_RATE, self._add_to_history, step)
        if self._collector:
            self._collector.before_clipping(step)

    def _add_to_history(self, step: OptimizerStep) -> None:
        self._history.add(vitals := self._vitals.at_step(step.optimizer))
        if vitals.stateless and not self._engine.updates and self._from_zero(vitals.step) and self._checkups:
            self._history.alert(_AFTER_A_RESTART)

    def before_update(self, step: OptimizerStep) -> None:
        if self._collector:
            self._collector.before_update(step)

    def end_step(self, step: OptimizerStep) -> None:
        if self._collector:
            self._collector.end_step(step)
        if self._options.stop_on and self._engine.loop.is_shared(step.optimizer):
            self.reactions.stop_if_due()

    def end_batch(self) -> None:
        if self._collector:
            self._collector.end_batch()
        if self._engine.loop.reports_batches:  # what runs between two batches is not training
            self._arm_taps(False)
        self.publisher.deliver()

    def end_update(self, update: Update) -> None:
        step, plan = self._engine.step, self._plan
        due = self._cadence.end(plan, self._from_zero(update.first_step), self._from_zero(step), set(update.stepped))
        plan, sample = plan._replace(sampled=due), self._take_sample(update)
        assert self._evaluations is not None
        progress = Progress(self._engine.updates + 1, self._passes, self._evaluations.updates, regular=False)
        if plan.checkup and self._checkups:
            self._evaluations.after_checkup()
            progress = progress._replace(regular=self._checkups.done(self._from_zero(step)))
        history = self._history.take() if plan.checkup or plan.trouble or self._history.is_due else None
        logs = self._logs.take(before=step) if self._logs.used else None
        if sample and plan.measured:
            merge = functools.partial(self._maker.record, step, plan, progress)
            self.publisher.publish(step, logs, history, sample, merge, optional=not (plan.sampled or plan.checkup))
        elif logs or history:
            self.publisher.publish(step, logs, history, urgent=self._history.is_alert)

    def between_batches(self) -> None:
        self.reactions.tell()

    def _take_sample(self, update: Update) -> Sample | None:
        if self._collector is None:
            return None
        sample, taps = self._collector.take_sample(), self._taps
        if taps and self._collector.plan.sampled:
            incomplete = self._engine.safety.call(TAPS, taps.finish) or []
            sample.names.update(incomplete=incomplete, taps=taps.names, required=taps.required)
        if not update.overtaken:
            self._stop_collecting()
        return sample

    def catch_up(self, state: Any) -> None:
        self._stop_collecting()
        self._cadence.skip_to(step := self._from_zero(self._engine.step))
        if self._checkups:
            self._checkups.done(step - 1)

    def drain(self) -> None:
        self.publisher.drain()

    def finish(self, failed: bool) -> None:
        self._stop_collecting()
        self._end_evaluation()
        last: Callable[[], Parcel] = functools.partial(Parcel, math.inf, None, None, None, [])
        with contextlib.suppress(RuntimeError) if failed else contextlib.nullcontext():  # the device may have failed
            last = self._last_parcel()
        records = None if failed or not self._checkups else self._last_records()
        never_stepped = self._checkups is not None and not self._engine.updates and not failed
        passes = self._passes if never_stepped else 0
        self.publisher.finish(last, functools.partial(self._maker.finish, passes, self._backward_at, records), failed)

    def _last_parcel(self) -> Callable[[], Parcel]:
        logs, history = self._logs.take() if self._logs.used else None, self._history.take()
        spoiled = self._nonfinite_weights()
        return lambda: Parcel(math.inf, None, logs() if logs else None, history(), spoiled())

    def _last_records(self) -> Callable[[], HostSample] | None:
        if self._engine.loop.layout.rank:
            return None
        assert self._evaluations is not None
        self._evaluations.finish()
        self._signals.probes.tell_between("on_end")
        return functools.partial(self._context.between.on_host, self._context.between.start_copy(), {})

    def _nonfinite_weights(self) -> Callable[[], list[str]]:
        """Of those that this rank is the one to count. The result waits for the device."""
        layout, tally = self._engine.loop.layout, Tally[str]()
        held = trainable(p for optimizer in self._engine.loop.optimizers for p in parameters_of(optimizer))
        if self._engine.updates:
            parts = layout.own_parts((p, layout.weight(p).detach()) for p in held if not p.is_meta)
            tally.add((self._engine.name_of(parameter), part) for parameter, part in parts)
        copy = HostCopy(tally.tensors())
        return lambda: [name for name, norm in norms(tally.table(copy)).items() if math.isnan(norm)]

    def close(self, failed: bool) -> None:
        self._end_evaluation()
        self._stop_collecting()
        if self._taps:
            self._taps.close()
        self.publisher.close(failed)

    def give_up(self) -> None:
        self._engine.peers.withdraw("patterns")
        self._engine.peers.withdraw("stop")
        self.publisher.give_up()
        self._end_evaluation()
        self._stop_collecting()

    # Helpers

    def _arm_taps(self, armed: bool) -> None:
        if self._taps:
            self._taps.armed = armed
            self._taps.wants_outputs = self._collector is not None and self._collector.wants_outputs

    def _end_evaluation(self) -> None:
        if self._evaluations:
            self._evaluations.close()

    def _stop_collecting(self) -> None:
        collector, self._collector, self.reads_gradients, self.histograms = self._collector, None, False, False
        self._arm_taps(False)
        if collector:
            collector.close()

    def _open(self, step: int) -> None:
        self._opened, loop = True, self._engine.loop
        if self._options.diagnose:
            last = None if loop.last_step is None else self._from_zero(loop.last_step)
            self._checkups = CheckupSchedule(self._from_zero(step), last, self._cadence.histogram_every)
        if loop.layout.rank == 0:
            self._engine.events.note_attempt(step)
            self._engine.safety.call("the HParams entry", self._write_opening)

    def _on_look(self, source: int, steps: Sequence[int]) -> None:
        self._looks = steps

    def _from_zero(self, step: int) -> int:
        """The schedules count updates from 0, whatever the x-axis does."""
        return step - self._engine.loop.counts_from

    def _plan_for(self, step: int) -> Plan:
        trouble, step = step in self._looks, self._from_zero(step)
        plan = self._cadence.plan(step)
        plan = plan._replace(trouble=True) if trouble else plan
        return self._checkups.added_to(plan, step) if self._checkups else plan

    def _write_opening(self) -> None:
        self._engine.events.write(opening_event(self._engine.loop.hyperparameters()), evidence=False)

    def _draw(self, loss: Tensor) -> None:
        if loss.requires_grad and len(nodes := backward_graph(loss, self._model).nodes) <= MAX_DRAWN_NODES:
            self._engine.events.write(graph_event(nodes), evidence=False)

    def _check_patterns(self) -> None:
        """Before the first update, when the explicit taps are known. Every rank raises, or none."""
        options, model = self._options, self._model
        explicit = self._taps.explicit_names if self._taps else []
        unmatched = [("taps", text) for text in self._taps.unmatched()] if self._taps else []
        for option in ("params", "exclude", "group_by"):
            for pattern in getattr(options, option):
                among_taps = option == "exclude" and any(map(pattern.matches, explicit))
                if not (pattern.optional or among_taps or pattern.names(model)):
                    unmatched.append((option, pattern.text))
        known = explicit + known_names(model, parameters=unmatched[0][0] != "taps") if unmatched else []
        if unmatched and not self._saw_backward:  # its explicit taps are not known yet
            return
        # A rank on which every pattern matches knows the answer, and need not wait for it.
        self._patterns_checked = True
        with contextlib.suppress(PeerFailed):
            ranks = self._engine.peers.gather("patterns", None, (unmatched, known), wait=bool(unmatched))
            self._engine.error = matched_nowhere(list(ranks.values())) if unmatched else None
