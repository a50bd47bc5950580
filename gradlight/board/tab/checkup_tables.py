"""What check-ups measure beyond their tags, as tables of check-ups by layers. Many findings rest on these alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradlight.events.gradients import Grid, merged_order
from gradlight.events.reader import MISSING

Note = dict[str, Any]
Reader = Callable[[Note], dict[str, float]]


def _column(section: str, column: str) -> Reader:
    def read(note: Note) -> dict[str, float]:
        table = note.get(section, {})
        pairs = zip(table["names"], table[column], strict=True) if column in table else ()
        return {name: value for name, value in pairs if value is not None}

    return read


def _or_zero(read: Reader) -> Reader:
    """A check-up lists only the parameters at fault. The others are shown beside them, with a zero."""
    return lambda note: dict.fromkeys(_column("params", "listed")(note), 0.0) | own if (own := read(note)) else {}


def _update_ratio(note: Note) -> dict[str, float]:
    weights = _column("params", "weight")(note)
    return {name: size / weights[name] for name, size in _column("params", "update")(note).items() if weights.get(name)}


def _experts(note: Note) -> dict[str, float]:
    return {
        group["members"][place] if "members" in group else f"{name}.{place}": active
        for name, group in note.get("experts", {}).items()
        for place, active in enumerate(group["active"])
    }


# By view and statistic. The colon keeps these views apart from those of signals, whose families are single words.
READERS: dict[str, dict[str, Reader]] = {
    "checkup:updates": {
        "update_ratio": _update_ratio,
        "update_norm": _column("params", "update"),
        "unmoved_frac": _column("params", "still"),
        "grad_norm": _column("params", "grad"),
        "weight_norm": _column("params", "weight"),
        "lr": _column("params", "lr"),
        "stale_norm": _or_zero(lambda note: note.get("stale", {})),
        "not_optimized": _or_zero(lambda note: dict.fromkeys(note.get("strays", ()), 1.0)),
        "weights_apart": _or_zero(lambda note: note.get("apart", {}).get("weight", {})),
        "grads_apart": _or_zero(lambda note: note.get("apart", {}).get("grad", {})),
    },
    "checkup:outputs": {"size": _column("layers", "size")},
    "checkup:inputs": {
        "rms": _column("inputs", "rms"),
        "mean": _column("inputs", "mean"),
        "abs_max": _column("inputs", "largest"),
    },
    "checkup:experts": {"active": _experts},
    "checkup:modes": {"in_eval": lambda note: dict.fromkeys(note.get("in_eval", ()), 1.0)},
    "checkup:replicas": {"norm": _column("replicas", "norm")},
}


def statistics(checkups: list[tuple[int, Note]]) -> dict[str, list[str]]:
    """For each view, those that any check-up has."""
    return {
        view: [statistic for statistic, read in readers.items() if any(read(note) for _, note in checkups)]
        for view, readers in READERS.items()
    }


def table(checkups: list[tuple[int, Note]], view: str, statistic: str) -> Grid:
    rows = [READERS[view][statistic](note) for _, note in checkups]
    names = merged_order([list(names) for names in dict.fromkeys(map(tuple, rows))])
    largest = np.finfo(np.float32).max
    values = np.array([[row.get(name, MISSING) for name in names] for row in rows]).reshape(len(rows), len(names))
    values = np.where(np.isfinite(values), values.clip(-largest, largest), values)
    return Grid(names, np.array([step for step, _ in checkups], np.int64), values.astype(np.float32))
