"""Moving one call's messages. Nothing is handed over until the two ranks' headers agree.

1. Swap headers with every peer. The two headers fix which messages the pair moves, and whether they agree. Host data
   that is small goes in the header's frame, so that is all it takes.
2. A pair moves its messages at once if either rank has no other peer, or has more messages for a later call
   of the other. What remains, as in a ring, moves last as one batch.
3. Before a batch, a rank with several peers tells each of them that it has stopped waiting for the others.

So other data is posted only when every rank that it involves is committed to posting the matching data and nothing
else first. A mistake therefore shows as a clean error on the host, and never as a stuck NCCL queue.
"""

import operator
import time
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradlight.comm import payload
from gradlight.comm.channel import Channel
from gradlight.comm.errors import SKIPPED_BACKWARD, Call, CommError, PeerFailure
from gradlight.comm.messages import Batch, Incoming, Outgoing, send_watchers, watchers
from gradlight.comm.terms import Proposal, Terms, proposal_of, terms_of

_offer, _want, _answered = map(operator.attrgetter, ("offer", "want", "answered"))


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

    proposal: Proposal
    serials: tuple[int, ...]  # mine
    inline: Sequence[Tensor]  # those that share my frame
    terms: Terms

    def __init__(self, channel: Channel, peer: int) -> None:
        self.peer, self.mailbox = peer, channel.mailboxes.get(peer) or channel.open_mailbox(peer)
        self.sends: list[Outgoing] = []
        self.recvs: list[Incoming] = []


class _Transfer:
    """One call's use of a channel, under one deadline."""

    def __init__(self, route: Route, call: Call, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> None:
        self.route, self.channel, self.call = route, route.channel, call
        if failure := self.channel.failure:
            peer = (sends or recvs)[0].peer
            raise self.refusal(peer, f"an earlier failure closed this group to further use ({failure})")
        self.started = time.monotonic()
        self.deadline = self.started + route.timeout
        self.pairs: dict[int, _Pair] = {}
        messages: tuple[Outgoing | Incoming, ...] = (*sends, *recvs)
        for message in messages:
            pair = self.pairs[message.peer] = self.pairs.get(message.peer) or _Pair(self.channel, message.peer)
            if isinstance(message, Outgoing):
                pair.sends.append(message)
            else:
                pair.recvs.append(message)
        self.busy = len(self.pairs) > 1

    def run(self) -> list[Batch]:
        for pair in self.pairs.values():
            self.prepare(pair)  # may raise, before anything is sent
        try:
            try:
                return self.negotiate()
            except PeerFailure as failure:
                raise self.lost(failure) from None
        except BaseException as error:  # the two ends may no longer agree on what has moved
            self.channel.failure = str(error) or type(error).__name__
            raise

    def negotiate(self) -> list[Batch]:
        for pair in self.pairs.values():
            pair.mailbox.send(pair.proposal.text % pair.serials, pair.inline)
        batches, last = [], []
        for pair in self.pairs.values():
            self.listen(pair)
            while not pair.terms.last_batch:
                batches.append(self.commit([pair]))
                if not (pair.sends or pair.recvs):
                    break
                self.prepare(pair)
                pair.mailbox.send(pair.proposal.text % pair.serials, pair.inline)
                self.listen(pair)
            else:
                last.append(pair)
        return [*batches, self.commit(last)] if last else batches

    def prepare(self, pair: _Pair) -> None:
        channel, offers, wants = self.channel, tuple(map(_offer, pair.sends)), tuple(map(_want, pair.recvs))
        try:
            pair.proposal = proposal_of(self.call, self.busy, self.route.max_bytes, offers, wants, channel.direct_type)
        except ValueError as error:
            what = f"was refused in {self.call.phase}: {error}."
            raise ValueError(channel.describe(self.call, pair.peer, what)) from None
        pair.serials = tuple(map(_answered, (*pair.sends, *pair.recvs)))
        pair.inline = payload.plain_tensors(channel, pair.sends) if pair.proposal.inline else ()

    def listen(self, pair: _Pair) -> None:
        """Takes the peer's frame, and gives the receives that it matches their tensors."""
        channel, mailbox = self.channel, pair.mailbox
        try:
            header, inline = mailbox.receive(self.deadline)
            text, *lines = header.split(b"\n")
            terms = pair.terms = terms_of(pair.proposal, text, channel.names[channel.rank], channel.names[pair.peer])
            if len(serials := tuple(map(int, lines))) != terms.taken + terms.given:
                raise ValueError("its messages and their serial numbers differ in number")
            if inline != terms.inline:
                raise ValueError("its data and its tensors differ in size")
        except ValueError as error:
            raise self.refusal(pair.peer, f"the peer's header is malformed: {error}") from None
        if reason := terms.refusal(pair.serials + serials):
            mailbox.finish(self.deadline)  # the peer needs all of this rank's frame to reach the same verdict
            raise self.refusal(pair.peer, reason)
        for incoming, offer, serial in zip(pair.recvs, terms.theirs.offers, serials, strict=False):
            incoming.offer, incoming.answered, incoming.tensors = offer, serial, payload.allocate(channel, offer)
            if inline:
                mailbox.read(incoming.tensors)
        mailbox.reopen()

    def commit(self, pairs: list[_Pair]) -> Batch:
        """Moves the messages that these pairs have agreed on, numbers them, and tells the watchers."""
        channel, rank = self.channel, self.channel.rank
        for pair in pairs if self.busy else ():
            pair.mailbox.signal()
        sent: list[Outgoing] = []
        received: list[Incoming] = []
        separate: list[Outgoing | Incoming] = []
        for pair in pairs:
            terms = pair.terms
            if terms.theirs.busy:
                pair.mailbox.await_signal(self.deadline)
            sent += (sends := pair.sends[: terms.taken])
            received += (recvs := pair.recvs[: terms.given])
            del pair.sends[: terms.taken], pair.recvs[: terms.given]
            separate += () if terms.inline else recvs
            separate += () if pair.proposal.inline else sends
        if separate:
            payload.post(channel, separate)
        for pair in pairs:
            pair.mailbox.finish(self.deadline)
        for outgoing in sent:
            channel.serials[link := (rank, outgoing.peer)] += 1
            outgoing.id = link, channel.serials[link]
            for send_watcher in tuple(send_watchers):
                send_watcher(outgoing)
        for incoming in received:
            payload.land(channel, incoming)
            channel.serials[link := (incoming.peer, rank)] += 1
            incoming.id, outer = (link, channel.serials[link]), channel.global_ranks
            for watcher in tuple(watchers):
                watcher(outer[incoming.peer], outer[rank], incoming, time.monotonic() - self.started)
        return Batch(sent, received)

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
