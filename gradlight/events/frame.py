"""A run's scalars as a tidy pandas DataFrame."""

import logging
import os
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from gradlight.events import tags
from gradlight.events.reader import Run

if TYPE_CHECKING:
    import pandas

_BUILT_IN = ("grad", "tap", "weight", "update", "rank", "comm", "act", "input", "attention", "adam", "term")


def read_frame(run: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A run's scalars, one point a row, without importing torch. `run` is as for `read`. It needs pandas.

    The columns are `step`, `family`, `statistic`, `layer` and `value`. The tag `grad_abs_mean/head.weight` is the
    family `grad`, the statistic `abs_mean` and the layer `head.weight`. The tag `train/loss` is the family `train` and
    the statistic `loss`. A part that a tag lacks is an empty string. Those three columns are categorical.
    """
    try:
        import pandas
    except ImportError as error:
        raise ImportError("gl.read_frame needs pandas. Run: pip install pandas") from error
    found = Run.find(run)
    for sentence in found.damage:
        logging.getLogger(__name__).warning("gradlight: %s", sentence)
    families = {family for _, manifest in found.notes(tags.MANIFEST) for family in manifest.get("families", ())}
    curves = found.curves()
    parts = [_parts(tag, families) for tag in curves]
    owners = np.repeat(np.arange(len(curves)), [len(steps) for steps, _ in curves.values()])

    def labels(place: int) -> "pandas.Categorical":
        own = [each[place] for each in parts]
        return pandas.Categorical(own, categories=list(dict.fromkeys(own)))[owners]

    return pandas.DataFrame(
        {
            "step": np.concatenate([np.zeros(0, np.int64), *(steps for steps, _ in curves.values())]),
            "family": labels(0),
            "statistic": labels(1),
            "layer": labels(2),
            "value": np.concatenate([np.zeros(0), *(values for _, values in curves.values())]),
        }
    )


def _parts(tag: str, families: Collection[str]) -> tuple[str, str, str]:
    """Both a signal's family and a statistic may hold underscores, so the split goes by the known families."""
    head, slash, name = tag.partition("/")
    if not slash:
        return "", tag, ""
    for statistic in tags.STATISTICS:
        if (family := head.removesuffix(f"_{statistic}")) != head and family in families:
            return family, statistic, name
    family, _, statistic = head.partition("_")
    if family in _BUILT_IN and statistic:
        return family, statistic, name
    statistic, _, layer = name.partition("/")
    return head, statistic, layer
