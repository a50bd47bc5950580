"""One replica's part of a recorded step, run again on a copy of the module with nothing updated."""

import contextlib
import copy
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlight.autograd.names import parameter_names
from gradlight.autograd.owners import running_modules
from gradlight.autograd.pytree import tensors_in
from gradlight.autograd.units import scaled_by
from gradlight.comm.messages import Incoming, watching
from gradlight.comm.scope import Scope, cross_rank
from gradlight.engine.layout import Layout
from gradlight.engine.optimizers import parameters_of
from gradlight.guard.evidence import sizes
from gradlight.guard.packing import random_state, set_random_state, unpack
from gradlight.guard.replay.growth import Growth
from gradlight.guard.replay.site import Locator, Site
from gradlight.guard.replay.taint import Origin, Taint
from gradlight.guard.storage import Stored
from gradlight.integrations.lightning._compat import replaced
from gradlight.integrations.lightning.pipeline.batches import batch_size, cut, spans
from gradlight.integrations.lightning.replay import stand_in
from gradlight.integrations.lightning.rules import GradientRules, attached
from gradlight.stats.tally import summarize


class Part(NamedTuple):
    """One micro-batch's share of a spike."""

    norm: float
    where: Site
    gain: float  # of the node that multiplied the gradient the most
    gain_site: Site
    swelling: float  # how many times larger than the step before's the batch's values are


@dataclass
class Outcome:
    culprits: list[Origin] = field(default_factory=list)
    grads: dict[str, Tensor] = field(default_factory=dict)  # this replica's share of the step's, for a spike
    parts: list[Part] = field(default_factory=list)
    order: list[str] = field(default_factory=list)


