"""On rank 0: merges the ranks' projections into an update's note."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlight.diff.fingerprints import projections, stored
from gradlight.engine.loop import Loop
from gradlight.signals.sample import HostSample

FOLDS = "folds"  # the family of each rank's projections, and the kind of the details that describe them
_OF_PASSES = ("data", "outputs", "output_gradients")
_OF_PARAMETERS = ("weights", "gradients", "new_weights")


def content(loop: Loop, merged: HostSample, ranks: list[HostSample]) -> dict[str, Any]:
    tables = {}
    for kind in (*_OF_PASSES, *_OF_PARAMETERS):
        # Backward runs through the stages from the last to the first.
        if rows := _merged(loop, kind, ranks[::-1] if kind == "output_gradients" else ranks):
            tables[kind] = stored.packed(list(rows), _sized(rows, merged, kind))
    scales = merged.table("fingerprint unscale").summaries().values()
    facts = {
        "loss": merged.finite("loss"),
        "loss_scale": next((1 / scale.mean for scale in scales if scale.mean), None),
        "samples": int(merged.numbers.get("fingerprint samples", 0)),
        "ranks": loop.layout.size,
        "replicas": loop.layout.replicas,
        "passes": int(merged.numbers.get("fingerprint passes", 0)),
        "dtypes": merged.names.get("dtypes", []),
        "compiled": bool(merged.numbers.get("compiled ranks")),
        "optimizer_state": bool(merged.numbers.get("optimizers with state")),
        "smooth": [name for name, smooth in merged.details.get("smooth", {}).items() if smooth],
        "consumers": merged.details.get("consumers", {}),
    }
    return facts | {"tables": tables}


def _merged(loop: Loop, kind: str, ranks: list[HostSample]) -> dict[str, NDArray[np.float64]]:
    """For each label, the number of elements and then the projections."""
    rows: dict[str, NDArray[np.float64]] = {}
    begins = Counter[str]()  # for each parameter, the flat index at which the next rank's piece begins
    for part in ranks:
        for device, values in part.peaks_of(FOLDS).items():
            described = part.details[FOLDS][device]
            own = [at for at, (its_kind, *_) in enumerate(described) if its_kind == kind]
            projected = values.reshape(len(described), -1)[own].astype(np.float64)
            counts = {described[at][1]: described[at][3] for at in own}
            if loop.layout.pieces and kind in _OF_PARAMETERS:
                projected = projections.moved(projected, np.array([begins[name] for name in counts], np.int64))
                begins.update(counts)
            for at, row in zip(own, np.column_stack([list(counts.values()), projected]), strict=True):
                label = described[at][2]
                rows[label] = rows[label] + row if label in rows else row
    return rows


def _sized(rows: dict[str, NDArray[np.float64]], merged: HostSample, kind: str) -> NDArray[np.float64]:
    """The stored rows. All their numbers but the count have about the size of the tensor's norm."""
    table = np.array(list(rows.values()))
    counts, projected = table[:, 0], table[:, 1:]
    projected[:, 0] /= np.sqrt(counts)
    if kind in _OF_PARAMETERS:
        return np.column_stack([counts, stored.size_of(projected), projected])
    # Sums over samples may cancel, as they do after a normalisation, so they do not tell the size.
    return np.column_stack([counts, merged.table(f"fingerprint {kind}").only(rows).norms, projected])
