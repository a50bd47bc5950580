"""A guard's life during one `fit`: one check for each optimizer step."""

import contextlib
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlight.autograd import units
from gradlight.autograd.names import parameter_names
from gradlight.comm.messages import Incoming, watching
from gradlight.diagnosis.spikes import SpikeDetector
from gradlight.engine.host_group import HostGroup
from gradlight.engine.layout import Layout, local
from gradlight.engine.optimizers import parameters_of
from gradlight.engine.reading import Reading
from gradlight.engine.units import scaler_of
from gradlight.guard.evidence import RecentNorms, Update
from gradlight.guard.recorder import Incident, Recorder
from gradlight.guard.skipping import Buffers, skippable
from gradlight.guard.verdict import Verdict, judge
from gradlight.integrations.lightning._compat import is_a, logger_step, loss_scale
from gradlight.stats.tally import Tally
from gradlight.stats.transfer import HostCopy

_LAG = 2  # steps that several ranks leave a check unread, when they must not wait for their devices
_MOST_REPEATS = 10  # of one kind in a row that are recorded


@dataclass(frozen=True)
class Policy:
    on_nonfinite: str
    on_spike: str
    dirpath: str | None
    max_skips: int
    max_incidents: int
    max_bytes: int


@dataclass
class _Check:
    """One optimizer step's numbers, on their way to the host."""

    update: Update
    optimizer: int
    grads: Tally[str]
    others: Tally[str]  # the losses, and the loss scale
    copy: HostCopy


