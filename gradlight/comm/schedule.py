"""The order in which a pipeline stage runs its micro-batches."""

from typing import NamedTuple

SCHEDULES = ("1f1b", "gpipe")


class Task(NamedTuple):
    forward: bool
    microbatch: int


def tasks(schedule: str, stage: int, stages: int, microbatches: int) -> list[Task]:
    """GPipe runs every forward first. 1F1B runs only as many ahead as there are later stages to fill."""
    ahead = microbatches if schedule == "gpipe" else min(stages - stage - 1, microbatches)
    order = [Task(True, index) for index in range(ahead)]
    for index in range(microbatches):
        if ahead + index < microbatches:
            order.append(Task(True, ahead + index))
        order.append(Task(False, index))
    return order
