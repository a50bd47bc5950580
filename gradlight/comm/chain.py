"""Puts moved messages into the autograd graph, in one chain.

Each node takes the empty token of the node before it and returns a new one. So a receive enters the graph, a
rank that only sends can start backward, and backward is the exact reverse of forward on every rank.
"""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlight.comm._compat import graph_is_retained
from gradlight.comm.errors import SKIPPED_BACKWARD, Call, CommError, call_of
from gradlight.comm.messages import Batch, Incoming, MessageId, Outgoing
from gradlight.comm.transfer import Route
from gradlight.comm.wire import Spec, remembered
from gradlight.model._compat import will_run


class PendingGrad(NamedTuple):
    """A message whose gradient is still to travel, to or from `peer`."""

    peer: int
    moved_with: int  # the message's own peer
    id: MessageId
    parts: list[tuple[Spec, torch.device]]


def _pending(messages: Sequence[Outgoing | Incoming]) -> tuple[list[PendingGrad], list[Tensor]]:
    """Those that have a gradient to come, and the tensors that it is for."""
    pending, tensors = [], []
    for message in messages:
        offer, parts = message.offer, []
        for place in offer.differentiable:
            tensors.append(tensor := message.tensors[place])
            parts.append((offer.specs[place], tensor.device))
        if parts:
            pending.append(
                PendingGrad(message.peer if offer.via is None else offer.via, message.peer, message.id, parts)
            )
    return pending, tensors


@dataclass
class Link:
    """What one node remembers. It holds no tensor, and its chain only weakly, so the graph has no cycle."""

    route: Route
    chain: "weakref.ref[Chain]"
    op: str
    peer: int  # the one to name in errors
    to_receive: list[PendingGrad] = field(default_factory=list)
    to_send: list[PendingGrad] = field(default_factory=list)
    relay: tuple[int, int] | None = None
    previous: "Link | None" = None
    followed: bool = False
    spent: bool = False

    def refusal(self, reason: str) -> CommError:
        return self.route.channel.refusal(Call(self.op, "backward"), self.peer, reason)

    def check_reached(self, ctx: Any) -> None:
        """Called by the node after this one, whose first input is this one's token."""
        if not will_run(ctx.next_functions[0][0]):
            raise self.refusal(
                "autograd.grad and backward(inputs=) leave it out, while the peer waits for it. Use "
                "scope.grad(loss, inputs) on every rank"
            )


