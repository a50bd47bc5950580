"""Reading an optimizer's gradients in their true units, each value on one rank only."""

import weakref
from collections.abc import Callable

import lightning.pytorch as pl
from torch import Tensor
from torch.optim import Optimizer

from gradlight.autograd._compat import version
from gradlight.engine.layout import Layout
from gradlight.engine.units import unscale
from gradlight.stats.tally import Tally


class Reading:
    """Summaries of the gradients that `parameters` hold now."""

    def __init__(
        self, trainer: pl.Trainer, layout: Layout, optimizer: Optimizer, parameters: list[Tensor], histogram: bool
    ) -> None:
        self._parameters, self._histogram = parameters, histogram
        self._moment, self._state = _moment(trainer), _state(parameters)
        parts = layout.own_parts((p, p.grad) for p in parameters if p.grad is not None)
        self._owners = [parameter for parameter, _ in parts]
        self._tally: Tally[int] = Tally()
        grads = enumerate(grad for _, grad in parts)
        self._tally.add(grads, scale=unscale(trainer, optimizer), histogram=histogram)

    @staticmethod
    def shared(
        trainer: pl.Trainer, layout: Layout, optimizer: Optimizer, parameters: list[Tensor], histogram: bool
    ) -> "Reading":
        """Reuses the reading that another callback has just made, so that monitor and guard share one pass."""
        last = _last.get(optimizer)
        fresh = last is not None and last._moment == _moment(trainer) and last._histogram >= histogram
        if last is None or not fresh or last._state != _state(parameters):
            last = _last[optimizer] = Reading(trainer, layout, optimizer, parameters, histogram)
        return last

    def tally(self, label: Callable[[Tensor], str]) -> Tally[str]:
        return self._tally.renamed(list(map(label, self._owners)).__getitem__)

    @property
    def outdated(self) -> bool:
        """Whether a gradient has since been changed, replaced or removed."""
        return self._state != _state(self._parameters)

    def covers(self, parameters: list[Tensor]) -> bool:
        """Whether exactly these parameters' gradients were read, and none has been added or removed since."""
        had = [id(p) for p, state in zip(self._parameters, self._state, strict=True) if state]
        return had == [id(p) for p in parameters if p.grad is not None]


_last: "weakref.WeakKeyDictionary[Optimizer, Reading]" = weakref.WeakKeyDictionary()


def _moment(trainer: pl.Trainer) -> tuple[int, int, int]:
    """A later step's gradients may have the same ids and versions as an earlier one's."""
    return id(trainer), trainer.global_step, trainer.fit_loop.total_batch_idx


def _state(parameters: list[Tensor]) -> list[tuple[int, int] | None]:
    return [None if (grad := p.grad) is None else (id(grad), version(grad)) for p in parameters]
