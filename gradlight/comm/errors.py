"""The error that communication ends in, and the words for where it happened."""

import functools
from typing import NamedTuple

_PREPOSITIONS = {"send": "to", "recv": "from"}
SKIPPED_BACKWARD = "call scope.join(loss).backward() on every rank, or scope.join().backward() with no loss"


class CommError(RuntimeError):
    """A peer died, stalled or disagreed. The group cannot be used for cross-rank operations afterwards."""


class PeerFailure(Exception):
    """The transport's own error, and the peer that it concerns. It reaches the user as a `CommError`."""

    def __init__(self, peer: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.peer = peer


class Call(NamedTuple):
    """What a rank is doing, in the user's terms."""

    op: str
    phase: str = "forward"

    def with_peer(self, peer: str) -> str:
        return f"{self.op} {_PREPOSITIONS.get(self.op, 'with')} {peer}"


call_of = functools.cache(Call)
