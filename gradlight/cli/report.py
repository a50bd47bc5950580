"""`gradlight report`: a run's findings and a table of its layers, in a terminal."""

import argparse
import dataclasses
import json
import math
import os
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradlight.cli.errors import UsageError
from gradlight.diagnosis import find
from gradlight.diagnosis.base import Finding
from gradlight.events.gradients import Gradients, thinned
from gradlight.events.reader import MISSING, Run
from gradlight.events.text import printable

TREND_WIDTH = 20
SHORT_TABLE = 24  # rows, at the end of training


def _trend(values: Any, bars: str) -> str:
    """Each character is the largest of its steps, so a spike shows. The scale is logarithmic, and a decade at least."""
    peaks = [float(part.max()) for part in np.array_split(values, min(TREND_WIDTH, len(values)))]
    logs = [math.log10(peak) for peak in peaks if 0 < peak < math.inf]
    low, width = min(logs, default=0), max(max(logs, default=0) - min(logs, default=0), 1)

    def character(peak: float) -> str:
        if 0 < peak < math.inf:
            return bars[round((math.log10(peak) - low) / width * (len(bars) - 1))]
        return " " if peak == MISSING else "0" if peak == 0 else "!"

    return "".join(map(character, peaks))


def _rows(gradients: Gradients) -> list[tuple[str, Any]]:
    """Each block's and tap's norms. A step with a non-finite element is NaN."""
    rows = []
    for view in ("blocks", "taps"):
        names, _, norms = gradients.grid(view, "norm")
        norms[gradients.grid(view, "nonfinite").values > 0] = np.nan
        rows += [(name if view == "blocks" else f"tap {name}", own) for name, own in zip(names, norms.T, strict=True)]
    return rows


def _numbers(norms: Any) -> dict[str, float | None]:
    written, finite = norms[norms != MISSING], norms[np.isfinite(norms)]
    if not len(finite):
        return dict.fromkeys(["last", "median", "max"])
    last = float(written[-1]) if np.isfinite(written[-1]) else None
    return {"last": last, "median": float(np.median(finite)), "max": float(finite.max())}


def show(gradients: Gradients, findings: list[Finding], most_rows: int | None = None) -> None:
    console, steps, rows = Console(highlight=False), gradients.steps, _rows(gradients)
    if len(steps):
        table = Table(
            box=None, pad_edge=False, title=f"Gradient norms in steps {steps[0]} to {steps[-1]}", title_justify="left"
        )
        table.add_column("layer", overflow="fold")
        for column in ("last", "median", "max", "trend"):
            table.add_column(column, justify="left" if column == "trend" else "right", no_wrap=True)
        shown = thinned(np.arange(len(rows)), most_rows or len(rows))
        for name, norms in (rows[place] for place in shown):
            numbers = ["-" if value is None else f"{value:.2e}" for value in _numbers(norms).values()]
            table.add_row(
                Text(printable(name)),
                *numbers,
                Text(_trend(norms, "_.-=*#" if console.options.ascii_only else "▁▂▃▄▅▆▇█"), "cyan"),
            )
        console.print(table)
        if len(shown) < len(rows):
            console.print(f"({len(shown)} of {len(rows)} rows; `gradlight report` shows all)")
    console.print()
    for finding in findings:
        console.print(Text.assemble((finding.kind, "bold red"), ": ", printable(finding.message)), soft_wrap=True)
    for sentence in gradients.run.damage:
        console.print(Text.assemble(("warning", "bold yellow"), ": ", printable(sentence)), soft_wrap=True)
    if not findings and gradients.run.damage:
        console.print("Nothing was found in the part that could be read.")
    elif not findings:
        console.print("No findings.", style="green")


def show_if_any(folder: os.PathLike[str]) -> None:
    if gradients := Gradients(Run(folder)):
        print()
        show(gradients, find(gradients), SHORT_TABLE)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("gradlight report", description="Prints what is wrong with a run's gradients.")
    parser.add_argument("run", help="a run's folder, or a folder with one run below it")
    parser.add_argument("--json", action="store_true", help="print an object with `findings`, `damage` and `layers`")
    options = parser.parse_args(arguments)
    gradients = Gradients(Run.find(options.run))
    damage = gradients.run.damage
    if not gradients:
        cause = " ".join(damage) or "Add gl.GradientMonitor() to the Trainer."
        raise UsageError(f"{options.run} has event files, but no gradlight data. {cause}")
    if options.json:
        findings = [dataclasses.asdict(finding) for finding in find(gradients)]
        layers = [{"name": name, "norm": _numbers(norms)} for name, norms in _rows(gradients)]
        result = {"run": gradients.run.folder, "findings": findings, "damage": damage, "layers": layers}
        print(json.dumps(result, indent=2))
    else:
        show(gradients, find(gradients))
    return 0
