"""The connections of one process group: gloo for agreement and CPU data, NCCL for CUDA data."""

import weakref
from collections import defaultdict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradlight.comm._compat import store_of
from gradlight.comm.errors import Call, CommError, PeerFailure
from gradlight.comm.loopback import check_gloo_addresses
from gradlight.comm.mailbox import Mailbox

HOST = torch.device("cpu")


def uses_nccl(group: "dist.ProcessGroup | None") -> bool:
    return "cuda:nccl" in dist.get_backend_config(group)


def own_device(bound: torch.device | None) -> torch.device:
    """This rank's accelerator, or the CPU if there is none. `bound` is what `init_process_group` was given."""
    if bound is not None or not torch.accelerator.is_available():
        return bound or HOST
    accelerator: Any = torch.accelerator.current_accelerator()
    index, count = torch.accelerator.current_device_index(), torch.accelerator.device_count()
    if index == 0 and count > 1:
        # The index is also 0 where nobody has called set_device, so look for where this process keeps its tensors.
        local = dist.get_node_local_rank(fallback_rank=dist.get_rank()) % count
        index = next(filter(torch.get_device_module(accelerator).memory_reserved, [local, *range(count)]), local)
    return torch.device(accelerator.type, index)


class Channel:
    """A group's mailboxes and its communicator. Peers are ranks within the group."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.global_ranks = dist.get_process_group_ranks(group)
        self.names = [
            f"rank {rank}" if outer == rank else f"rank {rank} (global rank {outer})"
            for rank, outer in enumerate(self.global_ranks)
        ]
        self.failure: str | None = None
        self.direct_type: str | None = None  # tensors on such a device travel without visiting the host
        self.detoured = False  # whether a device's tensor has come by way of the host
        self.serials = defaultdict[tuple[int, int], int](int)  # messages so far, by (source, destination)
        self._bound_device = group.bound_device_id
        self._device: torch.device | None = None
        # destroy_process_group can close the group's connections only if neither it nor a mailbox is kept here.
        self._host: Any = weakref.proxy(group)
        self._direct = weakref.ref(group)
        self.mailboxes: dict[int, Mailbox] = {}
        weakref.finalize(group, self.mailboxes.clear).atexit = False
        if "cpu:gloo" not in dist.get_backend_config(group):
            self._host = self._host_twin(group, timeout)
        if uses_nccl(group):
            self._open_direct(group, timeout)

    def _host_twin(self, group: dist.ProcessGroup, timeout: float) -> Any:
        # Made directly, because new_group would need the ranks outside the group as well.
        store = dist.PrefixStore("gradlight", store_of(group))
        try:
            check_gloo_addresses(group, timedelta(seconds=timeout))
            return dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=timeout))
        except CommError:
            raise
        except RuntimeError as error:
            raise CommError(
                f"{self.names[self.rank]}: could not connect to the other ranks within {timeout:g} s. Every "
                f"rank of the group must open its first cross_rank scope at the same point. ({error})"
            ) from error

    def _open_direct(self, group: Any, timeout: float) -> None:
        device = self.device_for("cuda")
        with torch.cuda.device(device if device.type == "cuda" else -1):
            if group is dist.group.WORLD:  # DDP queues its all-reduces there, in an order of its own
                group = dist.new_group(backend="nccl", timeout=timedelta(seconds=max(timeout, 600)))
            self._direct, self.direct_type = weakref.ref(group), "cuda"
            # NCCL sets a communicator up at its first use, which needs every rank.
            dist.all_reduce(torch.zeros(1, device=device), group=group)

    def device_for(self, sent_from: str) -> torch.device:
        """Where a tensor lands that was sent from a device of this type. It is the same on every thread."""
        if sent_from == "cpu":
            return HOST
        self._device = self._device or own_device(self._bound_device)
        return self._device

    def open_mailbox(self, peer: int) -> Mailbox:
        self.mailboxes[peer] = Mailbox(self._host, peer)
        return self.mailboxes[peer]

    def describe(self, call: Call, peer: int, what: str) -> str:
        return f"{self.names[self.rank]}: {call.with_peer(self.names[peer])} {what}"

    def refusal(self, call: Call, peer: int, reason: str) -> CommError:
        return CommError(self.describe(call, peer, f"failed in {call.phase}: {reason}."))

    def move_direct(self, parts: list[tuple[bool, Tensor, int]]) -> None:
        """Queues (sending, tensor, peer) as one fused operation, so that crossing sends cannot block."""
        operations = [
            dist.P2POp(dist.isend if sending else dist.irecv, tensor, group=self._direct(), group_peer=peer)
            for sending, tensor, peer in parts
        ]
        try:
            with torch.cuda.device_of(parts[0][1]):  # torch requires it for a batch on NCCL
                for work in dist.batch_isend_irecv(operations):
                    work.wait()  # on CUDA the stream waits, and the host goes on
        except RuntimeError as error:
            raise PeerFailure(parts[0][2], error) from error


_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, Channel]" = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup, timeout: float) -> Channel:
    channel = _channels.get(group)
    if channel is None:
        channel = _channels[group] = Channel(group, timeout)
    return channel