class Chain:
    root: Tensor  # the first token, once there is a link
    token: Tensor  # the newest

    def __init__(self, route: Route) -> None:
        self.route = route
        self.held: Sequence[Tensor] = ()  # leaves whose .grad must wait until the whole chain has run
        self._last: Link | None = None

    @property
    def last(self) -> Link | None:
        """The newest link, unless a backward pass has used the chain up."""
        return None if self._last is None or self._last.spent else self._last

    def exchange(self, call: Call, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> None:
        """Moves the messages. Afterwards the tensors of `recvs` are part of the graph."""
        for batch in self.route.transfer(call, sends, recvs):
            if torch.is_grad_enabled():
                self.attach(call.op, batch)

    def relay(self, src: int, dst: int) -> None:
        self._append(Link(self.route, weakref.ref(self), "relay", dst, relay=(src, dst)), [], [])

    def join(self, loss: Tensor) -> Tensor:
        return loss if (last := self.last) is None else JoinFunction.apply(self.token, loss, last)

    def attach(self, op: str, batch: Batch) -> None:
        """Adds a node for messages that have moved, if any of them has a gradient to come."""
        to_receive, inputs = _pending(batch.sent)
        to_send, arrived = _pending(batch.received)
        if not (inputs or arrived):
            return
        link = Link(self.route, weakref.ref(self), op, (to_receive or to_send)[0].moved_with, to_receive, to_send)
        outputs = iter(self._append(link, inputs, arrived))
        for message in batch.received:
            for place in message.offer.differentiable:
                message.tensors[place] = next(outputs)

    def _append(self, link: Link, inputs: list[Tensor], arrived: list[Tensor]) -> list[Tensor]:
        link.previous = self.last
        if link.previous is None:
            start = torch.empty(0, device="cpu", requires_grad=True)
            self.root = self.token = HoldFunction.apply(start, *self.held) if self.held else start
        else:
            link.previous.followed = True
        self.token, *outputs = ExchangeFunction.apply(self.token, link, arrived, *inputs)
        self._last = link
        return list(outputs)


@functools.cache
def _empty(device: torch.device) -> Tensor:
    """Every token's gradient. Only its presence matters."""
    with torch.inference_mode(False):
        return torch.empty(0, device=device)


@remembered
def _label(op: str, peer: int) -> str:
    return Call(op).with_peer(f"rank {peer}")


class HoldFunction(torch.autograd.Function):
    """The chain's start. It gives its inputs no gradient, but autograd finishes them only after it has run."""

    gives_gradient = False  # for backward_graph, as is `cross_rank` below

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class ExchangeFunction(torch.autograd.Function):
    """(token, tensors sent) to (token, tensors received). The data has already moved when forward runs.

    Backward is the mirrored exchange, and is itself differentiable. No tensor is saved.
    """

    cross_rank = True

    @staticmethod
    def forward(ctx: Any, token: Tensor, link: Link, arrived: list[Tensor], *sent: Tensor) -> tuple[Tensor, ...]:
        ctx.link, ctx.token_device, ctx.label = link, (device := token.device), _label(link.op, link.peer)
        ctx.set_materialize_grads(False)
        # The token's device decides the thread and the stream of a node that has no other output.
        for tensor in reversed((*sent, *arrived)):
            device = device if tensor.is_cpu else tensor.device
        return torch.empty(0, device=device), *arrived

    @staticmethod
    def backward(ctx: Any, token: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        link: Link = ctx.link
        if link.spent:
            raise link.refusal("backward has run through it before. Use retain_graph, or a scope for each backward")
        if token is None and link.followed:
            raise link.refusal(f"later operations of its scope were left out; {SKIPPED_BACKWARD}")
        if link.previous is not None:
            link.previous.check_reached(ctx)
        # With create_graph, this exchange lengthens the chain, and the next backward pass begins with it.
        chain, call = link.chain() or Chain(link.route), call_of(link.op, "backward")
        answers = _relay(chain, call, *link.relay) if link.relay else _answer(chain, call, link, grads)
        link.spent = not graph_is_retained()
        return _empty(ctx.token_device), None, None, *answers


def _answer(chain: Chain, call: Call, link: Link, grads: Sequence[Tensor | None]) -> list[Tensor]:
    remaining, sends, recvs, answers = iter(grads), [], [], []
    for pending in link.to_send:
        filled = []
        for (spec, device), grad in zip(pending.parts, remaining, strict=False):
            filled.append(spec.allocate(device).zero_() if grad is None else grad.to_dense())
        sends.append(Outgoing.gradients(filled, pending.peer, pending.id))
    for pending in link.to_receive:
        recvs.append(Incoming.of(pending.peer, answers=pending.id))
    chain.exchange(call, sends, recvs)
    for pending, message in zip(link.to_receive, recvs, strict=True):
        for (_, device), grad in zip(pending.parts, message.tensors, strict=True):
            answers.append(grad if grad.device == device else grad.to(device))
    return answers


def _relay(chain: Chain, call: Call, src: int, dst: int) -> list[Tensor]:
    gradient = Incoming.of(dst, answers=((src, dst), 0))
    chain.exchange(call, [], [gradient])
    chain.exchange(call, [Outgoing.gradients(gradient.tensors, src, ((src, dst), gradient.answered))], [])
    return []


class JoinFunction(torch.autograd.Function):
    """(token, loss) to the loss, so that its backward runs the whole chain."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, loss: Tensor, last: Link) -> Tensor:
        ctx.last, ctx.token_device = last, token.device
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        ctx.last.check_reached(ctx)
        return _empty(ctx.token_device), grad, None
