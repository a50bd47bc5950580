"""What the tab says of a run as a whole: its views, its findings, what was checked, and its incidents."""

import dataclasses
import functools
import uuid
from typing import Any

from gradlight.board.tab import evidence
from gradlight.board.tab.views import Views
from gradlight.checks.judging import Diagnosis, diagnose
from gradlight.events.gradients import Gradients
from gradlight.events.reader import Run

_OF_AN_INCIDENT = ("step", "kind", "message", "layers", "path", "replay", "earlier")


class Snapshot:
    """A run as it was last read. `revision` tells the page whether what it has drawn is still true."""

    def __init__(self, run: Run, diagnosis: Diagnosis | None = None) -> None:
        self._diagnosis = diagnosis
        self.run, self.views, self.revision = run, Views(Gradients(run)), uuid.uuid4().hex

    @functools.cached_property
    def overview(self) -> dict[str, Any]:
        views, gradients = self.views, self.views.gradients
        diagnosis = self._diagnosis or (diagnose(gradients) if gradients and not self.run.behind else Diagnosis())
        findings = [
            dataclasses.asdict(each.finding)
            | {"episode": each.episodic, "place": evidence.of_finding(views, each)}
            | {"mapped": evidence.is_on_the_map(views, each)}
            for each in diagnosis.entries
        ]
        incidents = [
            {key: each.get(key) for key in _OF_AN_INCIDENT} | {"place": evidence.of_incident(views, each)}
            for each in gradients.incidents
        ]
        return {
            "revision": self.revision,
            "loading": self.run.behind,
            "measured": gradients.has_rows,
            "views": views.statistics,
            "findings": findings,
            "checked": diagnosis.checked,
            "not_checked": diagnosis.not_checked,
            "withdrawn": [each.withdrawal for each in diagnosis.withdrawn],
            "damage": self.run.damage,
            "incidents": incidents,
        }
