"""Finds the first difference between two runs on a thread of its own, as that may walk through all of their steps."""

import threading
import time
from typing import Any

import numpy as np

from gradlight.board.tab import evidence
from gradlight.board.tab.overview import Snapshot
from gradlight.diff.comparison import compare

WAIT_SECONDS = 0.5  # for one request
REST = 10  # runs that still grow are compared again after this many times as long as it took


class Search:
    """The runs must not be refreshed while it is `running`. Until it ends, `answer` is the last search's."""

    def __init__(self, first: Snapshot, second: Snapshot, answer: dict[str, Any] | None) -> None:
        self._revisions = first.revision, second.revision
        self.answer, self._rested_at = answer or {"message": "Looking for the first difference…"}, float("inf")
        self._thread = threading.Thread(target=self._find, args=(first, second), name="gradlight-diff", daemon=True)
        self._thread.start()
        self._thread.join(WAIT_SECONDS)

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def is_outdated(self, first: Snapshot, second: Snapshot) -> bool:
        return (first.revision, second.revision) != self._revisions and time.monotonic() > self._rested_at

    def _find(self, first: Snapshot, second: Snapshot) -> None:
        start = time.thread_time()
        try:
            found = compare(first.run, second.run)
            answer = {key: getattr(found, key) for key in ("same", "step", "layer", "cause", "message")}
            a, b = (each.views.gradients.measured_steps - each.views.gradients.counts_from for each in (first, second))
            if found.same and (alone := len(np.setxor1d(a, b))):
                answer["caveat"] = f"{alone} other steps were measured in only one run, and so were not compared."
            if found.step is not None:
                answer["place"] = evidence.of_difference(first.run, first.views, found.layer, found.step)
        except Exception as error:  # such as runs with nothing in common. No request is waiting to report it.
            answer = {"message": f"They cannot be compared: {error}"}
        self.answer, self._rested_at = answer, time.monotonic() + REST * (time.thread_time() - start)
