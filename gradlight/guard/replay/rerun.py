"""One replica's part of a recorded step, run again on a copy of the module with nothing updated."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradlight.autograd.names import parameter_names
from gradlight.autograd.owners import running_modules
from gradlight.autograd.pytree import tensors_in
from gradlight.autograd.units import scaled_by
from gradlight.comm.messages import Incoming, watching
from gradlight.comm.scope import Scope, cross_rank
from gradlight.engine.layout import Layout
from gradlight.events.text import describe
from gradlight.guard.evidence import sizes
from gradlight.guard.packing import random_state, set_random_state, unpack
from gradlight.guard.replay.growth import Growth
from gradlight.guard.replay.site import Locator, Site
from gradlight.guard.replay.stand_in import StandIn, States
from gradlight.guard.replay.taint import Origin, Taint
from gradlight.guard.storage import Stored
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
    error: str | None = None  # what the step raised


class Rerun:
    """A pipeline's stages all run here, one micro-batch at a time, each with its own rank's random numbers."""

    def __init__(self, stored: Stored, stand_in: Callable[[int, list[States]], StandIn], replica: int) -> None:
        self._facts = stored.summary
        self._layout = Layout(**self._facts["layout"])
        self._ranks = [self._layout.rank_of(stage, replica) for stage in range(self._layout.stages)]
        self._files = [stored.load(f"rank_{rank}.pt") for rank in self._ranks]
        if reasons := [file["unsaved"] for file in self._files if "unsaved" in file]:
            raise ValueError(f"{stored.folder} cannot be replayed: its batch was not saved, as {reasons[0]}.")
        self._loop = stand_in(self._ranks[0], [file["states"] for file in self._files])
        self._model = self._loop.model
        self._names = parameter_names(self._model)
        self._scale = self._facts["scale"] or 1.0
        self._locator, self._stage = Locator(), 0
        self._taint, self._growth = Taint(self._locator), Growth(self._locator)
        self._random: list[Any] = []
        self._outcome = Outcome()

    def run(self) -> Outcome:
        model = self._model
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if not is_lazy(tensor):
                self._taint.mark([tensor], Site(self._ranks[0], phase="weights", module=name))
        with contextlib.ExitStack() as stack:
            stack.enter_context(running_modules(model, self._entered))
            stack.enter_context(scaled_by(*[self._layout.replicas * self._scale] * self._facts["true_units"]))
            stack.enter_context(self._loop.without_updates(self._note_gradient))
            stack.enter_context(watching(self._received, self._taint.sent))
            for parameter in self._names:
                if parameter.requires_grad and not is_lazy(parameter):
                    parameter.register_hook(self._taint.blame)
            for place, saved in enumerate(zip(*(unpack(file["batches"]) for file in self._files), strict=True)):
                self._run_batch(place, saved)
        for name, tensor in (*model.named_buffers(), *model.named_parameters()):
            if self._facts["kind"] in ("nonfinite_buffer", "nonfinite_weights") and name in self._facts["layers"]:
                self._taint.blame(tensor)
        self._outcome.culprits = self._taint.culprits
        self._outcome.order = [self._names[leaf] for leaf in self._growth.order if leaf in self._names]
        return self._outcome

    def _run_batch(self, place: int, saved: tuple[dict[str, Any], ...]) -> None:
        self._random, self._stage = [each["random"] for each in saved], 0
        set_random_state(self._random[0], self._loop.device)
        for index, (batch, share) in enumerate(self._loop.microbatches(saved[0]["batch"])):
            self._locator.current = Site(self._ranks[0], place, index)
            self._taint.mark(tensors_in(batch), Site(self._ranks[0], place, index, "batch"))
            try:
                self._run_one(batch, saved[0], share)
            except Exception as error:
                if self._facts["kind"] != "exception":
                    raise
                self._outcome.error = describe(error)
                self._taint.blame_latest()
                return

    def _run_one(self, batch: Any, saved: dict[str, Any], share: float) -> None:
        pairs = zip(sizes(batch), self._files[0]["usual_sizes"], strict=False)
        self._swelling = max((now / usual for now, usual in pairs if usual > 0), default=0.0)
        self._growth.largest = (0.0, Site())

        def backward(loss: Tensor | None, *args: Any, **kwargs: Any) -> None:
            self._taint.blame(loss)
            factor = share * self._scale / (self._facts["accumulate"] or self._divisor(loss, saved.get("loss")))
            if (root := scope.join(loss) * factor).requires_grad:
                if self._facts["kind"] == "spike":
                    self._growth.watch(root)
                with torch.autocast(self._loop.device.type, enabled=False):
                    root.backward(*args, **kwargs)

        with self._scope() as scope, self._taint:
            self._loop.train(batch, saved["index"], backward)

    def _divisor(self, loss: Tensor | None, recorded: Tensor | None) -> int:
        """A loop of the user's own may or may not have divided each loss by the number of batches."""
        batches = len(self._files[0]["batches"])
        if loss is None or recorded is None or loss.numel() != 1:
            return 1
        return batches if abs(float(loss.detach())) * self._scale > abs(float(recorded)) * math.sqrt(batches) else 1

    def _scope(self) -> contextlib.AbstractContextManager[Scope]:
        return cross_rank() if self._facts["communicates"] else contextlib.nullcontext(Scope(None))

    def _note_gradient(self, parameters: Iterable[Tensor]) -> None:
        """In place of the update: notes this micro-batch's share of a spike."""
        if self._facts["kind"] != "spike":
            return
        unit = self._scale * self._layout.replicas
        grads = {
            self._names[p]: p.grad.to_dense().cpu() / unit
            for p in parameters
            if p.grad is not None and p in self._names
        }
        norm = math.hypot(*(summary.norm for summary in summarize(grads.values())))
        where = Site(self._ranks[0], self._locator.current.batch, self._locator.current.microbatch)
        self._outcome.parts.append(Part(norm, where, *self._growth.largest, self._swelling))
        self._outcome.grads |= {name: grad + self._outcome.grads.get(name, 0) for name, grad in grads.items()}

    def _entered(self, name: str) -> None:
        stage = self._facts.get("stage_of", {}).get(name, self._stage)
        if stage != self._stage:
            self._random[self._stage], self._stage = random_state(self._loop.device), stage
            set_random_state(self._random[stage], self._loop.device)
        self._locator.move(module=name, rank=self._ranks[stage])

    def _received(self, source: int, destination: int, message: Incoming, waited: float) -> None:
        self._taint.mark(message.tensors, self._locator.here(f"receiving from rank {source}"), remote=True)
