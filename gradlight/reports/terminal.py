"""A run's findings, a table of its layers, and what was not checked, in a terminal."""

import dataclasses
import itertools
import math
import os
from collections import defaultdict
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradlight.checks.judging import FAILED, Diagnosis, diagnose
from gradlight.events.gradients import VIEWS, Gradients, thinned
from gradlight.events.reader import MISSING, Run
from gradlight.events.text import listed, printable

TREND_WIDTH = 20
SHORT_TABLE = 24  # rows, at the end of training


def _trend(steps: Any, known: Any, values: Any, bars: str) -> str:
    """Each character stands for as many steps. It is the largest of their values, so a spike shows, or else the last
    before them. The scale is logarithmic, and a decade at least."""
    width = min(TREND_WIDTH, steps[-1] - steps[0] + 1, max(len(steps), 1) * 2 - 1)
    shown = known | (values != MISSING)
    bounds = steps[shown].searchsorted(np.linspace(steps[0], steps[-1] + 1, width + 1))
    values = values[shown]
    parts = (values[max(min(first, end - 1), 0) : end] for first, end in itertools.pairwise(bounds))
    peaks = [float(part.max(initial=MISSING)) for part in parts]
    logs = [math.log10(peak) for peak in peaks if 0 < peak < math.inf]
    low, span = min(logs, default=0), max(max(logs, default=0) - min(logs, default=0), 1)

    def character(peak: float) -> str:
        if 0 < peak < math.inf:
            return bars[round((math.log10(peak) - low) / span * (len(bars) - 1))]
        return " " if peak == MISSING else "0" if peak == 0 else "!"

    return "".join(map(character, peaks))


def norm_rows(gradients: Gradients) -> list[tuple[str, str, Any]]:
    """(kind of row, name, norms) of each block, tap and signal's tensor. A step with a non-finite element is NaN."""
    rows = []
    for view in ("blocks", "taps", *gradients.families):
        if view in gradients.views and "norm" in gradients.statistics(view):
            steps = gradients.measured_steps
            names, _, norms = gradients.norms(view) if view == "blocks" else gradients.grid(view, "norm", steps)
            norms[gradients.grid(view, "nonfinite", steps).values > 0] = np.nan
            own = zip(names, norms.T, strict=True)
            kind = {"blocks": "", "taps": "tap "}.get(view, f"{view} ")
            rows += [(kind, name, values) for name, values in own if view in VIEWS or (values != MISSING).any()]
    return rows


