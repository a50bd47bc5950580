"""What each rank keeps of a step, in case it turns out to be bad."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradlight.autograd.pytree import map_tensors, tensors_in
from gradlight.guard.packing import pack, random_state
from gradlight.stats.columns import NONFINITE
from gradlight.stats.summary import Floats, Table
from gradlight.stats.tally import summarize

RECENT_STEPS = 50


@dataclass
class Update:
    """One update's batches. They are copies, because a step may change its batch in place."""

    step: int
    global_step: int
    epoch: int
    batches: list[dict[str, Any]] = field(default_factory=list)
    before: Any = None  # a batch of the update before, to compare sizes with
    communicates: bool = False  # whether replicas sent each other tensors
    true_units: bool = False

    def keep(self, batch: Any, index: int, device: torch.device) -> None:
        copy = map_tensors(lambda tensor: tensor.detach().clone(), batch)
        self.batches.append({"batch": copy, "index": index, "random": random_state(device)})

    def packed(self) -> dict[str, Any]:
        """Raises TypeError if a batch cannot be stored."""
        return {"batches": pack(self.batches), "usual_sizes": sizes(self.before)}


def sizes(batch: Any) -> list[float]:
    """The mean magnitude of each floating-point tensor in a batch."""
    return [summary.abs_mean for summary in summarize(t for t in tensors_in(batch) if t.is_floating_point())]


def nbytes(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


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
    """The largest gradients or, of non-finite ones, those nearest the loss, as backward reached them first."""
    now: Tensor = recent["norms"][-1]
    order = now.isnan().nonzero().flatten().flip(0) if now.isnan().any() else now.argsort(descending=True)
    return [recent["names"][place] for place in order[:most].tolist()]
