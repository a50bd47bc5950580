"""Messages on their way, and whether two ranks' views of them agree."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlight.comm import tree
from gradlight.comm.wire import Header, MessageId, Offer, Spec, Want


@dataclass(eq=False)
class Outgoing:
    peer: int
    offer: Offer
    tensors: list[Tensor]
    id: MessageId = ()  # set once it has moved

    @staticmethod
    def of(value: Any, peer: int, *, answers: MessageId = (), via: int | None = None) -> "Outgoing":
        tensors: list[Tensor] = []
        shape = tree.flatten(value, tensors)
        return Outgoing(peer, Offer(shape, [Spec.of(tensor) for tensor in tensors], answers, via), tensors)


@dataclass(eq=False)
class Incoming:
    peer: int
    want: Want
    offer: Offer = field(init=False)  # these three are set once it has moved
    tensors: list[Tensor] = field(init=False)
    id: MessageId = ()

    @staticmethod
    def of(peer: int, *, answers: MessageId = (), via: int | None = None) -> "Incoming":
        return Incoming(peer, Want(answers, via, torch.is_grad_enabled()))

    @property
    def value(self) -> Any:
        return tree.unflatten(self.offer.tree, iter(self.tensors))


def differentiable(message: Outgoing | Incoming) -> list[int]:
    """The places of the message's tensors whose gradients must go back."""
    return [place for place, spec in enumerate(message.offer.specs) if spec.wants_grad]


class Batch(NamedTuple):
    """Messages that moved together."""

    sent: list[Outgoing]
    received: list[Incoming]


# Each is called with (source, destination, message, seconds waited) for every message that this rank receives.
# The ranks are global.
watchers: list[Callable[[int, int, Incoming, float], None]] = []
send_watchers: list[Callable[[Outgoing], None]] = []

SKIPPED_BACKWARD = "call scope.join(loss).backward() on every rank, or scope.join().backward() with no loss"


@contextlib.contextmanager
def watching(
    received: Callable[[int, int, Incoming, float], None], sent: Callable[[Outgoing], None] = lambda _: None
) -> Iterator[None]:
    watchers.append(received)
    send_watchers.append(sent)
    try:
        yield
    finally:
        watchers.remove(received)
        send_watchers.remove(sent)


def disagreement(mine: Header, theirs: Header, me: str, peer: str) -> str | None:
    """Why the two ranks cannot go on, if so. Both reach the same verdict, as both hold both headers."""
    pairs = [(offer, want, me, peer) for offer, want in zip(mine.offers, theirs.wants, strict=False)]
    pairs += [(offer, want, peer, me) for offer, want in zip(theirs.offers, mine.wants, strict=False)]
    if mine.call.phase != theirs.call.phase:
        return (
            f"{peer} is in the {theirs.call.phase} of {theirs.call.op}. One rank skipped backward or part of "
            f"it; {SKIPPED_BACKWARD}"
        )
    if mine.static != theirs.static or mine.moved != theirs.moved:
        return "the ranks differ in their static scopes. Open static and ordinary scopes in one order on every rank"
    if not pairs:
        both = "send" if mine.offers else "receive"
        if mine.call.phase != "forward":
            return f"both ranks {both} a gradient. Backpropagate scopes in the same order on every rank"
        return f"both ranks {both} first. Order the calls, or use gl.exchange for a swap"
    for offer, want, sender, receiver in pairs:
        if offer.answers[: len(want.answers) or None] != want.answers:
            return (
                f"{sender} has the gradient of another message than {receiver} expects. Backpropagate scopes "
                "in the same order on every rank, each of them once"
            )
        if offer.via != want.via:
            return f"{sender} has grad_from={offer.via} but {receiver} has grad_to={want.via}. Name the same rank"
        if not want.grad_enabled and any(spec.wants_grad for spec in offer.specs):
            return (
                f"{sender} expects a gradient back, but {receiver} runs under no_grad. Use no_grad (or "
                "create_graph) on both ranks or on neither, or detach what is sent"
            )
    return None
