"""`checkpoints/last.ckpt`: written now and then, at the end, and when a signal asks the run to stop."""

import signal
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from gradlight.cli.launch import STOP_SIGNALS
from gradlight.integrations.lightning._compat import accumulating
from gradlight.integrations.lightning.loop import host_group


class Stopped(BaseException):
    """Leaves `fit` without the end-of-epoch work, so that the checkpoint resumes exactly where it was."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.status = 128 + number


class LastCheckpoint(pl.Callback):
    """A signal may reach one rank only, so the ranks vote at each step. They read the vote a step later, and
    so never wait for it."""

    def __init__(self, path: Path, every_n_steps: int | None) -> None:
        self._path, self._every = path, every_n_steps
        self._received = self._agreed = self._saved_at = 0
        self._received_at = 0.0
        self._vote: tuple[Any, torch.Tensor] | None = None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._peers, self._saved_at = host_group(trainer), trainer.global_step
        for number in STOP_SIGNALS:  # replaces Lightning's, which stop each rank by itself and save nothing
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        # Ctrl-C reaches a rank twice at once, from the terminal and from the launcher.
        if self._received and number == signal.SIGINT and time.monotonic() - self._received_at > 1:
            raise KeyboardInterrupt
        if not self._received:
            self._received, self._received_at = number, time.monotonic()

    def _count_votes(self) -> int:
        if self._vote is None:
            return 0
        (work, ballot), self._vote = self._vote, None
        work.wait()
        return int(ballot)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        if accumulating(trainer):
            return
        self._agreed = self._received if self._peers.size == 1 else self._count_votes()
        if self._peers.size > 1 and not self._agreed:
            ballot = torch.tensor(self._received)
            self._vote = dist.all_reduce(ballot, dist.ReduceOp.MAX, self._peers.group, async_op=True), ballot
        due = self._every and trainer.global_step // self._every > self._saved_at // self._every
        # The last step is saved here too: resuming from on_train_end, Lightning may skip a place on the x-axis.
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if self._agreed or due or trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch):
            self._save(trainer)

    def _stop_if_agreed(self, *_: Any, **__: Any) -> None:
        if self._agreed:  # not straight after saving, because Lightning has yet to log that step
            raise Stopped(self._agreed)

    on_train_batch_start = on_validation_start = _stop_if_agreed

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._count_votes()
        self._save(trainer)

    def _save(self, trainer: pl.Trainer) -> None:
        if trainer.global_step != self._saved_at and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._saved_at = trainer.global_step
            trainer.save_checkpoint(self._path, weights_only=False)