class Rerun:
    """A pipeline's stages all run here, one micro-batch at a time, each with its own rank's random numbers."""

    def __init__(self, stored: Stored, module: pl.LightningModule, replica: int, rules: GradientRules | None) -> None:
        self._facts, self._replica, self._rules = stored.summary, replica, copy.deepcopy(rules)
        self._layout = Layout(**self._facts["layout"])
        self._ranks = [self._layout.rank_of(stage, replica) for stage in range(self._layout.stages)]
        self._files = [stored.load(f"rank_{rank}.pt") for rank in self._ranks]
        if reasons := [file["unsaved"] for file in self._files if "unsaved" in file]:
            raise ValueError(f"{stored.folder} cannot be replayed: its batch was not saved, as {reasons[0]}.")
        self._model = stand_in(stored, module, self._ranks[0], [file["states"] for file in self._files])
        self._names = parameter_names(self._model)
        self._scale = self._facts["scale"] or 1.0
        self._locator, self._stage = Locator(), 0
        self._taint, self._growth = Taint(self._locator), Growth(self._locator)
        self._random: list[Any] = []
        self._outcome = Outcome()

    def run(self) -> Outcome:
        model = self._model
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self._taint.mark([tensor], Site(self._ranks[0], phase="weights", module=name))
        with contextlib.ExitStack() as stack:
            stack.enter_context(running_modules(model, self._entered))
            stack.enter_context(scaled_by(*[self._layout.replicas * self._scale] * self._facts["true_units"]))
            if self._rules:
                stack.enter_context(attached(self._rules, model))
            for optimizer in model.trainer.optimizers:
                stack.enter_context(
                    replaced(optimizer, "step", lambda closure=None, o=optimizer: self._step(o, closure))
                )
            stack.enter_context(watching(self._received, self._taint.sent))
            for parameter in filter(lambda p: p.requires_grad, self._names):
                parameter.register_hook(self._taint.blame)
            for place, saved in enumerate(zip(*(unpack(file["batches"]) for file in self._files), strict=True)):
                self._run_batch(place, saved)
        self._outcome.culprits = self._taint.culprits
        self._outcome.order = [self._names[leaf] for leaf in self._growth.order if leaf in self._names]
        return self._outcome

    def _run_batch(self, place: int, saved: tuple[dict[str, Any], ...]) -> None:
        model: Any = self._model
        batch = model.transfer_batch_to_device(saved[0]["batch"], model.device, 0)
        self._random, self._stage = [each["random"] for each in saved], 0
        set_random_state(self._random[0], model.device)
        split = self._facts["microbatches"] > 1 or self._layout.stages > 1
        inputs, targets = model.split_batch(batch) if split else (batch, None)
        size = batch_size(inputs) if split else 1
        for index, span in enumerate(spans(size, self._facts["microbatches"])):
            self._locator.current = Site(self._ranks[0], place, index)
            own = cut(batch, span, size) if split else batch
            self._taint.mark(tensors_in(own), Site(self._ranks[0], place, index, "batch"))
            share = len(span) / size / self._facts["accumulate"]
            halves = cut(inputs, span, size), cut(targets, span, size)
            with replaced(model, "split_batch", lambda _, halves=halves: halves) if split else contextlib.nullcontext():
                self._run_one(own, saved[0]["index"], share)

    def _run_one(self, batch: Any, index: int, share: float) -> None:
        model, spike = self._model, self._facts["kind"] == "spike"
        pairs = zip(sizes(batch), self._files[0]["usual_sizes"], strict=False)
        self._swelling = max((now / usual for now, usual in pairs if usual > 0), default=0.0)
        self._growth.largest = (0.0, Site())

        def backward(scope: Scope, loss: Tensor | None, *args: Any, **kwargs: Any) -> None:
            self._taint.blame(loss)
            if (root := scope.join(loss) * (share * self._scale)).requires_grad:
                if spike:
                    self._growth.watch(root)
                with torch.autocast(model.device.type, enabled=False):
                    root.backward(*args, **kwargs)

        with (
            self._scope() as scope,
            self._taint,
            replaced(model, "manual_backward", lambda *a, **k: backward(scope, *a, **k)),
        ):
            with model.trainer.precision_plugin.train_step_context():
                output: Any = model.training_step(batch, index)
            if model.automatic_optimization:
                backward(scope, output.get("loss") if isinstance(output, dict) else output)
        if model.automatic_optimization:
            self._step(model.trainer.optimizers[0])
            model.zero_grad()

    def _scope(self) -> contextlib.AbstractContextManager[Scope]:
        return cross_rank() if self._facts["communicates"] else contextlib.nullcontext(Scope(None))

    def _step(self, optimizer: Optimizer, closure: Any = None) -> Any:
        """In place of the update: notes this micro-batch's share of the gradient."""
        loss = closure() if closure else None
        if (
            self._facts["kind"] == "spike"
            and self._model.trainer.optimizers.index(optimizer) == self._facts["optimizer"]
        ):
            unit = self._scale * self._layout.replicas
            grads = {
                self._names[p]: p.grad.to_dense().cpu() / unit
                for p in parameters_of(optimizer)
                if p.grad is not None and p in self._names
            }
            norm = math.hypot(*(summary.norm for summary in summarize(grads.values())))
            where = Site(self._ranks[0], self._locator.current.batch, self._locator.current.microbatch)
            self._outcome.parts.append(Part(norm, where, *self._growth.largest, self._swelling))
            self._outcome.grads |= {name: grad + self._outcome.grads.get(name, 0) for name, grad in grads.items()}
        return loss

    def _entered(self, name: str) -> None:
        stage = self._facts["stage_of"].get(name, self._stage)
        if stage != self._stage:
            self._random[self._stage], self._stage = random_state(self._model.device), stage
            set_random_state(self._random[stage], self._model.device)
        self._locator.move(module=name, rank=self._ranks[stage])

    def _received(self, source: int, destination: int, message: Incoming, waited: float) -> None:
        self._taint.mark(message.tensors, self._locator.here(f"receiving from rank {source}"), remote=True)