def _shared_prefix(names: list[str]) -> str:
    """Whole parts of the names, and never all of one."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "".join(f"{parts[0]}." for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns))


def norm_numbers(norms: Any) -> dict[str, float | None]:
    written, finite = norms[norms != MISSING], norms[np.isfinite(norms)]
    if not len(finite):
        return dict.fromkeys(["last", "median", "max"])
    last = float(written[-1]) if np.isfinite(written[-1]) else None
    return {"last": last, "median": float(np.median(finite)), "max": float(finite.max())}


def _table(gradients: Gradients, console: Console, most_rows: int | None) -> None:
    steps, rows = gradients.measured_steps, norm_rows(gradients)
    prefix = _shared_prefix([name for kind, name, _ in rows if not kind])
    title = f"Gradient norms in steps {steps[0]} to {steps[-1]}" + (f", under {prefix[:-1]}" if prefix else "")
    console.print(Text(printable(title), "italic"), soft_wrap=True)
    table = Table(box=None, pad_edge=False)
    table.add_column("layer", no_wrap=True)
    for column in ("last", "median", "max", "trend"):
        table.add_column(column, justify="left" if column == "trend" else "right", no_wrap=True)
    shown, room = thinned(np.arange(len(rows)), most_rows or len(rows)), max(console.width - TREND_WIDTH - 32, 16)
    for kind, name, norms in (rows[place] for place in shown):
        numbers = ["-" if value is None else f"{value:.2e}" for value in norm_numbers(norms).values()]
        label = printable(kind + name.removeprefix(prefix))
        if len(label) > room:  # both ends tell layers apart
            label = f"{label[: room // 3]}...{label[room // 3 + 3 - room :]}"
        bars = "_.-=*#" if console.options.ascii_only else "▁▂▃▄▅▆▇█"
        known = np.isin(steps, gradients.steps) if kind else np.ones(len(steps), bool)  # check-ups have only blocks
        table.add_row(Text(label), *numbers, Text(_trend(steps, known, norms, bars), "cyan"))
    console.print(table)
    if len(shown) < len(rows):
        console.print(f"({len(shown)} of {len(rows)} rows; `gradlight report` shows all)")


def show(
    gradients: Gradients, diagnosis: Diagnosis, console: Console, verbose: bool = False, most_rows: int | None = None
) -> None:
    _verdict(gradients, diagnosis, console)
    if len(gradients.measured_steps):
        console.print()
        _table(gradients, console, most_rows)
        console.print()
    _coverage(diagnosis, console, verbose)


def _verdict(gradients: Gradients, diagnosis: Diagnosis, console: Console) -> None:
    for finding in diagnosis.findings:
        cause = printable(finding.message.removesuffix(finding.remedy).strip())
        console.print(Text.assemble((printable(finding.kind), "bold red"), ": ", cause), soft_wrap=True)
        if finding.place:
            console.print(Text(f"  {finding.place}", "cyan"), soft_wrap=True)
        if finding.remedy:
            console.print(Text(f"  {printable(finding.remedy)}", "green"), soft_wrap=True)
    if not diagnosis.findings:
        if gradients.run.damage:
            console.print("Nothing was found in the part that could be read.")
        elif gradients.has_rows:
            console.print(f"No findings. {len(diagnosis.checked)} kinds of fault were checked.", style="green")
        else:
            console.print("No layer's gradient was sampled, so this run cannot be called healthy.", style="yellow")
    for entry in diagnosis.withdrawn:
        console.print(Text(entry.withdrawal, "dim"), soft_wrap=True)
    for incident in gradients.incidents:
        if not incident["earlier"] and incident["kind"] in ("exception", "divergence"):
            console.print(Text(printable(f"Incident: {incident['message']}")), soft_wrap=True)
    if earlier := [incident for incident in gradients.incidents if incident["earlier"]]:
        more = f" ({len(earlier) - 1} more followed)" if len(earlier) > 1 else ""
        console.print(Text(printable(f"From an earlier attempt: {earlier[0]['message']}{more}"), "dim"), soft_wrap=True)
    if kind := gradients.stopped_for:
        console.print(Text(printable(f"stop_on ended the run, for {kind}.")))
    for sentence in gradients.run.damage:
        console.print(Text.assemble(("warning", "bold yellow"), ": ", printable(sentence)), soft_wrap=True)


def _coverage(diagnosis: Diagnosis, console: Console, verbose: bool) -> None:
    """In short, it gives the reason that holds for the most kinds."""
    reasons = defaultdict(list)
    for what, reason in diagnosis.not_checked.items():
        reasons[reason].append(what)
    lines = [f"Not checked: {', '.join(kinds)}, because {reason}." for reason, kinds in reasons.items()]
    if verbose:
        lines.insert(0, f"Checked: {', '.join(diagnosis.checked) or 'nothing'}.")
    elif reasons:
        reason, kinds = max(reasons.items(), key=lambda item: (item[0].startswith(FAILED), len(item[1])))
        lines = [f"Not checked: {listed(kinds)}, because {reason}."]
        if others := len(diagnosis.not_checked) - len(kinds):
            lines.append(f"Nor were {others} more. A report with `--verbose` or `verbose=True` says which, and why.")
    for line in lines:
        console.print(Text(printable(line), "dim"), soft_wrap=True)


def show_if_any(folder: str | os.PathLike[str]) -> None:
    if gradients := Gradients(Run(folder)):
        print()
        show(gradients, diagnose(gradients), Console(highlight=False), most_rows=SHORT_TABLE)


def show_verdict(folder: str | os.PathLike[str], verbose: bool) -> bool:
    """Without the table of layers. Returns whether there is a finding."""
    diagnosis, console = diagnose(gradients := Gradients(Run(folder))), Console(highlight=False)
    print()
    _verdict(gradients, dataclasses.replace(diagnosis, withdrawn=[]), console)
    _coverage(diagnosis, console, verbose)
    return bool(diagnosis.findings)
