"""What two ranks' headers settle. Training repeats the same few, so each pair of them is worked out only once."""

from collections.abc import Sequence

from gradlight.comm import payload, wire
from gradlight.comm.errors import SKIPPED_BACKWARD, Call
from gradlight.comm.wire import Header, Offer, Want, remembered, too_big


class Proposal:
    """This rank's header, ready to send. Raises ValueError past a limit.

    Attributes:
        text: the header, with a `%d` for each serial number.
        inline: the bytes of data that share its frame.
    """

    def __init__(
        self,
        call: Call,
        busy: bool,
        max_bytes: int,
        offers: tuple[Offer, ...],
        wants: tuple[Want, ...],
        direct_type: str | None,
    ) -> None:
        self.header, self.direct_type = Header(call, busy, max_bytes, offers, wants), direct_type
        self.text = wire.encoded(self.header).replace(b"%", b"%%") + b"\n%d" * (len(offers) + len(wants))
        self.inline = payload.inline_bytes(offers, direct_type)


class Terms:
    """Both ranks reach the same ones, as both hold both headers. Raises ValueError if the peer's is malformed.

    Attributes:
        taken, given: the most messages that the peer takes now, and the most that it gives.
        inline: the bytes of data that share the peer's frame.
        last_batch: whether both ranks have other peers and all their messages match, so that these move with the
            others'.
    """

    def __init__(self, proposal: Proposal, text: bytes, me: str, peer: str) -> None:
        mine, theirs = proposal.header, wire.decoded(text)
        self.theirs, self.taken, self.given = theirs, len(theirs.wants), len(theirs.offers)
        self.inline = payload.inline_bytes(theirs.offers, proposal.direct_type)
        self.last_batch = mine.busy and theirs.busy and (len(mine.offers), len(mine.wants)) == (self.taken, self.given)
        self._mismatch = _mismatch(mine, theirs, me, peer)
        # For each message that moves, where its offer's and its want's numbers stand among mine and then theirs.
        offered, all_mine = len(mine.offers), len(mine.offers) + len(mine.wants)
        self._numbers = [(at, all_mine + self.given + at, _crossed(me, peer)) for at in range(min(offered, self.taken))]
        self._numbers += [
            (all_mine + at, offered + at, _crossed(peer, me)) for at in range(min(len(mine.wants), self.given))
        ]

    def refusal(self, serials: Sequence[int]) -> str | None:
        """Why the two ranks cannot go on, if so. The serial numbers are this rank's, and then the peer's."""
        for offered, wanted, reason in () if self._mismatch else self._numbers:
            if serials[wanted] and serials[offered] != serials[wanted]:
                return reason
        return self._mismatch


proposal_of, terms_of = remembered(Proposal), remembered(Terms)


def _crossed(sender: str, receiver: str) -> str:
    return (
        f"{sender} has the gradient of another message than {receiver} expects. Backpropagate scopes in the same "
        "order on every rank, each of them once"
    )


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
