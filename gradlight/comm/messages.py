"""Messages on their way, and whether two ranks' views of them agree."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlight.comm import tree
from gradlight.comm.wire import Header, Offer, Spec, Want, remembered, too_big

# (source, destination), and a serial number on that link from 1 up. A gradient names the message that it answers.
MessageId = tuple[tuple[int, ...], int]
NO_ID: MessageId = ((), 0)


@dataclass(eq=False)
class Outgoing:
    peer: int
    offer: Offer
    tensors: list[Tensor]
    answered: int = 0  # for a gradient, the serial number of its message
    id: MessageId = NO_ID  # set once it has moved

    @staticmethod
    def of(value: Any, peer: int, *, via: int | None = None) -> "Outgoing":
        structure, tensors = tree.flatten(value)
        return Outgoing(peer, Offer(structure, tuple(map(Spec.of, tensors)), (), via), tensors)

    @staticmethod
    def gradients(tensors: list[Tensor], peer: int, answers: MessageId) -> "Outgoing":
        link, serial = answers
        return Outgoing(peer, Offer(tree.flat(len(tensors)), tuple(map(Spec.of, tensors)), link, None), tensors, serial)


@dataclass(eq=False)
class Incoming:
    peer: int
    want: Want
    answered: int  # as for `Outgoing`. A relay does not know it beforehand, and gives 0.
    offer: Offer = field(init=False)  # these three are set once it has moved
    tensors: list[Tensor] = field(init=False)
    id: MessageId = NO_ID

    @staticmethod
    def of(peer: int, *, answers: MessageId = NO_ID, via: int | None = None) -> "Incoming":
        link, serial = answers
        return Incoming(peer, Want(link, via, torch.is_grad_enabled()), serial)

    @property
    def value(self) -> Any:
        return tree.unflatten(self.offer.tree, iter(self.tensors))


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


def disagreement(
    mine: Header, my_serials: list[int], theirs: Header, their_serials: list[int], me: str, peer: str
) -> str | None:
    """Why the two ranks cannot go on, if so. Both reach the same verdict, as both hold both headers."""
    if reason := _mismatch(mine, theirs, me, peer):
        return reason
    for offered, wanted, sender, receiver in (
        (my_serials[: len(mine.offers)], their_serials[len(theirs.offers) :], me, peer),
        (their_serials[: len(theirs.offers)], my_serials[len(mine.offers) :], peer, me),
    ):
        for serial, expected in zip(offered, wanted, strict=False):
            if expected and serial != expected:
                return _crossed(sender, receiver)
    return None


def _crossed(sender: str, receiver: str) -> str:
    return (
        f"{sender} has the gradient of another message than {receiver} expects. Backpropagate scopes in the same "
        "order on every rank, each of them once"
    )


@remembered
def _mismatch(mine: Header, theirs: Header, me: str, peer: str) -> str | None:
    pairs = [(offer, want, me, peer) for offer, want in zip(mine.offers, theirs.wants, strict=False)]
    pairs += [(offer, want, peer, me) for offer, want in zip(theirs.offers, mine.wants, strict=False)]
    if mine.call.phase != theirs.call.phase:
        return (
            f"{peer} is in the {theirs.call.phase} of {theirs.call.op}. One rank skipped backward or part of "
            f"it; {SKIPPED_BACKWARD}"
        )
    if not pairs:
        both = "send" if mine.offers else "receive"
        if mine.call.phase != "forward":
            return f"both ranks {both} a gradient. Backpropagate scopes in the same order on every rank"
        return f"both ranks {both} first. Order the calls, or use gl.exchange for a swap"
    for offer, want, sender, receiver in pairs:
        if offer.answers != want.answers:
            return _crossed(sender, receiver)
        if offer.via != want.via:
            return f"{sender} has grad_from={offer.via} but {receiver} has grad_to={want.via}. Name the same rank"
        if not want.grad_enabled and offer.differentiable:
            return (
                f"{sender} expects a gradient back, but {receiver} runs under no_grad. Use no_grad (or "
                "create_graph) on both ranks or on neither, or detach what is sent"
            )
        if problem := too_big(offer, min(mine.max_bytes, theirs.max_bytes)):
            return problem
    return None
