"""Ctrl-C and SIGTERM, as a request that all ranks hear at the same step."""

import signal
import time
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from gradlight.cli.launch import STOP_SIGNALS
from gradlight.integrations.lightning.loop import host_group


class Stopped(BaseException):
    """Leaves `fit` without the end-of-epoch work, so that the checkpoint resumes exactly where it was."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.status = 128 + number


class StopRequest:
    """A signal may reach one rank only, so the ranks vote at each step. They read the vote a step later, and
    so never wait for it."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._peers = host_group(trainer)
        self._received = 0
        self._received_at = 0.0
        self._vote: tuple[Any, torch.Tensor] | None = None
        for number in STOP_SIGNALS:  # replaces Lightning's, which stop each rank by itself and save nothing
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        # Ctrl-C reaches a rank twice at once, from the terminal and from the launcher.
        if self._received and number == signal.SIGINT and time.monotonic() - self._received_at > 1:
            raise KeyboardInterrupt
        if not self._received:
            self._received, self._received_at = number, time.monotonic()

    def poll(self) -> int:
        """After each step: the signal that the ranks have agreed to stop for, or 0."""
        if self._peers.size == 1:
            return self._received
        if not (agreed := self.count_votes()):
            ballot = torch.tensor(self._received)
            self._vote = dist.all_reduce(ballot, dist.ReduceOp.MAX, self._peers.group, async_op=True), ballot
        return agreed

    def count_votes(self) -> int:
        if self._vote is None:
            return 0
        (work, ballot), self._vote = self._vote, None
        work.wait()
        return int(ballot)
