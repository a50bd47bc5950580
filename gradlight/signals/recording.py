"""What a check is given while it observes: an update on one rank, and then all ranks' measurements on rank 0."""

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlight.engine.layout import local
from gradlight.engine.optimizers import parameters_of
from gradlight.events.records import Checkup, Record
from gradlight.events.text import Place
from gradlight.model._compat import eager_only
from gradlight.model.flow import Flow
from gradlight.model.operations import Call
from gradlight.signals.base import Context, trainable
from gradlight.signals.sample import HostSample, Note, Sample
from gradlight.stats.summary import Table

RANKS_THAT_KEEP = 4


class CheckStep:
    """An update that is a check-up.

    Attributes:
        model: the run's.
        name_of: a function that gives a parameter's name.
    """

    def __init__(self, context: Context, source: str) -> None:
        self.context, self._source = context, source
        self.model, self.layout = context.engine.loop.model, context.engine.loop.layout
        self.name_of = context.engine.name_of
        self.moment = "pass"  # the hook runs in a `pass`, at an optimizer's `step`, or `between` two check-ups

    @property
    def number(self) -> int:
        """The place on the x-axis at which the update began."""
        return self.context.engine.step

    @property
    def _sample(self) -> Sample:
        context = self.context
        return (
            context.pending if self.moment == "pass" else context.sample if self.moment == "step" else context.between
        )

    @property
    def flow(self) -> Flow:
        """The graph of this update's calls so far."""
        return self.context.flow

    def trainable(self, optimizer: Optimizer | None = None) -> list[Tensor]:
        """The parameters of this optimizer, or of all, that need a gradient."""
        optimizers = [optimizer] if optimizer else self.context.engine.loop.optimizers
        return trainable(dict.fromkeys(parameter for each in optimizers for parameter in parameters_of(each)))

    def record(self, name: str, value: Any, *, at: Call | Place | None = None, layer: str | None = None) -> None:
        """Keeps a number, a tensor with one element, a text or a list of numbers and texts, with no device sync.

        A call gives the record its layer and its line. Where a name, layer and line come several times in an update,
        on one rank or on many, the largest number is kept, or NaN if there is one. Of other values, the first is.
        """
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            value = local(value.detach()).reshape(()).to(torch.promote_types(value.dtype, torch.float32), copy=True)
        elif isinstance(value, numbers.Real):
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        elif not _is_plain(value):
            found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"step.record takes one real number, a text or a list of those, but {name!r} is {found}.")
        if isinstance(at, Call):
            layer, at = at.layer if layer is None else layer, at.place
        self._sample.record(Note(self._source, str(name), str(layer or ""), at), value)

    def summarize(self, name: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Takes each layer's statistics, for `Merged.table`. Tensors of one layer count as if laid end to end."""
        self._sample.tallies[self._source, name].add((layer, local(tensor)) for layer, tensor in tensors)

    def hook(self, function: Callable[..., None], *arguments: Any) -> Callable[..., None]:
        """One for a node of the autograd graph. It only looks, and is called in the loop's own backward passes
        alone."""
        return functools.partial(_in_backward, self.context, f"the check {self._source}", function, *arguments)

    def keep(self, name: str, value: Any) -> None:
        """Takes small tensors of its own, in any containers, to `Merged.kept`. A few ranks' are enough."""
        if self.layout.replica_of(self.layout.rank) < RANKS_THAT_KEEP:
            self._sample.kept.append(((self._source, name), value))


@eager_only
def _in_backward(context: Context, part: str, function: Callable[..., None], *arguments: Any) -> None:
    if context.engine.in_backward:
        context.engine.safety.call(part, function, *arguments)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | float)


class Merged:
    """A check-up's measurements from all ranks, on rank 0's host. What is recorded here goes to the event file.

    Attributes:
        sample: that of all ranks together. `ranks` has each one's own.
    """

    def __init__(
        self, context: Context, source: str, checkup: Checkup, sample: HostSample, ranks: list[HostSample]
    ) -> None:
        self.layout, self._source, self._checkup = context.engine.loop.layout, source, checkup
        self.sample, self.ranks = sample, ranks

    def table(self, name: str, rank: int | None = None) -> Table[str]:
        """The statistics that `CheckStep.summarize` took, on all ranks or on one."""
        return (self.sample if rank is None else self.ranks[rank]).table((self._source, name))

    def kept(self, name: str, source: str | None = None) -> list[Any]:
        """What this check or that probe gave to `CheckStep.keep`, with arrays for tensors. It is not stored."""
        return [value for rank in self.ranks for key, value in rank.kept if key == (source or self._source, name)]

    def recorded(self, name: str) -> list[Record]:
        return list(self._checkup.records(self._source, name))

    def take_places(self, name: str) -> dict[str, Place | None]:
        """The first line of each layer in these records, which are then not stored."""
        places: dict[str, Place | None] = {}
        for record in self.recorded(name):
            places.setdefault(record.layer, record.place)
        self._checkup.sources[self._source].pop(name, None)
        return places

    def record(self, name: str, value: Any, *, at: Place | None = None, layer: str = "") -> None:
        self._checkup.add(self._source, name, value, layer, at)

    def record_layers(self, places: dict[str, Place | None] | None = None, /, **columns: dict[str, Any]) -> None:
        self._checkup.add_layers(self._source, places, **columns)
