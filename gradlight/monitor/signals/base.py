"""What a built-in signal has beyond the public `Signal`: the run's facts, more moments, and tags of its own."""

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from gradlight.engine.engine import Engine
from gradlight.monitor.labels import Labels
from gradlight.monitor.sample import HostSample, Sample
from gradlight.monitor.signal import Signal
from gradlight.stats.columns import NONFINITE
from gradlight.stats.summary import Table

log = logging.getLogger(__name__)

Hooks = Iterator[contextlib.AbstractContextManager[Any]]


@dataclass
class Context:
    """`pending` takes what is measured in forward and backward. The next optimizer step moves it to `sample`."""

    engine: Engine
    labels: Labels
    sample: Sample = field(default_factory=Sample)
    pending: Sample = field(default_factory=Sample)


class BuiltInSignal(Signal):
    """Lives for one run. The methods stand in the order of their moments."""

    name: str

    def __init__(self, context: Context) -> None:
        self.context, self.loop, self.layout = context, context.engine.loop, context.engine.loop.layout
        self._withheld = False

    def hooks(self) -> Hooks:
        """Those that it needs during a sampled update. They must do their work through `safely`."""
        yield from ()

    def on_batch(self, batch: Any) -> None:
        pass

    def on_scaled_gradient(self, name: str, grad: Tensor) -> None:
        """With a tap's gradient as it is, with no copy."""

    def before_closure(self, parameters: list[Tensor]) -> None:
        """The user's closure is about to run inside a step, and the optimizer may move the weights first."""

    def before_clipping(self, parameters: list[Tensor]) -> None:
        """With an optimizer's parameters, also if its step is then left out. Each comes once in an update."""

    def end_update(self) -> None:
        pass

    def scalars(self, whole: HostSample) -> dict[str, float]:
        """The tags and values, from all ranks' samples. Runs on rank 0, on the publisher's thread."""
        return {}

    def safely(self, function: Any, *arguments: Any) -> None:
        self.context.engine.safety.call(part_name(self), function, *arguments)

    def withhold(self, what: str, reason: str) -> dict[str, float]:
        if not self._withheld:
            self._withheld = True
            log.warning("gradlight: %s is withheld, because %s.", what, reason)
        return {}


def part_name(signal: Signal) -> str:
    """Its name in the safety net."""
    return f"the signal {signal.name if isinstance(signal, BuiltInSignal) else type(signal).__name__}"


def trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [p for p in parameters if not is_lazy(p) and p.requires_grad]


def norms(table: Table[str]) -> dict[str, float]:
    """Each key's norm, or NaN if it has a non-finite element."""
    rows = zip(table.keys, table.norms.tolist(), table.rows[:, NONFINITE], strict=True)
    return {key: math.nan if bad else norm for key, norm, bad in rows}
