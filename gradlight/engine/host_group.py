"""Agreement between ranks on the host, over a gloo group of its own, so that no device is involved."""

from collections.abc import Callable
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from gradlight.integrations.lightning._compat import collective_timeout

Part = TypeVar("Part")
Whole = TypeVar("Whole")


class HostGroup:
    """All ranks of a Trainer. Construction and every method are collective."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.rank, self.size = trainer.global_rank, trainer.world_size
        self.group: Any = dist.new_group(backend="gloo", timeout=collective_timeout(trainer)) if self.size > 1 else None

    def combine(self, part: Part, merge: Callable[[list[Part]], Whole]) -> Whole:
        """Rank 0 merges every rank's part, and all get the result."""
        if self.size == 1:
            return merge([part])
        parts: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(part, parts, dst=0, group=self.group)
        box: list[Any] = [None if parts is None else merge(parts)]
        dist.broadcast_object_list(box, src=0, group=self.group)
        whole: Whole = box[0]
        return whole

    def numbers(self, own: list[float]) -> list[list[float]]:
        """Every rank's numbers, from one collective."""
        if self.size == 1:
            return [own]
        rows = torch.empty(self.size, len(own), dtype=torch.float64, device="cpu")
        dist.all_gather(list(rows), rows.new_tensor(own), group=self.group)
        return rows.tolist()

    def close(self) -> None:
        if self.group is not None and dist.is_initialized():
            dist.destroy_process_group(self.group)
        self.group = None


def collect(own: Part, group: "dist.ProcessGroup | None") -> list[Part]:
    """Every rank's part on the group's first rank, and nothing elsewhere. For large parts, which gather pads."""
    if group is not None and group.rank() > 0:
        dist.send_object_list([own], group=group, group_dst=0)
        return []
    parts = [own]
    for source in range(1, 1 if group is None else group.size()):
        box: list[Any] = [None]
        dist.recv_object_list(box, group=group, group_src=source)
        parts += box
    return parts
