"""Messages on their way, and who hears of them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlight.comm import tree
from gradlight.comm.wire import Offer, Spec, Want, remembered

# (source, destination), and a serial number on that link from 1 up. A gradient names the message that it answers.
MessageId = tuple[tuple[int, ...], int]
NO_ID: MessageId = ((), 0)
_offer, _want = remembered(Offer), remembered(Want)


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
        return Outgoing(peer, _offer(structure, tuple(map(Spec.of, tensors)), (), via), tensors)

    @staticmethod
    def gradients(tensors: list[Tensor], peer: int, answers: MessageId) -> "Outgoing":
        link, serial = answers
        return Outgoing(
            peer, _offer(tree.flat(len(tensors)), tuple(map(Spec.of, tensors)), link, None), tensors, serial
        )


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
        return Incoming(peer, _want(link, via, torch.is_grad_enabled()), serial)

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
