"""Takes each optimizer step's numbers to the host, and has all ranks reach one verdict on them."""

import cmath
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from gradlight.course.reading import DeviceVitals
from gradlight.course.vitals import Vitals, merged
from gradlight.engine._compat import loss_scale
from gradlight.engine.client import OptimizerStep
from gradlight.engine.engine import Engine
from gradlight.engine.layout import Layout
from gradlight.engine.peers import Unanswered
from gradlight.engine.reading import Reading
from gradlight.engine.units import unscale
from gradlight.events.history import UNKNOWN
from gradlight.guard.agreement import Agreement
from gradlight.guard.buffers import Buffers
from gradlight.guard.evidence import Evidence, RecentNorms
from gradlight.guard.memory import Memory
from gradlight.guard.options import Policy
from gradlight.guard.spikes import judge_finite, note_nonfinite
from gradlight.guard.steering import Action
from gradlight.guard.verdict import Case, Numbers, not_finite
from gradlight.stats.columns import NONFINITE
from gradlight.stats.tally import Tally
from gradlight.stats.transfer import HostCopy

_LAG = 2  # steps by which a verdict may trail. It is fixed, as all ranks must judge a step at the same point.


@dataclass
class Check:
    """One optimizer step's numbers, on their way to the host."""

    step: OptimizerStep
    evidence: Evidence
    grads: Tally[str]
    used: Tally[str]  # the gradients again, if code may have changed them since
    buffers: Tally[str]
    loss: Tensor | None
    scale: Tensor | None  # the loss scale
    on_device: bool  # whether `buffers` is from `Buffers.read_poison`, so that the device could judge it
    vitals: DeviceVitals
    action: Action | None = None  # what `on_divergence` does at this step, once it is judged

    def __post_init__(self) -> None:
        numbers = [number for number in (self.loss, self.scale) if number is not None]
        numbers += [*self.vitals.tensors(), *([self.vitals.comparison.table()] if self.vitals.comparison else [])]
        self.copy = HostCopy([*self.grads.tensors(), *self.used.tensors(), *self.buffers.tensors(), *numbers])

    def not_finite(self, tally: Tally[str]) -> list[str]:
        """The keys of one of its tallies whose values are not finite."""
        if not tally:
            return []
        table = tally.table(self.copy)
        return [table.keys[place] for place in table.rows[:, NONFINITE].nonzero()[0]]


