"""Judges a run with every check, and settles the result with the findings that the run has already stored.

The monitor, the report and the tab all come here. Judging the same events again changes nothing, so they agree.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gradlight.checks import ledger
from gradlight.checks.base import Check, part_name
from gradlight.checks.finding import Entry, Finding
from gradlight.checks.registry import built_in_checks
from gradlight.checks.run_data import NotChecked, RunData
from gradlight.events import tags
from gradlight.events.gradients import Gradients
from gradlight.events.reader import Run
from gradlight.events.text import describe

TURNED_OFF, FAILED = "it is turned off", "it failed and was switched off"


@dataclass
class Diagnosis:
    entries: list[Entry] = field(default_factory=list)  # one for each cause, causes before symptoms
    withdrawn: list[Entry] = field(default_factory=list)
    absorbed: list[str] = field(default_factory=list)  # the keys of stored entries that another one now covers
    checked: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)  # a kind, or a part of gradlight, with the reason
    errors: dict[str, Exception] = field(default_factory=dict)  # by the kind whose check raised it

    @property
    def findings(self) -> list[Finding]:
        return [entry.finding for entry in self.entries]


def diagnose(
    gradients: Gradients, own: Sequence[Check] = (), *, ignore: Sequence[str] = (), final: bool = True
) -> Diagnosis:
    """`own` are the user's checks. Where they are not at hand, what they have stored stands for them."""
    result, checks = Diagnosis(), {check.kind: check for check in (*built_in_checks(), *own)}
    ignored, fresh = {*ignore, *gradients.ignored}, dict[str, list[Entry]]()
    stored = [entry for entry in ledger.stored(gradients.run).values() if entry.finding.kind not in ignored]
    reasons: dict[str, str | None] = dict.fromkeys(checks) | stored_kinds(gradients.run)
    with np.errstate(all="ignore"):
        run = RunData(gradients, final)
        for kind, check in checks.items():
            reasons[kind] = _obstacle(check, run)
            try:
                if not reasons[kind] and kind not in ignored:
                    fresh[kind] = _judge(check, run.as_seen_by(kind), stored)
            except NotChecked as reason:
                reasons[kind] = str(reason)
            except Exception as error:
                result.errors[kind], reasons[kind] = error, _failure(describe(error))
        settled = ledger.settle(stored, fresh, run)
    result.entries = [entry for entry in settled if not entry.withdrawn]
    result.withdrawn = [entry for entry in settled if entry.withdrawn]
    result.absorbed = sorted({entry.key for entry in stored} - {entry.key for entry in settled})
    reasons |= {kind: TURNED_OFF for kind in reasons if kind in ignored}
    result.checked = [kind for kind, reason in reasons.items() if not reason]
    result.not_checked = {kind: reason for kind, reason in reasons.items() if reason}
    listed = {*reasons, *map(part_name, reasons)}
    result.not_checked |= {part: _failure(why) for part, why in run.off.items() if part not in listed} | run.left_out
    return result


def stored_kinds(run: Run) -> dict[str, str | None]:
    """The user's own kinds, each with the reason if it was not checked."""
    return {kind: why for _, note in run.notes(tags.CHECKS, replaced=False) for kind, why in note["kinds"].items()}


def _failure(reason: str) -> str:
    return f"{FAILED} ({reason})"


def _obstacle(check: Check, run: RunData) -> str | None:
    if failure := run.off.get(part_name(check.kind)):
        return _failure(failure)
    # Version 1 of the events names the kinds that a layout hides, and not what it hides.
    return run.off.get(check.kind) or next(filter(None, map(run.gradients.hides.get, check.needs)), None)


def _judge(check: Check, run: RunData, stored: list[Entry]) -> list[Entry]:
    """The kind's entries as they stand now: those that it finds, and the stored ones that it keeps or withdraws."""
    if "forward" in check.needs:
        run.need("run")
    if "batch" in check.needs:
        run.require(run.need("run").last("batch"), "no batch was seen, as the model is not called as model(batch)")
    found = list(check.judge(run) or ())
    for each in found:
        if not isinstance(each, Finding) or each.kind != check.kind:
            raise TypeError(f"judge must yield the results of self.finding(...), but gave {each!r:.80}.")
    if (trainer := run.of_all("run").last("trainer")) and trainer.place and not check.episodic:
        file, line, code = trainer.place
        found = [each if each.place else replace(each, file=file, line=line, code=code) for each in found]
    if not found and "forward" in check.needs:  # a finding stands, even if a part of the pass was hidden
        run.need_forward()
    return ledger.revise(check, [entry for entry in stored if entry.finding.kind == check.kind], found, run)


def findings(run: str | os.PathLike[str]) -> list[Finding]:
    """What is wrong with a run, without importing torch. `run` is as for `read`.

    Each finding has `kind`, `layers`, `steps`, `message`, `evidence`, `remedy`, `certain`, and the `file`, `line` and
    `code` of its place in your program. Causes come before their symptoms.
    """
    gradients = Gradients(Run.find(run))
    if not gradients:
        raise ValueError(f"{os.fspath(run)} has event files, but no gradlight data.")
    return diagnose(gradients).findings
