"""Moving one call's messages: agree over gloo first, and only then touch the data.

Data is posted only when every rank that it involves is committed to posting the matching data and nothing
else first. A mistake therefore shows as a clean error on the host, and never as a stuck NCCL queue.

1. Greet every peer. The two greetings fix which messages the pair moves, and whether they agree.
2. A pair moves its messages at once if either rank has no other peer, or has more messages for a later call
   of the other. What remains, as in a ring, moves last as one batch.
3. Before a batch, a rank with several peers tells each of them that it has stopped waiting for the others.
"""

import io
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradlight.comm import payload, wire
from gradlight.comm.channel import GO, GREETING, OVERFLOW, Channel, PeerFailure, Posted
from gradlight.comm.errors import Call, CommError
from gradlight.comm.messages import SKIPPED_BACKWARD, Batch, Incoming, Outgoing, disagreement, send_watchers, watchers


@dataclass(frozen=True)
class Route:
    """A channel, and the limits that one scope puts on it."""

    channel: Channel
    timeout: float
    max_bytes: int

    def transfer(self, call: Call, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> list[Batch]:
        """Moves the messages, and returns them in the batches and the order in which they moved."""
        return _Transfer(self, call, sends, recvs).run()

    def describe(self, call: Call, peer: int, what: str) -> str:
        name = self.channel.name
        return f"{name(self.channel.rank)}: {call.with_peer(name(peer))} {what}"

    def too_big(self, offer: wire.Offer) -> str | None:
        if offer.nbytes <= self.max_bytes:
            return None
        return (
            f"the message has {offer.nbytes} bytes, and the limit is {self.max_bytes}. Split it, or raise "
            "cross_rank(max_bytes=) on both ranks"
        )


@dataclass
class _Pair:
    """What is left to move between this rank and one peer."""

    peer: int
    sends: list[Outgoing] = field(default_factory=list)
    recvs: list[Incoming] = field(default_factory=list)
    mine: wire.Greeting = field(init=False)
    theirs: wire.Greeting = field(init=False)
    frame: bytearray = field(init=False)  # theirs
    delivered: bool = False  # whether our data rode along with our greeting
    greetings: list[Posted] = field(init=False)
    overflow: list[Posted] = field(init=False)

    @property
    def last_batch(self) -> bool:
        mine, theirs = self.mine, self.theirs
        mirrored = (len(mine.offers), len(mine.wants)) == (len(theirs.wants), len(theirs.offers))
        return mirrored and mine.busy and theirs.busy


class _Transfer:
    def __init__(self, route: Route, call: Call, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> None:
        self.route, self.channel, self.call = route, route.channel, call
        self.started = time.monotonic()
        self.deadline = self.started + route.timeout
        self.pairs = {peer: _Pair(peer) for peer in [m.peer for m in sends] + [m.peer for m in recvs]}
        for outgoing in sends:
            self.pairs[outgoing.peer].sends.append(outgoing)
        for incoming in recvs:
            self.pairs[incoming.peer].recvs.append(incoming)

    def run(self) -> list[Batch]:
        if self.pairs and self.channel.failure:
            reason = f"an earlier failure closed this group to further use ({self.channel.failure})"
            raise self.refusal(next(iter(self.pairs)), reason)
        greetings = [self.prepare(pair) for pair in self.pairs.values()]  # may raise, before anything is sent
        try:
            try:
                batches = self.converse(greetings)
            except PeerFailure as failure:
                raise self.lost(failure) from None
        except BaseException as error:
            self.channel.failure = str(error) or type(error).__name__
            raise
        self.channel.in_flight.clear()
        return batches

    def converse(self, greetings: list[tuple[bytearray, bytearray]]) -> list[Batch]:
        for pair, greeting in zip(self.pairs.values(), greetings, strict=True):
            self.greet(pair, *greeting)
        batches, last = [], []
        for pair in self.pairs.values():
            self.listen(pair)
            while not pair.last_batch:
                batches.append(self.move([pair]))
                if not (pair.sends or pair.recvs):
                    break
                self.greet(pair, *self.prepare(pair))
                self.listen(pair)
            else:
                last.append(pair)
        return [*batches, self.move(last)] if last else batches

    def prepare(self, pair: _Pair) -> tuple[bytearray, bytearray]:
        offers, wants = [m.offer for m in pair.sends], [m.want for m in pair.recvs]
        pair.mine = wire.Greeting(self.call, len(self.pairs) > 1, offers, wants)
        try:
            for problem in filter(None, map(self.route.too_big, offers)):
                raise ValueError(problem)
            return wire.pack(pair.mine, payload.small(self.channel, pair.sends))
        except ValueError as error:
            what = f"was refused in {self.call.phase}: {error}."
            raise ValueError(self.route.describe(self.call, pair.peer, what)) from None

    def greet(self, pair: _Pair, frame: bytearray, rest: bytearray) -> None:
        post = self.channel.post
        pair.frame, pair.delivered = bytearray(wire.FRAME_BYTES), bool(wire.carried(frame))
        pair.greetings = [post(False, pair.frame, pair.peer, GREETING), post(True, frame, pair.peer, GREETING)]
        pair.overflow = [post(True, rest, pair.peer, OVERFLOW)] if rest else []

    def listen(self, pair: _Pair) -> None:
        self.wait(pair.greetings)
        try:
            rest = bytearray(wire.overflow(pair.frame))
            if rest:
                self.wait([self.channel.post(False, rest, pair.peer, OVERFLOW)])
            pair.theirs = wire.unpack(pair.frame, rest)
        except ValueError as error:
            raise self.refusal(pair.peer, f"the peer's header is malformed: {error}") from None
        name = self.channel.name
        if reason := disagreement(pair.mine, pair.theirs, name(self.channel.rank), name(pair.peer)):
            self.wait(pair.overflow)  # the peer needs all of the greeting to reach the same verdict
            raise self.refusal(pair.peer, reason)
        for reason in filter(None, map(self.route.too_big, pair.theirs.offers)):
            raise self.refusal(pair.peer, reason)

    def move(self, pairs: list[_Pair]) -> Batch:
        post = self.channel.post
        batch = Batch([], [])
        signals = []
        for pair in pairs:
            signals += pair.overflow
            signals += [post(False, bytearray(1), pair.peer, GO)] if pair.theirs.busy else []
            signals += [post(True, bytearray(1), pair.peer, GO)] if pair.mine.busy else []
            for incoming, offer in zip(pair.recvs, pair.theirs.offers, strict=False):
                incoming.offer = offer
                batch.received.append(incoming)
            batch.sent.extend(pair.sends[: len(pair.theirs.wants)])
            del pair.sends[: len(pair.theirs.wants)], pair.recvs[: len(pair.theirs.offers)]
        self.wait(signals)
        arrived = {pair.peer: io.BytesIO(data) for pair in pairs if (data := wire.carried(pair.frame))}
        self.wait(payload.post(self.channel, batch, [pair.peer for pair in pairs if pair.delivered], arrived))
        payload.land(self.channel, batch)
        rank, outer = self.channel.rank, self.channel.global_ranks
        for outgoing in batch.sent:
            outgoing.id = self.next_id(rank, outgoing.peer)
            for send_watcher in tuple(send_watchers):
                send_watcher(outgoing)
        for incoming in batch.received:
            incoming.id = self.next_id(incoming.peer, rank)
            for watcher in tuple(watchers):
                watcher(outer[incoming.peer], outer[rank], incoming, time.monotonic() - self.started)
        return batch

    def next_id(self, source: int, destination: int) -> wire.MessageId:
        self.channel.serials[source, destination] += 1
        return source, destination, self.channel.serials[source, destination]

    def wait(self, posted: list[Posted]) -> None:
        for each in posted:
            self.channel.wait(each, self.deadline)

    def refusal(self, peer: int, reason: str) -> CommError:
        return CommError(self.route.describe(self.call, peer, f"failed in {self.call.phase}: {reason}."))

    def lost(self, failure: PeerFailure) -> CommError:
        peer = self.channel.name(failure.peer)
        if time.monotonic() < self.deadline:
            cause = str(failure).rpartition("] ")[2].partition(". ")[0]
            return self.refusal(failure.peer, f"{peer} has exited or given up; see its output ({cause})")
        remedy = (
            f"may have skipped backward; {SKIPPED_BACKWARD}"
            if self.call.phase == "backward"
            else "is stalled or makes no matching call. If it is only slow, raise the timeout"
        )
        what = f"timed out after {self.route.timeout:g} s in {self.call.phase}. {peer.capitalize()} {remedy}."
        return CommError(self.route.describe(self.call, failure.peer, what))
