"""Ranks as a grid of stages by replicas."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gradlight.comm.channel import channel_of
from gradlight.comm.scope import MAX_BYTES
from gradlight.comm.transfer import Route


def check_grid(stages: int, ranks: int) -> None:
    if ranks % stages:
        raise ValueError(f"{stages} stages do not divide {ranks} ranks. Use a multiple of {stages} ranks.")


class Grid:
    """Rank = stage * replicas + replica, so that a stage's all-reduce stays among neighbouring GPUs.

    NCCL runs one queue for each group, so each kind of traffic has a group of its own. With one stage they are
    all None, which means all ranks.
    """

    def __init__(self, stages: int, timeout: float) -> None:
        size = dist.get_world_size()
        check_grid(stages, size)
        self.stages, self.replicas = stages, size // stages
        self.stage, self.replica = divmod(dist.get_rank(), self.replicas)
        self.ddp_group = self.ops_group = self.pipeline_group = self.host_group = None
        self.route: Route | None = None
        if stages == 1:
            return

        def own(rank_lists: list[range], backend: str | None = None) -> Any:
            lists, limit = [list(ranks) for ranks in rank_lists], timedelta(seconds=timeout)
            return dist.new_subgroups_by_enumeration(lists, limit, backend)[0]

        by_stage = [range(first, first + self.replicas) for first in range(0, size, self.replicas)]
        by_replica = [range(first, size, self.replicas) for first in range(self.replicas)]
        self.ddp_group, self.ops_group = own(by_stage), own(by_stage)
        self.pipeline_group, self.host_group = own(by_replica), own([range(size)], "gloo")
        self._links = own(by_replica)
        self.route = Route(channel_of(self._links, timeout), timeout, MAX_BYTES)  # its peers are stages

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1
