"""Moving one call's messages. Nothing is handed over until the two ranks' headers agree.

1. Swap headers with every peer. The two headers fix which messages the pair moves, and whether they agree. Host data
   of a moderate size goes in the header's frame, so that is all it takes.
2. A pair moves its messages at once if either rank has no other peer, or has more messages for a later call
   of the other. What remains, as in a ring, moves last as one batch.
3. Before a batch, a rank with several peers tells each of them that it has stopped waiting for the others.

So other data is posted only when every rank that it involves is committed to posting the matching data and nothing
else first. A mistake therefore shows as a clean error on the host, and never as a stuck NCCL queue.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradlight.comm import payload, wire
from gradlight.comm.channel import Channel
from gradlight.comm.errors import Call, CommError, PeerFailure
from gradlight.comm.messages import SKIPPED_BACKWARD, Batch, Incoming, Outgoing, disagreement, send_watchers, watchers

_Frame = tuple[bytes, list[Tensor]]  # what `Mailbox.send` takes


class Route(NamedTuple):
    """A channel, and the limits that one scope puts on it."""

    channel: Channel
    timeout: float
    max_bytes: int

    def transfer(self, call: Call, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> list[Batch]:
        """Moves the messages, and returns them in the batches and the order in which they moved."""
        return _Transfer(self, call, sends, recvs).run() if sends or recvs else []


class _Pair:
    """What is left to move between this rank and one peer, and their latest headers."""

    mine: wire.Header
    theirs: wire.Header
    serials: list[int]  # mine
    sent_inline: int  # bytes of data in my frame
    received_inline: int

    def __init__(self, channel: Channel, peer: int) -> None:
        self.peer, self.mailbox = peer, channel.mailbox(peer)
        self.sends: list[Outgoing] = []
        self.recvs: list[Incoming] = []

    @property
    def last_batch(self) -> bool:
        """Whether both ranks have other peers and all their messages match, so that these move with the others'."""
        mine, theirs = self.mine, self.theirs
        if not (mine.busy and theirs.busy):
            return False
        return (len(mine.offers), len(mine.wants)) == (len(theirs.wants), len(theirs.offers))


