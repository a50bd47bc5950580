"""Reading an optimizer's gradients in their true units, each value on one rank only."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from gradlight.engine.layout import Layout
from gradlight.engine.optimizers import parameters_of
from gradlight.model._compat import version
from gradlight.stats.tally import Name, Tally


def gradient_version(parameter: Tensor) -> int | None:
    """Changes when the gradient is added, removed, replaced, or changed in place other than through `.data`."""
    return None if (grad := parameter.grad) is None else version(grad) << 64 | id(grad)


def is_same_tensor(parameter: Tensor, earlier: int | None) -> bool:
    """Whether the gradient is still the tensor that had that `gradient_version`, whatever its values are now."""
    return earlier is not None and earlier % (1 << 64) == id(parameter.grad)


def _versions(grads: list[Tensor | None]) -> tuple[list[int], list[int]]:
    """As `gradient_version`, for many gradients at once."""
    return list(map(id, grads)), [version(grad) for grad in grads if grad is not None]


class Reading:
    """Summaries of the gradients that the optimizer's parameters hold now, multiplied by `unscale`."""

    def __init__(self, layout: Layout, optimizer: Optimizer, unscale: float | Tensor, histograms: bool) -> None:
        held = parameters_of(optimizer)
        grads = [parameter.grad for parameter in held]
        self._optimizer, self._versions = optimizer, _versions(grads)
        self.owners, parts = layout.own_gradients(held, grads)
        self._tally: Tally[int] = Tally()
        self._tally.add_each(range(len(parts)), parts, unscale, histograms)

    def named(self, names: Iterable[Name]) -> Tally[Name]:
        """The summaries under these names, of which there is one for each parameter of `owners`."""
        return self._tally.renamed(names)

    @property
    def outdated(self) -> bool:
        return self._versions != _versions([parameter.grad for parameter in parameters_of(self._optimizer)])

    @property
    def complete(self) -> bool:
        """Whether no parameter has gained or lost its gradient since."""
        had_none = [each == id(None) for each in self._versions[0]]
        return had_none == [parameter.grad is None for parameter in parameters_of(self._optimizer)]
