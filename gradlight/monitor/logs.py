"""A plain loop's own scalars. They wait on their device, and travel with the next sample."""

import math
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from gradlight.engine.layout import local
from gradlight.events import encoding
from gradlight.stats.summary import Table
from gradlight.stats.tally import Tally


class Logs:
    """The values of one tag in one update are averaged, over calls and ranks."""

    def __init__(self) -> None:
        self._waiting: list[tuple[int, str, Tensor]] = []

    def add(self, step: int, values: Mapping[str, float | Tensor]) -> None:
        for tag, value in values.items():
            if isinstance(value, numbers.Real):
                value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
            if not isinstance(tag, str) or not isinstance(value, Tensor) or value.numel() != 1:
                found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {value!r}"
                raise ValueError(f"log takes one number for each tag, but {tag!r} {found}.")
            self._waiting.append((step, tag, local(value.detach()).clone()))

    def take(self, before: float = math.inf) -> Tally[str]:
        """Those of the steps before this one, which can get no more values."""
        tally: Tally[str] = Tally()
        tally.add((f"{step} {tag}", value) for step, tag, value in self._waiting if step < before)
        self._waiting = [entry for entry in self._waiting if entry[0] >= before]
        return tally

    def clear(self) -> None:
        self._waiting = []


def log_events(table: Table[str]) -> Iterator[bytes]:
    """One event a step, from the table of all ranks' `take`."""
    steps: dict[int, dict[str, float]] = defaultdict(dict)
    for key, summary in table.summaries().items():
        step, _, tag = key.partition(" ")
        steps[int(step)][tag] = math.nan if summary.nonfinite else summary.mean
    for at, values in sorted(steps.items()):
        yield encoding.event(at, encoding.exact_scalars(tuple(values), np.array(list(values.values()))))
