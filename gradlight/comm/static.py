"""Static scopes. A group's first one swaps headers and is recorded, and later ones repeat it with no headers.

Each rank holds its own calls to its own recording. The recordings agreed, so the repeats agree too.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradlight.comm.channel import Channel
from gradlight.comm.delivery import Delivery
from gradlight.comm.errors import Call
from gradlight.comm.messages import SKIPPED_BACKWARD, Batch, Incoming, Outgoing
from gradlight.comm.transfer import Route
from gradlight.comm.wire import MessageId, Offer, Want


class _Request(NamedTuple):
    """All that one rank knows of a call before it swaps headers."""

    call: Call
    offers: list[tuple[int, Offer]]
    wants: list[tuple[int, Want]]

    @property
    def peer(self) -> int:
        return (self.offers or self.wants)[0][0]

    def __str__(self) -> str:
        sent = ", ".join(f"{spec.dtype}{list(spec.shape)}" for _, offer in self.offers for spec in offer.specs)
        return f"{self.call.with_peer(f'rank {self.peer}')} in {self.call.phase}{f' of {sent}' if sent else ''}"


class _Step(NamedTuple):
    request: _Request
    offers: list[Offer]  # what the receives got
    ids: list[MessageId]  # of the sends, then the receives
    batches: list[tuple[list[int], list[int]]]  # places among the sends, and among the receives


@dataclass
class _Recording:
    steps: list[_Step] = field(default_factory=list)
    scopes: int = 0  # opened so far
    done: int = 0  # steps that the newest has made


_recordings: "weakref.WeakKeyDictionary[Channel, _Recording]" = weakref.WeakKeyDictionary()


class StaticRoute(Route):
    static = True

    def __init__(self, channel: Channel, timeout: float, max_bytes: int) -> None:
        super().__init__(channel, timeout, max_bytes)
        self._recording = recording = _recordings.setdefault(channel, _Recording())
        self._left_out = recording.steps[recording.done :]  # by the scope before this one
        self._first = not recording.steps
        if not self._left_out:
            recording.done = 0
        self._number = recording.scopes = recording.scopes + 1

    def transfer(self, call: Call, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> list[Batch]:
        if not sends and not recvs:
            return []
        request = _Request(call, [(m.peer, m.offer) for m in sends], [(m.peer, m.want) for m in recvs])
        delivery, recording = Delivery(self.channel, call, self.timeout), self._recording
        delivery.check_open(request.peer)
        if reason := self._departure(request):
            self.channel.failure = str(error := delivery.refusal(request.peer, reason))
            raise error
        if self._first:
            batches = super().transfer(call, sends, recvs)
            places = [(list(map(sends.index, sent)), list(map(recvs.index, received))) for sent, received in batches]
            ids = [m.id for m in sends] + [m.id for m in recvs]
            recording.steps.append(_Step(request, [m.offer for m in recvs], ids, places))
        else:
            batches = delivery.attempt(lambda: _repeat(recording.steps[recording.done], delivery, sends, recvs))
        recording.done += 1
        return batches

    def _departure(self, request: _Request) -> str | None:
        recording = self._recording
        if self._number != recording.scopes:
            return "a newer static scope has opened. Finish each one, backward included, before the next"
        if self._left_out:
            return f"the static scope before this one left out {self._left_out[0].request}; {SKIPPED_BACKWARD}"
        recorded = recording.steps[recording.done].request if recording.done < len(recording.steps) else None
        if self._first or request == recorded:
            return None
        return (
            f"this is {request}, where the first static scope had {recorded or 'ended'}. Static scopes repeat its "
            "calls, shapes and grad mode, so use an ordinary scope for anything else"
        )


def _repeat(step: _Step, delivery: Delivery, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> list[Batch]:
    for incoming, offer in zip(recvs, step.offers, strict=True):
        incoming.offer = offer
    batches = [Batch([sends[i] for i in sent], [recvs[i] for i in received]) for sent, received in step.batches]
    for batch in batches:
        delivery.move(batch, (), {})
    messages: list[Outgoing | Incoming] = [*sends, *recvs]
    for message, recorded in zip(messages, step.ids, strict=True):
        message.id = recorded  # so that backward, which names what it answers, repeats too
    return batches
