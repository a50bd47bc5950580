"""`gradlight report`: a run's findings and a table of its layers, in a terminal.

`--json` gives `findings`, `withdrawn`, `checked`, `not_checked`, `layers`, `incidents`, `stopped_for`, and `damage`,
which lists event files whose damaged records were skipped. In the table's trend, `!` is NaN or Inf, `0` is a gradient
of zero, and a blank is none. A run that has not ended is judged as if it had.

For a folder of runs, `--json` gives `runs`, each with `run`, `overrides`, `step`, `loss`, `metric`, `findings` and
`problem`.
"""

import argparse
import dataclasses
import json

from gradlight.errors import UsageError
from gradlight.events.reader import run_folders
from gradlight.reports import sweep
from gradlight.reports.report import Report
from gradlight.reports.terminal import norm_numbers, norm_rows


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gradlight report", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", help="a run's folder, or a folder of runs, which gives one row for each")
    parser.add_argument(
        "--json", action="store_true", help="print `findings`, `checked`, `not_checked`, `layers` and more"
    )
    parser.add_argument("--html", metavar="FILE", help="also write one page that needs no network, to pass on")
    parser.add_argument("--verbose", action="store_true", help="say what was checked, and why the rest was not")
    parser.add_argument("--fail", action="store_true", help="exit with status 1 if there is a finding")
    parser.add_argument("--ignore", action="append", default=[], metavar="KIND", help="leave a kind out")
    parser.add_argument("--metric", help="rank the runs by the last value of this, such as val/acc")
    parser.add_argument("--mode", choices=("min", "max"), help="which is best; by default min for a loss or an error")
    options = parser.parse_args(arguments)
    folders = run_folders(options.run)
    if (len(folders) > 1 and "." not in folders) or (options.metric and folders):
        if options.html:
            raise UsageError(f"--html takes one run, such as {options.run}/{folders[-1]}.")
        rows = sweep.report(options.run, folders, options.ignore, options.json, options.metric, options.mode)
        return int(options.fail and any(row.findings for row in rows))
    report = Report(options.run, options.ignore, options.verbose)
    gradients, diagnosis = report.gradients, report.diagnosis
    if options.html:
        report.save(options.html)
    if options.json:
        content = {
            "run": gradients.run.folder,
            "findings": [dataclasses.asdict(finding) for finding in diagnosis.findings],
            "withdrawn": [
                dataclasses.asdict(each.finding) | {"reason": each.withdrawn} for each in diagnosis.withdrawn
            ],
            "stopped_for": gradients.stopped_for,
            "checked": diagnosis.checked,
            "not_checked": diagnosis.not_checked,
            "damage": gradients.run.damage,
            "layers": [
                {"name": kind + name, "norm": norm_numbers(norms)} for kind, name, norms in norm_rows(gradients)
            ],
            "incidents": [
                {key: each[key] for key in ("step", "kind", "path", "earlier")} for each in gradients.incidents
            ],
        }
        print(json.dumps(content, indent=2))
    else:
        report.show()
        if options.html:
            print(f"\nWrote {options.html}")
    return int(options.fail and bool(diagnosis.findings))