class Patrol:
    def __init__(
        self, trainer: pl.Trainer, policy: Policy, detector: Callable[[int], SpikeDetector], incidents: list[Incident]
    ) -> None:
        self._trainer, self._model, self._policy = trainer, trainer.lightning_module, policy
        self._detector, self._incidents = detector, incidents
        self._layout, self._peers = Layout.of(trainer, "GradientGuard"), HostGroup(trainer)
        logged = [logger.log_dir for logger in trainer.loggers if trainer.is_global_zero and not policy.dirpath]
        own = policy.dirpath or f"{next(filter(None, logged), trainer.default_root_dir)}/incidents"
        self.dirpath = self._peers.combine(own, lambda ranks: ranks[0])
        self._recorder = Recorder(
            trainer, self._layout, self._peers, self.dirpath, policy.max_incidents, policy.max_bytes
        )
        # A verdict before the update costs a wait for the device, which a guard that only reports must not pay.
        self._prompt = {policy.on_nonfinite, policy.on_spike} != {
            "report"
        } or trainer.strategy.root_device.type != "cuda"
        self._names = parameter_names(self._model)
        self._buffers, self._recent = Buffers(self._model), RecentNorms()
        self._update = Update(0, 0, 0)
        self._losses: list[Tensor] = []
        self._unread: deque[_Check] = deque()
        self._decided: dict[Optimizer, tuple[int, bool]] = {}  # (global step, whether to skip it)
        self._skips: dict[int, int] = {}
        self._repeats: dict[int, list[str]] = {}
        self._stepped, self._skipped = True, False
        self.stop_reason: str | None = None
        self.config: str | None = None
        self._synced = self._layout.replicas > 1 and any(isinstance(m, nn.SyncBatchNorm) for m in self._model.modules())
        self._hooks = contextlib.ExitStack()
        self._hooked: set[Optimizer] = set()
        self._hooks.enter_context(watching(self._received))

    def _received(self, source: int, destination: int, message: Incoming, waited: float) -> None:
        self._update.communicates |= self._layout.replica_of(source) != self._layout.replica_of(destination)

    def begin_batch(self, batch: Any, index: int) -> None:
        trainer = self._trainer
        for optimizer in set(trainer.optimizers) - self._hooked:
            self._hooked.add(optimizer)
            self._hooks.enter_context(skippable(optimizer, self._should_skip))
        if self._stepped:
            before = self._update.batches[0]["batch"] if self._update.batches else None
            self._update = Update(logger_step(trainer), trainer.global_step, trainer.current_epoch, before=before)
            self._update.communicates, self._stepped, self._losses = self._synced, False, []
            if self._prompt:
                self._buffers.save()
        self._update.step = logger_step(trainer)
        if self._policy.max_incidents:
            self._update.keep(batch, index, trainer.strategy.root_device)

    def saw_loss(self, loss: Tensor) -> None:
        self._losses.append(local(loss.detach()))
        self._update.true_units = units.is_set() or is_a(self._trainer.strategy, "GridStrategy")

    def check(self, optimizer: Optimizer) -> None:
        trainer, self._stepped = self._trainer, True
        if self._decided.get(optimizer, (None,))[0] == trainer.global_step:  # LBFGS is evaluating again
            return
        reading = Reading.shared(trainer, self._layout, optimizer, parameters_of(optimizer), histogram=False)
        grads, others = (
            reading.tally(lambda parameter: self._names.get(parameter, "(outside the module)")),
            Tally[str](),
        )
        scale = loss_scale(scaler) if (scaler := scaler_of(trainer)) else None
        others.add([("loss", loss) for loss in self._losses] + ([] if scale is None else [("scale", scale)]))
        self._losses = []
        copy = HostCopy([*grads.tensors(), *others.tensors()])
        self._unread.append(_Check(self._update, trainer.optimizers.index(optimizer), grads, others, copy))
        skip = False
        while self._unread and (self._prompt or self._can_read()):
            skip = self._judge(self._unread.popleft())
        self._decided[optimizer], self._skipped = (trainer.global_step, skip), self._skipped or skip

    def _can_read(self) -> bool:
        return self._unread[0].copy.ready if self._peers.size == 1 else len(self._unread) > _LAG

    def _should_skip(self, optimizer: Optimizer) -> bool:
        self.check(optimizer)  # in case it steps behind Lightning's back
        return self._decided[optimizer][1]

    def _judge(self, check: _Check) -> bool:
        """Returns whether to skip the step."""
        table, others = check.grads.table(check.copy), check.others.table(check.copy).summaries()
        self._recent.add(check.update.step, table)
        bad_loss = "loss" in others and others["loss"].nonfinite > 0
        scale = others["scale"].abs_max if "scale" in others else math.nan
        norms, bad_losses, (scale, *_) = zip(*self._peers.numbers([table.global_norm, bad_loss, scale]), strict=True)
        known_scale = None if math.isnan(scale) else scale
        verdict = judge(self._detector(check.optimizer), math.hypot(*norms), not any(bad_losses), known_scale)
        if verdict is None:
            self._skips[check.optimizer], self._repeats[check.optimizer] = 0, []
            return False
        # A pipeline's stages all know the loss, but only the last one computed it.
        ranks = [r for r, bad in enumerate(bad_losses) if bad and self._layout.stage_of(r) == self._layout.stages - 1]
        return self._act(check, verdict, ranks if self._peers.size > 1 else [], known_scale)

    def _act(self, check: _Check, verdict: Verdict, ranks: list[int], scale: float | None) -> bool:
        action = self._policy.on_spike if verdict.kind == "spike" else self._policy.on_nonfinite
        skips = self._skips[check.optimizer] = self._skips.get(check.optimizer, 0) + 1 if action != "report" else 0
        if action == "stop":
            self.stop_reason = f"the guard stopped the run at step {check.update.step}: {verdict}."
        elif skips >= self._policy.max_skips:
            action = "stop"
            self.stop_reason = (
                f"the guard stopped the run after skipping {skips} steps in a row, up to step {check.update.step}: "
                f"{verdict}. Replay the first of these incidents to find the cause."
            )
        repeats = self._repeats.setdefault(check.optimizer, [])
        if action == "stop" or repeats.count(verdict.kind) < _MOST_REPEATS:
            repeats.append(verdict.kind)
            facts = {"scale": scale, "optimizer": check.optimizer, "config": self.config}
            with self._buffers.as_saved(self._model) if self._prompt else contextlib.nullcontext():
                model = self._model if self._prompt else None
                incident = self._recorder.record(verdict, action, ranks, check.update, self._recent, facts, model)
            self._incidents.append(incident)
        return action != "report"

    def end_batch(self) -> None:
        if self._skipped:
            self._buffers.restore()
        self._skipped, self._decided = False, {}

    def finish(self) -> None:
        while self._unread:
            self._judge(self._unread.popleft())

    def close(self, failed: bool) -> None:
        self._hooks.close()
        self._recorder.close()
        if not failed:
            self._peers.close()
