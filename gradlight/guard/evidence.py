"""What each rank keeps of a step, in case it turns out to be bad."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradlight.autograd.pytree import map_tensors, tensors_in
from gradlight.diagnosis.spikes import grown
from gradlight.guard.packing import pack, random_state
from gradlight.stats.columns import NONFINITE
from gradlight.stats.summary import Floats, Summary, Table
from gradlight.stats.tally import Tally

RECENT_STEPS = 50


@dataclass
class Evidence:
    """The batches since the last optimizer step. They are copies, because a step may change its batch in place."""

    step: int
    facts: dict[str, Any]  # the loop's
    batches: list[dict[str, Any]] = field(default_factory=list)
    unsaved: str | None = None  # why there are none
    before: Any = None  # a batch of the step before, to compare sizes with
    communicates: bool = False  # whether replicas sent each other tensors
    true_units: bool = False
    _sizes: list[int] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(self._sizes)

    def keep(self, batch: Any, index: int, device: torch.device, max_bytes: int) -> None:
        if self.batches and "loss" not in self.batches[-1]:  # it had no backward, so it is no part of the step
            del self.batches[-1], self._sizes[-1]
        if self.unsaved:
            return
        random = random_state(device)
        self._sizes.append(nbytes(batch) + random["torch"].nbytes)
        if self.nbytes > max_bytes:
            self.drop(f"it is larger than max_bytes={max_bytes}")
        else:
            copy = map_tensors(lambda tensor: tensor.detach().clone(), batch)
            self.batches.append({"batch": copy, "index": index, "random": random})

    def drop(self, reason: str) -> None:
        self.batches, self._sizes, self.unsaved = [], [], reason

    def note_backward(self, loss: Tensor | None) -> None:
        if self.batches:
            self.batches[-1].setdefault("loss", loss)

    def packed(self) -> dict[str, Any]:
        """Raises TypeError if the batches cannot be stored."""
        if self.unsaved or not self.batches:
            raise TypeError(self.unsaved or "none was seen; a plain loop can name it with run.batch(batch)")
        return {"batches": pack(self.batches), "usual_sizes": sizes(self.before)}

    def signature(self) -> list[float]:
        """Numbers that tell these batches from others."""
        tensors = (t for kept in self.batches for t in tensors_in(kept["batch"]))
        return [summary.norm for summary in _summaries(t if t.is_complex() else t.float() for t in tensors)]


def _summaries(tensors: Iterable[Tensor]) -> Iterable[Summary]:
    tally: Tally[int] = Tally()
    tally.add(enumerate(tensors))
    return tally.table().summaries().values()


def sizes(batch: Any) -> list[float]:
    """The mean magnitude of each floating-point tensor in a batch."""
    return [summary.abs_mean for summary in _summaries(t for t in tensors_in(batch) if t.is_floating_point())]


def nbytes(value: Any) -> int:
    """A sparse tensor's indices are reckoned at one for each dimension and value."""
    total = 0
    for tensor in tensors_in(value):
        if tensor.layout is torch.strided or tensor.is_nested:
            total += tensor.numel() * tensor.element_size()
        else:
            values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
            total += values.nbytes + 8 * len(values) * tensor.ndim
    return total


class RecentNorms:
    """This rank's share of each parameter's gradient norm, for the last steps. NaN means not finite."""

    def __init__(self) -> None:
        self.steps: deque[tuple[int, list[str], Floats]] = deque(maxlen=RECENT_STEPS)

    def add(self, step: int, table: Table[str]) -> None:
        self.steps.append((step, table.keys, np.where(table.rows[:, NONFINITE] > 0, math.nan, table.norms)))

    @staticmethod
    def merged(ranks: list["RecentNorms"]) -> dict[str, Any]:
        """`steps`, `names` in the model's order, and `norms` of shape (steps, names). The last step is the bad one."""
        names = list(dict.fromkeys(name for rank in ranks for _, keys, _ in rank.steps for name in keys))
        places = {name: place for place, name in enumerate(names)}
        norms = np.zeros((len(ranks[0].steps), len(names)))
        for rank in ranks:
            for row, (_, keys, own) in zip(norms, rank.steps, strict=True):
                columns = [places[key] for key in keys]
                row[columns] = np.where(np.isnan(own), math.nan, np.hypot(row[columns], own))
        return {"steps": [step for step, _, _ in ranks[0].steps], "names": names, "norms": torch.from_numpy(norms)}


def most_involved(recent: dict[str, Any], most: int = 5) -> list[str]:
    """Where a bad gradient began: of the layers that are not finite, or have grown, those nearest the loss first."""
    if not recent["steps"]:
        return []
    names, norms = recent["names"], recent["norms"]
    if (bad := norms[-1].isnan()).any():
        return [names[place] for place in bad.nonzero().flatten().flip(0)[:most].tolist()]
    usual = norms[:-1].where(norms[:-1] > 0, math.nan).nanmedian(0).values.tolist() if len(norms) > 1 else []
    return grown(dict(zip(names, norms[-1].tolist(), strict=True)), dict(zip(names, usual, strict=False)))[:most]
