"""Every update's loss and learning rate. They are stored a stretch at a time, as a note of packed numbers."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ROW = np.dtype([("step", "<i8"), ("loss", "<f4"), ("lr", "<f4")])
UNKNOWN = -np.inf


class History(NamedTuple):
    """A value that was not seen is `UNKNOWN`."""

    steps: NDArray[np.int64]
    losses: NDArray[np.float32]
    rates: NDArray[np.float32]


def packed(rows: list[tuple[int, float, float]], nan_inputs: Sequence[int] = ()) -> dict[str, Any]:
    """`nan_inputs` are the steps whose batch had no finite norm."""
    with np.errstate(over="ignore"):
        note = {"rows": base64.b64encode(np.array(rows, ROW).tobytes()).decode()}
    return note | ({"nan_inputs": nan_inputs} if nan_inputs else {})


def unpacked(note: dict[str, Any]) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(note["rows"]), ROW)
