"""The guard's life during one run: the engine's client that judges each optimizer step, and skips a bad one."""

import contextlib
import dataclasses
import logging
import math
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradlight.comm.errors import CommError
from gradlight.diagnosis.spikes import SpikeDetector
from gradlight.engine._compat import forget_overflow, loss_scale
from gradlight.engine.client import Client, OptimizerStep, Update
from gradlight.engine.engine import READING, Engine
from gradlight.engine.host_group import HostGroup
from gradlight.engine.layout import Layout
from gradlight.engine.reading import Reading
from gradlight.events.text import describe
from gradlight.guard.buffers import Buffers
from gradlight.guard.evidence import Evidence
from gradlight.guard.incident import Incident
from gradlight.guard.options import Policy
from gradlight.guard.recorder import Case, Recorder
from gradlight.guard.tracker import StepTracker
from gradlight.guard.verdict import Numbers, Verdict, judge
from gradlight.guard.weights import Weights
from gradlight.stats.tally import Tally
from gradlight.stats.transfer import HostCopy

log = logging.getLogger(__name__)

_LAG = 2  # steps that several ranks leave a check unread, when they must not wait for their devices
_MOST_REPEATS = 10  # of one kind in a row that are recorded
_OUTCOMES = {
    "skip": "The step was skipped.",
    "stop": "The step was skipped, and the run stops.",
    "report": "It was applied.",
}


@dataclass
class _Check:
    """One optimizer step's numbers, on their way to the host."""

    step: OptimizerStep
    evidence: Evidence
    grads: Tally[str]
    used: Tally[str]  # the gradients again, if code has changed them since
    buffers: Tally[str]
    others: Tally[str]  # the loss, and the loss scale

    def __post_init__(self) -> None:
        self.copy = HostCopy(t for tally in (self.grads, self.used, self.buffers, self.others) for t in tally.tensors())


