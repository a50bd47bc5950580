"""Takes each optimizer step's numbers to the host, and has all ranks reach one verdict on them."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from gradlight.diagnosis.spikes import SpikeDetector
from gradlight.engine._compat import loss_scale
from gradlight.engine.client import OptimizerStep
from gradlight.engine.engine import Engine
from gradlight.engine.host_group import HostGroup
from gradlight.engine.reading import Reading
from gradlight.guard.buffers import Buffers
from gradlight.guard.evidence import Evidence, RecentNorms
from gradlight.guard.verdict import Case, Numbers, judge
from gradlight.stats.tally import Tally
from gradlight.stats.transfer import HostCopy

_LAG = 2  # steps that several ranks leave a check unread, when they must not wait for their devices


@dataclass
class _Check:
    """One optimizer step's numbers, on their way to the host."""

    step: OptimizerStep
    evidence: Evidence
    grads: Tally[str]
    used: Tally[str]  # the gradients again, if code may have changed them since
    buffers: Tally[str]
    others: Tally[str]  # the loss, and the loss scale

    def __post_init__(self) -> None:
        self.copy = HostCopy(t for tally in (self.grads, self.used, self.buffers, self.others) for t in tally.tensors())


class Checks:
    """The steps that have yet to be judged."""

    def __init__(
        self,
        engine: Engine,
        host: HostGroup,
        buffers: Buffers | None,
        detectors: dict[int, SpikeDetector],
        spike_factor: float,
    ) -> None:
        self._engine, self._loop, self._host, self._buffers = engine, engine.loop, host, buffers
        self._detectors, self._spike_factor = detectors, spike_factor
        self._unread: deque[_Check] = deque()
        self.recent = RecentNorms()

    def add(
        self, step: OptimizerStep, evidence: Evidence, loss: Tensor | None, grads: Reading | None, used: Reading | None
    ) -> None:
        """It does not wait for the device."""
        others: Tally[str] = Tally()
        scale = loss_scale(scaler) if (scaler := self._loop.scaler) else None
        others.add((name, value) for name, value in (("loss", loss), ("scale", scale)) if value is not None)
        first = grads.tally(self._engine.name_of) if grads else Tally[str]()
        second = used.tally(self._engine.name_of) if used and used is not grads else Tally[str]()
        buffers = self._buffers.read() if self._buffers else Tally[str]()
        self._unread.append(_Check(step, evidence, first, second, buffers, others))

    def verdicts(self, wait: bool) -> Iterator[tuple[OptimizerStep, Case | None]]:
        """Collective. Each step that can be judged by now, with its case if it is bad."""
        while self._unread and (wait or self._can_read()):
            check = self._unread.popleft()
            yield check.step, self._judge(check)

    def _can_read(self) -> bool:
        return self._unread[0].copy.ready if self._host.size == 1 else len(self._unread) > _LAG

    def _judge(self, check: _Check) -> Case | None:
        index, layout = check.step.index, self._loop.layout
        grads, used = check.grads.table(check.copy), check.used.table(check.copy)
        others = check.others.table(check.copy).summaries()
        self.recent.add(check.evidence.step, grads)
        poisoned = self._buffers.poisoned(check.buffers.table(check.copy)) if self._buffers and check.buffers else []
        bad_loss = "loss" in others and others["loss"].nonfinite > 0
        scale = others["scale"].abs_max if "scale" in others else None
        spoiled = math.isnan(used.global_norm)
        own = Numbers(grads.global_norm, bad_loss, bool(poisoned), spoiled, math.nan if scale is None else scale)
        ranks = [Numbers(*row) for row in self._host.numbers(own)]
        verdict = judge(self._detectors.setdefault(index, SpikeDetector(self._spike_factor)), ranks)
        if verdict is None:
            return None
        case = Case(verdict, check.evidence, optimizer=index, scale=scale)
        if verdict.kind == "nonfinite_buffer":
            case.layers, culprits = poisoned, [at for at, rank in enumerate(ranks) if rank.bad_buffer]
        else:  # a pipeline's stages all know the loss, but only the last one computed it
            last = (at for at in range(layout.size) if layout.stage_of(at) == layout.stages - 1)
            culprits = [at for at in last if ranks[at].bad_loss]
        if verdict.after_backward:
            case.layers = [name for name, summary in used.summaries().items() if summary.nonfinite]
        case.ranks = culprits if layout.size > 1 else []
        return case
