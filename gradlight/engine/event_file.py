"""A run's event file. The monitor and the guard share it, as TensorBoard may follow only the newest file."""

import contextlib
import functools
import threading
from collections.abc import Callable

from gradlight.engine.loop import Loop
from gradlight.events import encoding, tags
from gradlight.events.reader import Run
from gradlight.events.writer import EventWriter

SECONDS_TO_READ_BACK = 10.0


class EventFile:
    """It is opened by the first write, on rank 0. The other ranks' writes are dropped.

    Attributes:
        listeners: each gets the events that findings may rest on, on the thread that writes them.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._writers: list[EventWriter] | None = None if loop.layout.rank == 0 else []
        self._opening = threading.Lock()
        self._attempt_noted, self._first_step = False, 0
        self.was_written = False
        self.listeners: list[Callable[[bytes], None]] = []

    @functools.cached_property
    def folders(self) -> list[str]:
        """Only rank 0 may ask."""
        return self._loop.event_folders()

    def write(self, event: bytes, evidence: bool = True) -> None:
        for listener in self.listeners if evidence else ():
            listener(event)
        with self._opening:
            if self._writers is None:
                self._writers = []  # stays so if the folders cannot be told
                self._writers = [EventWriter(folder) for folder in self.folders]
                self.was_written = bool(self._writers)
        for writer in self._writers:
            writer.write(event)

    def note_attempt(self, step: int) -> None:
        """Training begins at this step, so what earlier files say of it and of later ones no longer holds."""
        if not self._attempt_noted:
            self._attempt_noted, self._first_step = True, step
            self.write(encoding.event(step, encoding.note(tags.ATTEMPT, {})))

    def note_unchecked(self, part: str, reason: str, failed: bool = True) -> None:
        content = {"part": part, "reason": reason, "failed": failed}
        self.write(encoding.event(self._first_step, encoding.note(tags.UNCHECKED, content)))

    def flush(self) -> bool:
        """Returns whether the first folder now has all events so far."""
        return bool(self._writers and self._writers[0].flush(SECONDS_TO_READ_BACK))

    def read_back(self) -> Run | None:
        """All that the folder holds, earlier attempts included. None if it lacks events, or takes too long to read."""
        if self._writers and self.flush():
            with contextlib.suppress(OSError, ValueError):
                run = Run(self._writers[0].folder, SECONDS_TO_READ_BACK)
                return None if run.behind else run
        return None

    def close(self) -> None:
        writers, self._writers = self._writers or [], []
        for writer in writers:
            writer.close()
