"""The connections of one process group: gloo for agreement and CPU data, NCCL for CUDA data."""

import time
import weakref
from collections import Counter
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradlight.comm.errors import Call, CommError

# gloo's tags keep these streams apart from each other, and from the user's own sends on the same group.
HEADER, OVERFLOW, GO, DATA = range(0x677200, 0x677204)


class Posted(NamedTuple):
    work: Any
    peer: int


class PeerFailure(Exception):
    """The transport's own error, and the peer that it concerns."""

    def __init__(self, peer: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.peer = peer


class Channel:
    """Posts and awaits raw messages. HostGroup are ranks within the group."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.global_ranks = dist.get_process_group_ranks(group)
        self.serials: Counter[tuple[int, int]] = Counter()  # messages so far, by (source, destination)
        self.failure: str | None = None
        # gloo may still write into these after a failure, so they are dropped only after a success.
        self.in_flight: list[Any] = []
        # A weak reference to the user's group lets destroy_process_group close its connections.
        self._host: Any = weakref.proxy(group)
        self._direct = weakref.ref(group)
        self.direct_type: str | None = None  # tensors on such a device travel without visiting the host
        backends = dist.get_backend_config(group)
        if "cpu:gloo" not in backends:
            self._host = self._host_twin(group, timeout)
        if "cuda:nccl" in backends:
            self._open_direct(group, timeout)

    def _host_twin(self, group: dist.ProcessGroup, timeout: float) -> Any:
        # Made directly, because new_group would need the ranks outside the group as well.
        store = dist.PrefixStore("gradlight", group.get_group_store())
        try:
            return dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise CommError(
                f"{self.name(self.rank)}: could not connect to the other ranks within {timeout:g} s. Every "
                f"rank of the group must open its first cross_rank scope at the same point. ({error})"
            ) from error

    def _open_direct(self, group: Any, timeout: float) -> None:
        if group is dist.group.WORLD:  # DDP queues its all-reduces there, in an order of its own
            group = dist.new_group(backend="nccl", timeout=timedelta(seconds=max(timeout, 600)))
        self._direct, self.direct_type = weakref.ref(group), "cuda"
        # NCCL sets a communicator up at its first use, which needs every rank.
        dist.all_reduce(torch.zeros(1, device=self.device("cuda")), group=group)

    def name(self, rank: int) -> str:
        outer = self.global_ranks[rank]
        return f"rank {rank}" if outer == rank else f"rank {rank} (global rank {outer})"

    def describe(self, call: Call, peer: int, what: str) -> str:
        return f"{self.name(self.rank)}: {call.with_peer(self.name(peer))} {what}"

    def refusal(self, call: Call, peer: int, reason: str) -> CommError:
        return CommError(self.describe(call, peer, f"failed in {call.phase}: {reason}."))

    def device(self, sent_from: str) -> torch.device:
        """Where a tensor lands that was sent from a device of this type."""
        accelerator = None if sent_from == "cpu" else torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None:
            return torch.device("cpu")
        return torch.device(accelerator.type, torch.accelerator.current_device_index())

    def post(self, sending: bool, data: Tensor | bytearray, peer: int, tag: int) -> Posted:
        tensor = data if isinstance(data, Tensor) else torch.frombuffer(data, dtype=torch.uint8)
        try:
            work = (self._host.send if sending else self._host.recv)([tensor], peer, tag)
        except (RuntimeError, ReferenceError) as error:
            raise PeerFailure(peer, error) from error
        self.in_flight.append(work)
        return Posted(work, peer)

    def wait(self, posted: Posted, deadline: float) -> None:
        try:
            posted.work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.002))
        except RuntimeError as error:
            raise PeerFailure(posted.peer, error) from error

    def move_direct(self, parts: list[tuple[bool, Tensor, int]]) -> None:
        """Queues (sending, tensor, peer) as one fused operation, so that crossing sends cannot block."""
        operations = [
            dist.P2POp(dist.isend if sending else dist.irecv, tensor, group=self._direct(), group_peer=peer)
            for sending, tensor, peer in parts
        ]
        try:
            for work in dist.batch_isend_irecv(operations):
                work.wait()  # on CUDA the stream waits, and the host goes on
        except RuntimeError as error:
            raise PeerFailure(parts[0][2], error) from error


_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, Channel]" = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup, timeout: float) -> Channel:
    if group not in _channels:
        _channels[group] = Channel(group, timeout)
    return _channels[group]
