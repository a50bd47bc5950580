"""The differentiable operations. A value is a tensor, None, or nested tuples, lists and dicts of them."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from gradlight.comm.errors import Call, call_of
from gradlight.comm.messages import Incoming, Outgoing
from gradlight.comm.scope import Scope, chain_of, current, distributed, peer_of
from gradlight.model._compat import eager_only, in_backward, in_function_forward

Value = TypeVar("Value")


def send(x: Any, dst: int, *, grad_from: int | None = None) -> None:
    """Sends `x` to rank `dst`, and waits until it is taken. In backward, its gradient comes back.

    With `grad_from`, the gradient comes through that rank, which calls `scope.relay`.
    """
    run_exchange("send", [(x, dst)], [], grad_from)


def recv(src: int, *, grad_to: int | None = None) -> Any:
    """Returns what rank `src` sends, whatever its shape and dtype. In backward, its gradient goes back.

    With `grad_to`, the gradient goes through that rank, which calls `scope.relay`.
    """
    return run_exchange("recv", [], [src], grad_to)[0]


def exchange(send: Iterable[tuple[Any, int]] = (), recv: Iterable[int] = ()) -> tuple[Any, ...]:
    """Sends each (value, rank) of `send` and returns a tuple with one value from each rank of `recv`.

    The others may answer with separate calls. It then serves them in the order listed, sends first, so a rank that is
    listed earlier must not wait for one that is listed later.
    """
    sends = list(send)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in sends):
        raise TypeError("exchange takes send=[(value, rank), ...], a list of pairs.")
    return run_exchange("exchange", sends, list(recv))


def ring_shift(x: Value, offset: int = 1) -> Value:
    """Sends `x` to `rank + offset`, and returns what `rank - offset` sent. A lone rank gets `x` itself."""
    if not distributed() or dist.get_world_size() == 1:
        return x
    return _shift(x, offset)


@eager_only
def _shift(x: Value, offset: int) -> Value:
    scope = _scope("ring_shift", [], [])
    if operator.index(offset) % scope.size == 0:
        return x
    to, source = (scope.rank + offset) % scope.size, (scope.rank - offset) % scope.size
    shifted: Value = run_exchange("ring_shift", [(x, to)], [source])[0]
    return shifted


def _scope(op: str, sends: Sequence[tuple[Any, int]], srcs: Sequence[int]) -> Scope:
    scope = current.get()
    recomputed = in_backward() or in_function_forward()
    if scope is not None and not recomputed:
        return scope
    peers = [*(dst for _, dst in sends), *srcs]
    what = Call(op).with_peer(f"rank {', '.join(map(str, peers))}") if peers else op
    where = f"rank {dist.get_rank() if distributed() else 0}: {what} was refused"
    if recomputed:
        raise RuntimeError(
            f"{where} in {'backward' if in_backward() else 'forward'}: it runs inside checkpoint(), a hook or a "
            "custom Function, where the peer would not repeat it. Move it outside."
        )
    raise RuntimeError(
        f"{where} in forward: it is outside a scope. Call it inside `with gl.cross_rank() as scope:`, or train "
        "with gl.GridStrategy."
    )


def ranks_of_scope(op: str) -> list[int]:
    """The global number of each rank of the open scope."""
    chain = chain_of(_scope(op, [], []))
    return chain.route.channel.global_ranks if chain else []


@eager_only
def run_exchange(
    op: str, sends: Sequence[tuple[Any, int]], srcs: Sequence[int], via: int | None = None
) -> tuple[Any, ...]:
    scope = _scope(op, sends, srcs)
    outgoing, incoming = [], []
    for value, dst in sends:
        peer = peer_of(scope, op, "dst", dst)
        through = None if via in (None, peer) else peer_of(scope, op, "grad_from", via)
        try:
            outgoing.append(Outgoing.of(value, peer, via=through))
        except (TypeError, ValueError) as error:
            what = Call(op).with_peer(f"rank {peer}")
            raise type(error)(f"rank {scope.rank}: {what} was refused in forward: {error}.") from None
    for src in srcs:
        peer = peer_of(scope, op, "src", src)
        incoming.append(Incoming.of(peer, via=None if via in (None, peer) else peer_of(scope, op, "grad_to", via)))
    if chain := chain_of(scope):
        chain.exchange(call_of(op), outgoing, incoming)
    return tuple([message.value for message in incoming])
