"""Whether gloo can connect the ranks of several nodes.

gloo listens at the address of its node's host name. On many clusters that is a loopback address, while NCCL finds the
real network by itself. Some ranks would then be refused, and the others would wait until the timeout.
"""

import contextlib
import ipaddress
import json
import os
import socket
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gradlight.comm._compat import store_of
from gradlight.comm.errors import CommError

_sound: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


def _listens_on_loopback() -> bool:
    """gloo takes the first of the name's addresses that it can bind, and loopback if there is none."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return False
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return ipaddress.ip_address(address[0]).is_loopback
    return True


def check_gloo_addresses(group: Any, timeout: timedelta | None) -> None:
    """Collective, through the group's store. It raises on all ranks or on none."""
    if group in _sound or "gloo" in dist.get_backend_config(group):  # then gloo has connected them already
        return
    store = dist.PrefixStore("gradlight/addresses", store_of(group))
    store.set(str(group.rank()), json.dumps([socket.gethostname(), _listens_on_loopback()]))
    keys = [str(rank) for rank in range(group.size())]
    if timeout is not None:
        store.wait(keys, timeout)
    ranks = [json.loads(entry) for entry in store.multi_get(keys)]
    unreachable = [host for host, loopback in ranks if loopback]
    if unreachable and len({host for host, _ in ranks}) > 1:
        raise CommError(
            f"rank {group.rank()}: gradlight needs gloo beside NCCL, and on the node {unreachable[0]} gloo would "
            "listen on a loopback address, which the other nodes cannot reach. On every node, set GLOO_SOCKET_IFNAME "
            "to the network interface that connects them, such as eth0. `ip address` lists the interfaces."
        )
    _sound.add(group)
