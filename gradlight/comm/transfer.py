"""Moving one call's messages: agree over gloo first, and only then touch the data.

Data is posted only when every rank that it involves is committed to posting the matching data and nothing
else first. A mistake therefore shows as a clean error on the host, and never as a stuck NCCL queue.

1. Swap headers with every peer. The two headers fix which messages the pair moves, and whether they agree.
2. A pair moves its messages at once if either rank has no other peer, or has more messages for a later call
   of the other. What remains, as in a ring, moves last as one batch.
3. Before a batch, a rank with several peers tells each of them that it has stopped waiting for the others.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradlight.comm import payload, wire
from gradlight.comm.channel import GO, HEADER, OVERFLOW, Channel, Posted
from gradlight.comm.delivery import Delivery
from gradlight.comm.errors import Call
from gradlight.comm.messages import Batch, Incoming, Outgoing, disagreement


class Route:
    """A channel, and the limits that one scope puts on it."""

    static = False

    def __init__(self, channel: Channel, timeout: float, max_bytes: int) -> None:
        self.channel, self.timeout, self.max_bytes = channel, timeout, max_bytes

    def transfer(self, call: Call, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> list[Batch]:
        """Moves the messages, and returns them in the batches and the order in which they moved."""
        return _Transfer(self, call, sends, recvs).run()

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
    mine: wire.Header = field(init=False)
    theirs: wire.Header = field(init=False)
    frame: bytearray = field(init=False)  # theirs
    delivered: bool = False  # whether our data rode along with our header
    headers: list[Posted] = field(init=False)
    overflow: list[Posted] = field(init=False)

    @property
    def last_batch(self) -> bool:
        mine, theirs = self.mine, self.theirs
        mirrored = (len(mine.offers), len(mine.wants)) == (len(theirs.wants), len(theirs.offers))
        return mirrored and mine.busy and theirs.busy


class _Transfer(Delivery):
    def __init__(self, route: Route, call: Call, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> None:
        super().__init__(route.channel, call, route.timeout)
        self.route = route
        self.pairs = {peer: _Pair(peer) for peer in [m.peer for m in sends] + [m.peer for m in recvs]}
        for outgoing in sends:
            self.pairs[outgoing.peer].sends.append(outgoing)
        for incoming in recvs:
            self.pairs[incoming.peer].recvs.append(incoming)

    def run(self) -> list[Batch]:
        if self.pairs:
            self.check_open(next(iter(self.pairs)))
        headers = [self.prepare(pair) for pair in self.pairs.values()]  # may raise, before anything is sent
        return self.attempt(lambda: self.negotiate(headers))

    def negotiate(self, headers: list[tuple[bytearray, bytearray]]) -> list[Batch]:
        for pair, header in zip(self.pairs.values(), headers, strict=True):
            self.swap_headers(pair, *header)
        batches, last = [], []
        for pair in self.pairs.values():
            self.listen(pair)
            while not pair.last_batch:
                batches.append(self.commit([pair]))
                if not (pair.sends or pair.recvs):
                    break
                self.swap_headers(pair, *self.prepare(pair))
                self.listen(pair)
            else:
                last.append(pair)
        return [*batches, self.commit(last)] if last else batches

    def prepare(self, pair: _Pair) -> tuple[bytearray, bytearray]:
        offers, wants = [m.offer for m in pair.sends], [m.want for m in pair.recvs]
        rank, serials = self.channel.rank, self.channel.serials
        moved = serials[rank, pair.peer] + serials[pair.peer, rank]
        pair.mine = wire.Header(self.call, len(self.pairs) > 1, offers, wants, self.route.static, moved)
        try:
            for problem in filter(None, map(self.route.too_big, offers)):
                raise ValueError(problem)
            return wire.pack(pair.mine, payload.small(self.channel, pair.sends))
        except ValueError as error:
            what = f"was refused in {self.call.phase}: {error}."
            raise ValueError(self.channel.describe(self.call, pair.peer, what)) from None

    def swap_headers(self, pair: _Pair, frame: bytearray, rest: bytearray) -> None:
        post = self.channel.post
        pair.frame, pair.delivered = bytearray(wire.FRAME_BYTES), bool(wire.carried(frame))
        pair.headers = [post(False, pair.frame, pair.peer, HEADER), post(True, frame, pair.peer, HEADER)]
        pair.overflow = [post(True, rest, pair.peer, OVERFLOW)] if rest else []

    def listen(self, pair: _Pair) -> None:
        self.wait(pair.headers)
        try:
            rest = bytearray(wire.overflow(pair.frame))
            if rest:
                self.wait([self.channel.post(False, rest, pair.peer, OVERFLOW)])
            pair.theirs = wire.unpack(pair.frame, rest)
        except ValueError as error:
            raise self.refusal(pair.peer, f"the peer's header is malformed: {error}") from None
        name = self.channel.name
        if reason := disagreement(pair.mine, pair.theirs, name(self.channel.rank), name(pair.peer)):
            self.wait(pair.overflow)  # the peer needs all of the header to reach the same verdict
            raise self.refusal(pair.peer, reason)
        for reason in filter(None, map(self.route.too_big, pair.theirs.offers)):
            raise self.refusal(pair.peer, reason)

    def commit(self, pairs: list[_Pair]) -> Batch:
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
        self.move(batch, [pair.peer for pair in pairs if pair.delivered], arrived)
        return batch
