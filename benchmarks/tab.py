"""How long the tab's questions take for 1,000 layers by 100,000 steps. It writes 3 GB to a temporary folder."""

import tempfile
import time
from pathlib import Path

import numpy as np

from gradlight.board.tab.library import Library
from gradlight.events import encoding, tags

LAYERS, STEPS = 1000, 100_000


def write(file):
    names = [f"b.{index}.w" for index in range(LAYERS)]
    manifest = {
        "params": names,
        "taps": [],
        "groups": [],
        "stages": {},
        "counts": dict.fromkeys(names, 9),
        "loss_scaling": False,
    }
    layout = encoding.scalars((*(f"grad_norm/{name}" for name in names), tags.GRAD_NORM))
    noise = np.random.default_rng(0).lognormal(size=(997, LAYERS + 1), sigma=0.2)
    file.write(encoding.record(encoding.event(0, encoding.note(tags.MANIFEST, manifest))))
    for step in range(STEPS):
        values = noise[step % len(noise)] * (100 if step == 54_321 else 1)
        file.write(encoding.record(encoding.event(step, layout.encode(values))))


def main(folder):
    with Path(folder, f"events.out.tfevents.0{tags.FILE_SUFFIX}").open("wb") as file:
        write(file)
    library, query = Library(folder, ""), {"run": ".", "view": "params", "statistic": "norm", "columns": "500"}

    def timed(question, **more):
        start = time.perf_counter()
        answer = library.answer(question, query | more)
        return time.perf_counter() - start, answer

    waits = []
    while not waits or waits[-1][1]["loading"]:
        waits.append(timed("overview"))
    assert waits[-1][1]["findings"][0]["steps"] == [54_321]
    seconds = [wait for wait, _ in waits]
    print(
        f"\nThe tab at {LAYERS:,} layers by {STEPS:,} steps\n"
        f"reading: {sum(seconds):.1f} s, at most {max(seconds):.1f} s at a time"
    )
    for label, question, more in [
        ("first map", "heat_map", {}),
        ("filtered map", "heat_map", {"filter": "b.1"}),
        ("zoomed map", "heat_map", {"from": "54000", "to": "55000"}),
        ("two runs' map", "heat_map", {"versus": "."}),
        ("flow at a step", "flow", {"from": "54200", "to": "54400"}),
        ("a layer's curves", "layer", {"name": "b.7.w", "step": "54321"}),
        ("first map of blocks", "heat_map", {"view": "blocks"}),
    ]:
        print(f"{label}: {timed(question, **more)[0]:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