class Checks:
    """The steps that have yet to be judged."""

    def __init__(
        self, engine: Engine, host: Agreement, buffers: Buffers | None, memory: Memory, policy: Policy
    ) -> None:
        self._engine, self._loop, self._host, self._buffers = engine, engine.loop, host, buffers
        self._memory, self._policy = memory, policy
        self._unread: deque[Check] = deque()
        self.recent, self.unanswered = RecentNorms(), ""

    def add(
        self,
        step: OptimizerStep,
        evidence: Evidence,
        loss: Tensor | None,
        grads: Reading | None,
        used: Reading | None,
        on_device: bool,
        vitals: DeviceVitals,
    ) -> Check:
        """Queues a step for judging, and starts to copy its numbers to the host. It does not wait for the device."""
        scale = loss_scale(scaler) if (scaler := self._loop.scaler) else None
        if not self._loop.is_shared(step.optimizer):
            grads, used = self.read_all(step.optimizer), None
        first = grads.named(self._engine.names_of(grads.owners)) if grads else Tally[str]()
        second = used.named(self._engine.names_of(used.owners)) if used and used is not grads else Tally[str]()
        buffers: Tally[str] = Tally()
        if self._buffers:
            buffers = self._buffers.read_poison() if on_device else self._buffers.read()
        check = Check(
            step, evidence, first, second, buffers, loss, None if scale is None else scale.clone(), on_device, vitals
        )
        self._unread.append(check)
        return check

    def verdicts(self, wait: bool) -> Iterator[tuple[Check, Case | None]]:
        """Collective. Each step that can be judged by now, with its case if it is bad."""
        while self._unread and (wait or self._can_read()):
            check = self._unread.popleft()
            try:
                case = self._judge(check)
            except Unanswered as reason:  # every rank goes ahead, as it would without a guard
                case, self.unanswered = None, str(reason)
            yield check, case

    def forget(self) -> None:
        self._unread.clear()

    def host_for(self, optimizer: Optimizer) -> Agreement:
        """Ranks meet at the steps of the same optimizer. One that is not shared is each rank's own affair."""
        if not self._loop.is_shared(optimizer):
            return Agreement()
        shared = (each for each in self._loop.optimizers if self._loop.is_shared(each))
        self._host.topic = next((place for place, each in enumerate(shared) if each is optimizer), None)
        return self._host

    def read_all(self, optimizer: Optimizer) -> Reading:
        """Also the gradients that are usually left to the first replica."""
        return Reading(Layout(), optimizer, unscale(self._loop.scaler, optimizer), False)

    def _can_read(self) -> bool:
        return self._unread[0].copy.ready if self._host.size == 1 else len(self._unread) > _LAG

    def _poisoned(self, check: Check) -> list[str]:
        if check.on_device:
            return check.not_finite(check.buffers)
        return self._buffers.poisoned(check.buffers.table(check.copy)) if self._buffers and check.buffers else []

    def _judge(self, check: Check) -> Case | None:
        index, layout = check.step.index, self._loop.layout
        grads = check.grads.table(check.copy)
        host = self.host_for(check.step.optimizer)
        if host is self._host:
            self.recent.add(check.evidence.step, grads)
        poisoned, spoiled = self._poisoned(check), check.not_finite(check.used)
        bad_loss = check.loss is not None and not cmath.isfinite(check.copy[check.loss].item())
        scale = None if check.scale is None else check.copy[check.scale].item()
        if host is not self._host:  # If all ranks step it after all, only their gradients are sure to be the same.
            bad_loss, poisoned = False, []
        own = Numbers(grads.global_norm, bad_loss, bool(poisoned), bool(spoiled), math.nan if scale is None else scale)
        own = own._replace(vitals=check.vitals.on_host(check.copy, check.copy))
        ranks: dict[int, Numbers] = host.by_rank(own)
        if 0 not in ranks and not layout.sharded:  # it has run out of batches under `join()`, so the next one reads
            if host.rank == min(ranks) and self._buffers:  # without those, the verdict comes too late for the gradients
                reading = self.read_all(check.step.optimizer)
                own = own._replace(norm=reading.named("" for _ in reading.owners).table().global_norm)
            ranks = host.by_rank(own)
        norm = math.hypot(*(rank.norm for rank in ranks.values()))
        update = merged({at: rank.vitals for at, rank in ranks.items() if rank.vitals})
        verdict, recovers = not_finite(norm, list(ranks.values())), False
        if verdict:
            note_nonfinite(self._memory, index, update)
        elif math.isfinite(norm):
            if host is not self._host:  # its loss is this rank's own
                update = Vitals(update.step, UNKNOWN)
            verdict, recovers, check.action = judge_finite(self._memory, self._policy, index, norm, update)
        if verdict is None:
            return None
        case = Case(verdict, check.evidence, optimizer=index, scale=scale, recovers=recovers)
        case.alone, case.records = len(ranks) < layout.size, host.rank == min(ranks)
        if verdict.kind == "nonfinite_buffer":
            case.layers, culprits = poisoned, [at for at, rank in ranks.items() if rank.bad_buffer]
        else:  # a pipeline's stages all know the loss, but only the last one computed it
            culprits = [at for at, rank in ranks.items() if rank.bad_loss and layout.stage_of(at) == layout.stages - 1]
        if verdict.after_backward:
            case.layers = spoiled
        case.ranks = [] if layout.size == 1 else culprits if host is self._host else [layout.rank]
        return case
