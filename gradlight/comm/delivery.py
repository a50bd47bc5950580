"""Moving the messages that both ends are committed to, and naming the cause when that fails."""

import io
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from gradlight.comm import payload
from gradlight.comm.channel import Channel, PeerFailure, Posted
from gradlight.comm.errors import Call, CommError
from gradlight.comm.messages import SKIPPED_BACKWARD, Batch, send_watchers, watchers
from gradlight.comm.wire import MessageId


@dataclass
class Delivery:
    """One call's use of a channel, under one deadline."""

    channel: Channel
    call: Call
    timeout: float

    def __post_init__(self) -> None:
        self.started = time.monotonic()

    def check_open(self, peer: int) -> None:
        if self.channel.failure:
            raise self.refusal(peer, f"an earlier failure closed this group to further use ({self.channel.failure})")

    def attempt(self, work: Callable[[], list[Batch]]) -> list[Batch]:
        """Any failure closes the channel, as the two ends may no longer agree on what has moved."""
        try:
            try:
                batches = work()
            except PeerFailure as failure:
                raise self._lost(failure) from None
        except BaseException as error:
            self.channel.failure = str(error) or type(error).__name__
            raise
        self.channel.in_flight.clear()
        return batches

    def move(self, batch: Batch, delivered: Collection[int], arrived: Mapping[int, io.BytesIO]) -> None:
        """Moves the data, as `payload.post` describes, then numbers the messages and tells the watchers."""
        self.wait(payload.post(self.channel, batch, delivered, arrived))
        payload.land(self.channel, batch)
        rank, outer = self.channel.rank, self.channel.global_ranks
        for outgoing in batch.sent:
            outgoing.id = self._next_id(rank, outgoing.peer)
            for send_watcher in tuple(send_watchers):
                send_watcher(outgoing)
        for incoming in batch.received:
            incoming.id = self._next_id(incoming.peer, rank)
            for watcher in tuple(watchers):
                watcher(outer[incoming.peer], outer[rank], incoming, time.monotonic() - self.started)

    def wait(self, posted: list[Posted]) -> None:
        for each in posted:
            self.channel.wait(each, self.started + self.timeout)

    def refusal(self, peer: int, reason: str) -> CommError:
        return self.channel.refusal(self.call, peer, reason)

    def _next_id(self, source: int, destination: int) -> MessageId:
        self.channel.serials[source, destination] += 1
        return source, destination, self.channel.serials[source, destination]

    def _lost(self, failure: PeerFailure) -> CommError:
        peer = self.channel.name(failure.peer)
        if time.monotonic() < self.started + self.timeout:
            cause = str(failure).rpartition("] ")[2].partition(". ")[0]
            return self.refusal(failure.peer, f"{peer} has exited or given up; see its output ({cause})")
        remedy = (
            f"may have skipped backward; {SKIPPED_BACKWARD}"
            if self.call.phase == "backward"
            else "is stalled or makes no matching call. If it is only slow, raise the timeout"
        )
        what = f"timed out after {self.timeout:g} s in {self.call.phase}. {peer.capitalize()} {remedy}."
        return CommError(self.channel.describe(self.call, failure.peer, what))