class _Transfer:
    """One call's use of a channel, under one deadline."""

    def __init__(self, route: Route, call: Call, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> None:
        self.route, self.channel, self.call = route, route.channel, call
        self.started = time.monotonic()
        self.deadline = self.started + route.timeout
        self.pairs: dict[int, _Pair] = {}
        for outgoing in sends:
            self.pair(outgoing.peer).sends.append(outgoing)
        for incoming in recvs:
            self.pair(incoming.peer).recvs.append(incoming)

    def pair(self, peer: int) -> _Pair:
        if self.channel.failure:
            raise self.refusal(peer, f"an earlier failure closed this group to further use ({self.channel.failure})")
        if peer not in self.pairs:
            self.pairs[peer] = _Pair(self.channel, peer)
        return self.pairs[peer]

    def run(self) -> list[Batch]:
        frames = {pair: self.prepare(pair) for pair in self.pairs.values()}  # may raise, before anything is sent
        try:
            try:
                return self.negotiate(frames)
            except PeerFailure as failure:
                raise self.lost(failure) from None
        except BaseException as error:  # the two ends may no longer agree on what has moved
            self.channel.failure = str(error) or type(error).__name__
            raise

    def negotiate(self, frames: dict[_Pair, _Frame]) -> list[Batch]:
        for pair, frame in frames.items():
            pair.mailbox.send(*frame)
        batches, last = [], []
        for pair in frames:
            self.listen(pair)
            while not pair.last_batch:
                batches.append(self.commit([pair]))
                if not (pair.sends or pair.recvs):
                    break
                pair.mailbox.send(*self.prepare(pair))
                self.listen(pair)
            else:
                last.append(pair)
        return [*batches, self.commit(last)] if last else batches

    def prepare(self, pair: _Pair) -> _Frame:
        offers, wants = tuple([m.offer for m in pair.sends]), tuple([m.want for m in pair.recvs])
        pair.mine = wire.Header(self.call, len(self.pairs) > 1, self.route.max_bytes, offers, wants)
        pair.serials = [m.answered for m in pair.sends] + [m.answered for m in pair.recvs]
        try:
            header = wire.pack(pair.mine, pair.serials)
        except ValueError as error:
            what = f"was refused in {self.call.phase}: {error}."
            raise ValueError(self.channel.describe(self.call, pair.peer, what)) from None
        pair.sent_inline = payload.inline_bytes(offers, self.channel.direct_type)
        return header, payload.plain_tensors(self.channel, pair.sends) if pair.sent_inline else []

    def listen(self, pair: _Pair) -> None:
        """Takes the peer's frame, and gives the receives that it matches their tensors."""
        channel, mailbox = self.channel, pair.mailbox
        try:
            header, pair.received_inline = mailbox.receive(self.deadline)
            pair.theirs, serials = wire.unpack(header)
            if pair.received_inline != payload.inline_bytes(pair.theirs.offers, channel.direct_type):
                raise ValueError("its data and its tensors differ in size")
        except ValueError as error:
            raise self.refusal(pair.peer, f"the peer's header is malformed: {error}") from None
        names = channel.names[channel.rank], channel.names[pair.peer]
        if reason := disagreement(pair.mine, pair.serials, pair.theirs, serials, *names):
            mailbox.finish(self.deadline)  # the peer needs all of this rank's frame to reach the same verdict
            raise self.refusal(pair.peer, reason)
        for incoming, offer, serial in zip(pair.recvs, pair.theirs.offers, serials, strict=False):
            incoming.offer, incoming.answered, incoming.tensors = offer, serial, payload.allocate(channel, offer)
            for tensor in incoming.tensors if pair.received_inline else ():
                mailbox.read(tensor)
        mailbox.reopen()

    def commit(self, pairs: list[_Pair]) -> Batch:
        """Moves the messages that these pairs have agreed on."""
        if len(self.pairs) > 1:
            for pair in pairs:
                pair.mailbox.signal()
        batch = Batch([], [])
        separate: list[Outgoing | Incoming] = []
        for pair in pairs:
            if pair.theirs.busy:
                pair.mailbox.await_signal(self.deadline)
            taken, given = len(pair.theirs.wants), len(pair.theirs.offers)
            sent, pair.sends = pair.sends[:taken], pair.sends[taken:]
            received, pair.recvs = pair.recvs[:given], pair.recvs[given:]
            batch.sent.extend(sent)
            batch.received.extend(received)
            separate += [] if pair.received_inline else received
            separate += [] if pair.sent_inline else sent
        if separate:
            payload.post(self.channel, separate)
        for pair in pairs:
            pair.mailbox.finish(self.deadline)
        self.deliver(batch)
        return batch

    def deliver(self, batch: Batch) -> None:
        """Numbers the messages that have moved, and tells the watchers."""
        channel, rank, outer = self.channel, self.channel.rank, self.channel.global_ranks
        for outgoing in batch.sent:
            outgoing.id = channel.next_id(rank, outgoing.peer)
            for send_watcher in tuple(send_watchers):
                send_watcher(outgoing)
        for incoming in batch.received:
            payload.land(channel, incoming)
            incoming.id = channel.next_id(incoming.peer, rank)
            for watcher in tuple(watchers):
                watcher(outer[incoming.peer], outer[rank], incoming, time.monotonic() - self.started)

    def refusal(self, peer: int, reason: str) -> CommError:
        return self.channel.refusal(self.call, peer, reason)

    def lost(self, failure: PeerFailure) -> CommError:
        peer = self.channel.names[failure.peer]
        if time.monotonic() < self.deadline:
            cause = str(failure).rpartition("] ")[2].partition(". ")[0]
            return self.refusal(failure.peer, f"{peer} has exited or given up; see its output ({cause})")
        remedy = (
            f"may have skipped backward; {SKIPPED_BACKWARD}"
            if self.call.phase == "backward"
            else "is stalled or makes no matching call. If it is only slow, raise the timeout"
        )
        what = f"timed out after {self.route.timeout:g} s in {self.call.phase}. {peer.capitalize()} {remedy}."
        return CommError(self.channel.describe(self.call, failure.peer, what))
