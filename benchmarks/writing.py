"""Writing 1,000 scalars a step until they are on disk, in CPU time of all threads."""

import tempfile
import time

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from benchmarks.timing import interleaved, report
from gradlight.events import encoding
from gradlight.events.writer import EventWriter

STEPS = 10
TAGS = tuple(f"grad_norm/blocks.{index}.attn.qkv.weight" for index in range(1000))
VALUES = np.random.default_rng(0).random(len(TAGS))


def ours(folder):
    writer = EventWriter(folder)
    for step in range(STEPS):
        writer.write(encoding.event(step, encoding.scalars(TAGS).encode(VALUES)))
    writer.close()


def add_scalar(folder):
    with SummaryWriter(folder) as writer:
        for step in range(STEPS):
            for tag, value in zip(TAGS, VALUES.tolist(), strict=True):
                writer.add_scalar(tag, value, step)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        variants = {"gradlight": lambda: ours(scratch), "add_scalar": lambda: add_scalar(scratch)}
        times = interleaved(variants, rounds=5, clock=time.process_time)
    report("Writing 1,000 scalars", {name: np.array(seconds) / STEPS for name, seconds in times.items()})
