"""Reading an optimizer's gradients in their true units, each value on one rank only."""

from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from gradlight.autograd._compat import version
from gradlight.engine.layout import Layout
from gradlight.engine.optimizers import parameters_of
from gradlight.stats.tally import Tally


def gradient_versions(optimizer: Optimizer) -> list[tuple[int, int] | None]:
    """Changes when a gradient is added, removed, replaced, or changed in place other than through `.data`."""
    return [None if (grad := p.grad) is None else (id(grad), version(grad)) for p in parameters_of(optimizer)]


class Reading:
    """Summaries of the gradients that the optimizer's parameters hold now, multiplied by `unscale`."""

    def __init__(self, layout: Layout, optimizer: Optimizer, unscale: float | Tensor, histograms: bool) -> None:
        self._optimizer, self._versions = optimizer, gradient_versions(optimizer)
        parts = layout.own_parts(
            (p, grad) for p in parameters_of(optimizer) if (grad := layout.gradient(p)) is not None
        )
        self._owners = [parameter for parameter, _ in parts]
        self._tally: Tally[int] = Tally()
        self._tally.add(enumerate(grad for _, grad in parts), scale=unscale, histogram=histograms)

    def tally(self, label: Callable[[Tensor], str]) -> Tally[str]:
        return self._tally.renamed(list(map(label, self._owners)).__getitem__)

    @property
    def outdated(self) -> bool:
        return self._versions != gradient_versions(self._optimizer)

    @property
    def complete(self) -> bool:
        """Whether no parameter has gained or lost its gradient since."""
        return [bool(each) for each in self._versions] == [p.grad is not None for p in parameters_of(self._optimizer)]