class Guard(Client):
    """Construction is collective.

    Args:
        detectors: for each optimizer's index. They and `incidents` outlive a run.
        facts: more for each incident to carry.
    """

    name = "the guard"
    reads_gradients = True

    def __init__(
        self,
        engine: Engine,
        policy: Policy,
        detectors: dict[int, SpikeDetector],
        incidents: list[Incident],
        facts: dict[str, Any] | None = None,
    ) -> None:
        self._engine, self._loop, self._host = engine, engine.loop, engine.host_group()
        self._detectors, self.incidents, self._facts = detectors, incidents, facts or {}
        self.dirpath = self._host.combine(
            lambda: policy.dirpath, lambda ranks: ranks[0] or self._loop.incident_folder()
        )
        self._policy = dataclasses.replace(policy, dirpath=self.dirpath)
        # A verdict before the update costs a wait for the device, which a guard that only reports must not pay.
        self._prompt = {policy.on_nonfinite, policy.on_spike} != {"report"} or self._loop.device.type != "cuda"
        self._unread: deque[_Check] = deque()
        self._judged: OptimizerStep | None = None
        self._skips, self._repeats = Counter[int](), Counter[tuple[int, str]]()  # since each optimizer's last good step
        self._last_applied: int | None = None
        self._must_restore = self._weights_explained = False
        self._hooks = contextlib.ExitStack()
        self.stop_reason: str | None = None
        engine.clients.insert(0, self)  # the others must know by their turn whether a step is skipped
        engine.safety.call(self.name, self._set_up, on_failure=self.give_up)

    def _set_up(self) -> None:
        engine = self._engine
        self._weights, self._buffers = Weights(engine), Buffers(self._loop.model) if self._prompt else None
        self._tracker = self._hooks.enter_context(StepTracker(engine, self._policy, self._buffers))
        self._recorder = self._new_recorder(self._host, self._loop.layout)

    def _new_recorder(self, host: HostGroup, layout: Layout) -> Recorder:
        recorder = Recorder(self._engine, host, layout, self._policy, self._weights, self._buffers)
        self._hooks.callback(recorder.folder.close)
        return recorder

    def wait_for_disk(self) -> None:
        if self.name not in self._engine.safety.off:
            self._recorder.folder.wait()

    def weights_are_finite(self) -> bool:
        """Collective. It waits for the device."""
        found = self._engine.safety.call(self.name, self._nonfinite_weights, on_failure=self.give_up)
        return found is None

    # The moments

    def begin_update(self, update: Update) -> None:
        if self._recorder.folder.earlier:  # their steps may be trained again, and the report must know
            self._engine.events.note_attempt(update.first_step)
        self._tracker.begin_update()

    def begin_batch(self, batch: Any, index: int) -> None:
        self._tracker.begin_batch(batch, index)

    def after_backward(self, loss: Tensor | None) -> None:
        self._tracker.after_backward(loss)

    def begin_step(self, step: OptimizerStep) -> None:
        """An optimizer such as SAM moves the weights along the gradient that it finds, before it runs its closure."""
        if step.has_closure and self._prompt and not self._loop.reports_backward and self._loop.scaler is None:
            norm = step.early.tally(lambda _: "").table().global_norm if step.early else 0.0
            if not all(math.isfinite(theirs) for (theirs,) in self._host.numbers([norm])):
                self._check(step, step.early)

    def before_update(self, step: OptimizerStep) -> None:
        if self._judged is not step:
            edited = self._loop.edits_gradients(step.optimizer) or not self._loop.clips  # clipping makes no NaN
            self._check(step, step.unclipped, self._engine.used_gradients(step) if edited else None)

    def end_step(self, step: OptimizerStep) -> None:
        if self._judged is not step:  # a scaler left it out
            self._check(step, step.unclipped)
        if step.applied:
            self._last_applied = self._engine.step
        self._judged = None

    def end_batch(self) -> None:
        if self._must_restore and self._buffers:
            self._buffers.restore()
        self._must_restore = False
        self._tracker.end_batch()

    def on_exception(self, error: Exception) -> None:
        """The other ranks know nothing of it, so this one records it as if it were alone."""
        layout, evidence = self._loop.layout, self._tracker.evidence
        whole_step_is_here = layout.stages == 1 and not layout.sharded and not evidence.communicates
        if self._tracker.in_batch and whole_step_is_here and not isinstance(error, _NOT_THE_STEPS_FAULT):
            recorder = self._recorder if layout.size == 1 else self._new_recorder(HostGroup(0, 1, None), Layout())
            verdict, ranks = Verdict("exception", detail=f" {describe(error).rstrip('.')}"), [layout.rank]
            case = Case(verdict, "stop", "The run ends.", evidence, ranks if layout.size > 1 else [])
            case.facts = self._facts | {"scale": None, "optimizer": 0}
            self.incidents.append(recorder.record(case))

    def finish(self, failed: bool) -> None:
        while self._unread and not failed:
            self._judge(self._unread.popleft())
        if not failed and (names := self._nonfinite_weights()) is not None and not self._weights_explained:
            case = Case(self._weights_verdict(), "report", "The run is over.", self._tracker.evidence, layers=names)
            case.facts = self._facts | {"scale": None, "optimizer": 0}
            self.incidents.append(self._recorder.record(case))

    def close(self, failed: bool) -> None:
        self._hooks.close()
        if not failed:
            self._host.close()

    def give_up(self) -> None:
        self.reads_gradients = False
        self._host.fail_next_numbers()
        log.error(
            "gradlight: THE GUARD NO LONGER PROTECTS THIS RUN. From here on, a bad step is applied like any other."
        )

    # Judging

    def _check(self, step: OptimizerStep, gradients: Reading | None, used: Reading | None = None) -> None:
        if reason := self._engine.safety.off.get(READING):
            raise RuntimeError(f"it cannot read the gradients: {reason}")
        self._judged, name_of = step, self._engine.name_of
        evidence, loss = self._tracker.at_step()
        others: Tally[str] = Tally()
        scale = loss_scale(scaler) if (scaler := self._loop.scaler) else None
        others.add((name, value) for name, value in (("loss", loss), ("scale", scale)) if value is not None)
        grads = gradients.tally(name_of) if gradients else Tally[str]()
        edited = used.tally(name_of) if used and used is not gradients else Tally[str]()
        self._unread.append(
            _Check(step, evidence, grads, edited, self._buffers.read() if self._buffers else Tally(), others)
        )
        while self._unread and (self._prompt or self._can_read()):
            self._judge(self._unread.popleft())

    def _can_read(self) -> bool:
        return self._unread[0].copy.ready if self._host.size == 1 else len(self._unread) > _LAG

    def _judge(self, check: _Check) -> None:
        index, layout = check.step.index, self._loop.layout
        grads, used = check.grads.table(check.copy), check.used.table(check.copy)
        others = check.others.table(check.copy).summaries()
        self._recorder.recent.add(check.evidence.step, grads)
        poisoned = self._buffers.poisoned(check.buffers.table(check.copy)) if self._buffers and check.buffers else []
        spoiled = (
            [name for name, summary in used.summaries().items() if summary.nonfinite]
            if math.isnan(used.global_norm)
            else []
        )
        own = Numbers(
            grads.global_norm,
            "loss" in others and others["loss"].nonfinite > 0,
            bool(poisoned),
            bool(spoiled),
            others["scale"].abs_max if "scale" in others else math.nan,
        )
        ranks = [Numbers(*row) for row in self._host.numbers(own)]
        verdict = judge(self._detectors.setdefault(index, SpikeDetector(self._policy.spike_factor)), ranks)
        if verdict is None:
            del self._skips[index]
            self._repeats = Counter({key: count for key, count in self._repeats.items() if key[0] != index})
            return
        action = self._policy.on_spike if verdict.kind == "spike" else self._policy.on_nonfinite
        case = Case(verdict, action, _OUTCOMES[action], check.evidence)
        case.facts = self._facts | {"scale": None if math.isnan(own.scale) else own.scale, "optimizer": index}
        if verdict.kind == "nonfinite_buffer":
            case.layers, culprits = poisoned, [at for at, rank in enumerate(ranks) if rank.bad_buffer]
        else:  # a pipeline's stages all know the loss, but only the last one computed it
            case.layers = spoiled if verdict.detail else []
            culprits = [
                at for at, rank in enumerate(ranks) if rank.bad_loss and layout.stage_of(at) == layout.stages - 1
            ]
        case.ranks = culprits if layout.size > 1 else []
        self._act(check.step, case)

    def _nonfinite_weights(self) -> list[str] | None:
        """This rank's, or None if no rank has any."""
        names = self._weights.nonfinite()
        return names if any(count for (count,) in self._host.numbers([len(names)])) else None

    def _weights_verdict(self) -> Verdict:
        self._weights_explained = True
        if self._last_applied is None:
            return Verdict("nonfinite_weights", detail=", though no update has been applied yet")
        advice = ""
        if self._loop.precision == "16-true":
            advice = " (in float16, Adam's eps rounds to zero: use mixed precision or bf16)"
        return Verdict(
            "nonfinite_weights", detail=f" after the optimizer's update at step {self._last_applied}{advice}"
        )

    # Acting

    def _act(self, step: OptimizerStep, case: Case) -> None:
        at, stop = case.evidence.step, f"the guard stopped the run at step {case.evidence.step}"
        if case.verdict.kind != "spike" and not self._weights_explained:
            if self._prompt and (names := self._nonfinite_weights()) is not None:
                case.verdict, case.layers, case.ranks = self._weights_verdict(), names, []
                if case.action != "report":
                    case.action, case.outcome = "stop", "No skip can mend them, so the run stops."
            self._weights_explained |= case.action == "report" and self._loop.scaler is None
        self._skips[step.index] = 0 if case.action == "report" else self._skips[step.index] + 1
        if case.action == "stop":
            self.stop_reason = f"{stop}: {case.verdict}."
        elif (skips := self._skips[step.index]) >= self._policy.max_skips:
            case.action, case.outcome = "stop", _OUTCOMES["stop"]
            self.stop_reason = (
                f"the guard stopped the run after skipping {skips} steps in a row, up to step {at}: {case.verdict}. "
                "Replay the first of these incidents to find the cause."
            )
        if case.action != "report":
            step.skip = self._must_restore = True
            self._engine.stop_reason = self.stop_reason if case.action == "stop" else self._engine.stop_reason
        elif self._loop.scaler and not math.isfinite(case.verdict.norm):
            case.outcome = "The loss scaler left the step out."
        if step.skip and case.verdict.kind == "nonfinite_loss" and (scaler := self._loop.scaler):
            forget_overflow(scaler, step.optimizer)  # a bad batch says nothing about the scale
        self._repeats[step.index, case.verdict.kind] += 1
        if case.action == "stop" or self._repeats[step.index, case.verdict.kind] <= _MOST_REPEATS:
            self.incidents.append(self._recorder.record(case))


_NOT_THE_STEPS_FAULT = (CommError, MemoryError, torch.OutOfMemoryError, torch.distributed.DistError)
