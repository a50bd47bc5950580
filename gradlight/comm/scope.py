"""`cross_rank`: the block inside which tensors can be sent, and the way to backpropagate through it."""

import contextlib
import math
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradlight.comm.chain import Chain
from gradlight.comm.channel import channel_of
from gradlight.comm.transfer import Route

MAX_BYTES = 1 << 33


class Scope:
    """What `cross_rank` yields. `rank` and `size` are within its group. It stays usable after the block."""

    def __init__(self, route: Route | None) -> None:
        self._chain = None if route is None else Chain(route)
        self.rank, self.size = (0, 1) if route is None else (route.channel.rank, route.channel.size)

    def join(self, loss: Tensor | None = None) -> Tensor:
        """The loss, or zero, such that its backward also runs every operation of this scope."""
        if loss is None:
            loss = torch.zeros((), requires_grad=torch.is_grad_enabled())
        elif not isinstance(loss, Tensor):
            raise TypeError(f"rank {self.rank}: join takes a tensor or nothing, but got {type(loss).__name__}.")
        return loss if self._chain is None else self._chain.join(loss)

    def grad(
        self,
        loss: Tensor | None,
        inputs: Tensor | Iterable[Tensor],
        *,
        create_graph: bool = False,
        retain_graph: bool | None = None,
        allow_unused: bool = False,
    ) -> tuple[Tensor, ...]:
        """`torch.autograd.grad` of the sum of all ranks' losses. Every rank calls it, even with no inputs."""
        wanted = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        roots = [self._chain.root] if self._chain and self._chain.last else []
        if not wanted and not roots:
            return ()
        grads = torch.autograd.grad(
            self.join(loss), wanted + roots, None, retain_graph, create_graph, allow_unused=allow_unused
        )
        return grads[: len(wanted)]

    def relay(self, src: int, dst: int) -> None:
        """Carries the gradient of one message from `dst` back to `src`, which have both named this rank.

        Call it where that message comes among this rank's own operations. Nothing moves until backward.
        """
        src, dst = peer_of(self, "relay", "src", src), peer_of(self, "relay", "dst", dst)
        if src == dst:
            raise ValueError(f"rank {self.rank}: relay needs two different ranks, but got {src} twice.")
        if self._chain and torch.is_grad_enabled():
            self._chain.relay(src, dst)


def peer_of(scope: Scope, op: str, role: str, value: Any) -> int:
    """Checks a rank that the user gave."""
    if type(value) is int and 0 <= value < scope.size and value != scope.rank:
        return value
    where = f"rank {scope.rank}: {op} was refused in forward: {role}={value!r}"
    try:
        peer = operator.index(value)
    except TypeError:
        raise TypeError(f"{where} is not an integer.") from None
    if peer == scope.rank:
        raise ValueError(f"{where} is this rank itself. Use the tensor directly.")
    if isinstance(value, bool) or not 0 <= peer < scope.size:
        advice = "" if dist.is_initialized() else " Call torch.distributed.init_process_group first."
        raise ValueError(f"{where} is not in the group, whose ranks are 0 to {scope.size - 1}.{advice}")
    return peer


def chain_of(scope: Scope) -> Chain | None:
    """None on a lone rank."""
    return scope._chain


def hold(scope: Scope, leaves: Sequence[Tensor]) -> None:
    """Delays these leaves' gradient hooks, and so DDP's all-reduce, until backward has left the scope."""
    if scope._chain:
        scope._chain.held = leaves


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


current: ContextVar[Scope | None] = ContextVar("gradlight_scope", default=None)


def check_timeout(timeout: float) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, but got {timeout!r}.")


@contextlib.contextmanager
def cross_rank(
    group: "dist.ProcessGroup | None" = None, timeout: float = 300, *, max_bytes: int = MAX_BYTES
) -> Iterator[Scope]:
    """Opens a scope for `send`, `recv`, `exchange` and `ring_shift`.

    A message is a tensor of any dtype and shape, None, or tuples, lists and dicts of those, and may differ at each
    call. Nothing is pickled. A tensor that the receiver does not use gets a gradient of zeros. Between two ranks, sends
    and receives pair up in order. The calls cannot be inside `checkpoint()`.

    On NCCL:

    - Every rank must open its first scope at the same point, as that makes a gloo group for the headers.
    - A tensor arrives on the `device_id` of `init_process_group`, or else the current device if that is not 0, a GPU on
      which the process has tensors, or its local rank's. One sent from a CPU arrives on the CPU.
    - A scope over all ranks gets a communicator of its own. If you pass a subgroup, do not use the one that DDP reduces
      over.
    - Data is queued only once both ranks agree on it. If a GPU fails after that, NCCL's watchdog ends the process.

    Args:
        group: peers are ranks within it. The default is all ranks, or a lone rank without torch.distributed.
        timeout: the seconds that one operation may take, in forward or in backward.
        max_bytes: the largest message that this rank sends or accepts.
    """
    check_timeout(timeout)
    if group is None and dist.is_available():
        group = dist.group.WORLD  # None until torch.distributed is initialized
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"cross_rank takes a process group that this rank belongs to, but got {group!r}.")
    if group is None or group.size() == 1:
        scope = Scope(None)
    else:
        scope = Scope(Route(channel_of(group, timeout), timeout, int(min(max_bytes, sys.maxsize))))
    token = current.set(scope)
    try:
        yield scope
    finally:
        current.reset(token)
