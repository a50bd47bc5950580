"""What a signal is told, and what it answers."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradlight.engine.layout import Layout
from gradlight.monitor.labels import Labels
from gradlight.monitor.sample import HostSample, Sample
from gradlight.stats.columns import NONFINITE
from gradlight.stats.summary import Table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    trainer: pl.Trainer
    layout: Layout
    labels: Labels

    @staticmethod
    def hookable(parameters: Iterable[Tensor]) -> list[Tensor]:
        return [p for p in parameters if not is_lazy(p) and p.requires_grad]


class Signal:
    """Lives for one `fit`. Its methods are called on sampled updates only, in the order they stand here."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._withheld = False

    def begin(self, sample: Sample) -> None:
        """Before the update's first forward."""

    def batch(self, sample: Sample, batch: Any) -> None:
        """Before each accumulated batch."""

    def tap(self, sample: Sample, name: str, grad: Tensor) -> None:
        """With a tap's raw gradient."""

    def step(self, sample: Sample, parameters: list[Tensor]) -> None:
        """Before an optimizer updates these parameters."""

    def end(self, sample: Sample) -> None:
        """After the update, or when training fails. Removes every hook."""

    def scalars(self, whole: HostSample) -> dict[str, float]:
        """The tags and values, from all ranks' samples. Runs on rank 0, on the publisher's thread."""
        raise NotImplementedError

    def withhold(self, what: str, reason: str) -> dict[str, float]:
        if not self._withheld:
            self._withheld = True
            log.warning("gradlight: %s is withheld, because %s.", what, reason)
        return {}


def norms(table: Table[str]) -> dict[str, float]:
    """Each key's norm, or NaN if it has a non-finite element."""
    rows = zip(table.keys, table.norms.tolist(), table.rows[:, NONFINITE], strict=True)
    return {key: math.nan if bad else norm for key, norm, bad in rows}
