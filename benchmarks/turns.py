"""Several training loops in one process, taking turns."""

import itertools
import logging
import threading
import time
import warnings

import lightning.pytorch as pl
import numpy as np

from benchmarks.timing import now

QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
warnings.simplefilter("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Turn(pl.Callback):
    """Times everything from one batch's start to the next. It must be the Trainer's first callback."""

    def __init__(self, clock, length):
        self._clock, self._length = clock, length
        self.mine, self.following, self.seconds, self._began = threading.Semaphore(0), None, [], None

    def step(self):
        if self._began is not None:
            self.seconds.append(now(self._clock) - self._began)
        if len(self.seconds) % self._length == 0:
            self.following.mine.release()
            self.mine.acquire()
        self._began = now(self._clock)

    def on_train_batch_start(self, *_):
        self.step()


def take_turns(loops, skip, block, clock=time.perf_counter, length=1):
    """`loops` maps a name to a function of a Turn. Returns mean seconds a step, for each block of steps.

    A turn lasts `length` steps. A short step needs several, or it would mostly time the refilling of the caches.
    """
    turns = {name: Turn(clock, length) for name in loops}
    for turn, following in itertools.pairwise([*turns.values(), next(iter(turns.values()))]):
        turn.following = following

    def run(name):
        turns[name].mine.acquire()
        try:
            loops[name](turns[name])
        finally:
            turns[name].following.mine.release(1_000_000)  # all have as many steps, unless this one failed

    threads = [threading.Thread(target=run, args=[name]) for name in loops]
    for thread in threads:
        thread.start()
    next(iter(turns.values())).mine.release()
    for thread in threads:
        thread.join()
    return {name: np.reshape(turn.seconds[skip:], (-1, block)).mean(1) for name, turn in turns.items()}
