"""Ranks as a grid of stages by replicas."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradlight.comm.channel import channel_of, uses_nccl
from gradlight.comm.scope import MAX_BYTES
from gradlight.comm.transfer import Route

ASK_EVERY = 100  # training steps


def check_grid(stages: int, ranks: int) -> None:
    if ranks % stages:
        raise ValueError(f"{stages} stages do not divide {ranks} ranks. Use a multiple of {stages} ranks.")


class Grid:
    """Rank = stage * replicas + replica, so that a stage's all-reduce stays among neighbouring GPUs.

    NCCL runs one queue for each group, so each kind of traffic has a group of its own. None means all ranks.
    `ops_group` serves the module's own sends. Most modules make none, so it is on gloo until `after_step` sees one.
    """

    def __init__(self, stages: int, timeout: float) -> None:
        size = dist.get_world_size()
        check_grid(stages, size)
        self.stages, self.replicas, self._timeout = stages, size // stages, timeout
        self.stage, self.replica = divmod(dist.get_rank(), self.replicas)
        self.ops_group: dist.ProcessGroup | None = None
        self.ddp_group = self.pipeline_group = self.host_group = None
        self.route: Route | None = None
        self._by_stage = [range(first, first + self.replicas) for first in range(0, size, self.replicas)]
        self._may_need_nccl = self.replicas > 1 and uses_nccl(None)
        self._asked, self._training_steps = False, 0
        if stages > 1 or self._may_need_nccl:
            self.ops_group = self._own(self._by_stage, "gloo")
        if stages > 1:
            by_replica = [range(first, size, self.replicas) for first in range(self.replicas)]
            self.ddp_group, self.host_group = self._own(self._by_stage), self._own([range(size)], "gloo")
            self.pipeline_group, self._links = self._own(by_replica), self._own(by_replica)
            self.route = Route(channel_of(self._links, timeout), timeout, MAX_BYTES)  # its peers are stages

    def _own(self, rank_lists: list[range], backend: str | None = None) -> Any:
        """Makes a group of each list, and returns this rank's."""
        lists = [list(ranks) for ranks in rank_lists]
        return dist.new_subgroups_by_enumeration(lists, timedelta(seconds=self._timeout), backend)[0]

    def after_step(self, training: bool) -> None:
        """Moves `ops_group` to NCCL once any rank has received a GPU's tensor over it.

        Making a communicator takes every rank, even one that never sends. So the ranks ask each other after the very
        first step, and then now and again in training, where they all make the same number of steps.
        """
        due = self._training_steps % ASK_EVERY == 0 if training else not self._asked
        self._asked = True
        if training:
            self._training_steps += 1
        if self._may_need_nccl and due:
            assert self.ops_group is not None
            needed = torch.tensor(int(channel_of(self.ops_group, self._timeout).detoured), device="cpu")
            dist.all_reduce(needed, group=self.host_group or self.ops_group)
            if needed:
                self.ops_group, self._may_need_nccl = self._own(self._by_stage), False

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1
