"""Where on the map a finding, an incident or a difference between two runs can be seen."""

from collections.abc import Sequence
from typing import Any

from gradlight.board.tab.views import NO_LAYER, Views, nearest_row
from gradlight.checks.base import GRADIENT_NORMS
from gradlight.checks.finding import Entry
from gradlight.checks.kinds.nonfinite import Nonfinite
from gradlight.diff.fingerprints import stored
from gradlight.events.reader import Run

CONTEXT = 100  # sampled steps on each side of an event, to which a long run is zoomed
Shown = Sequence[Sequence[str]]  # views and statistics, the most telling first


def of_finding(views: Views, entry: Entry) -> dict[str, Any]:
    place = _place(views, entry.shows, entry.rows or [NO_LAYER], entry.steps)
    if not entry.rows and is_on_the_map(views, entry):  # it is about all rows
        place["layer"] = place["layer"] or next(iter(views.names(place["view"], place["statistic"])), None)
    return place


def is_on_the_map(views: Views, entry: Entry) -> bool:
    """If not, all that proves it is in its evidence."""
    return any(views.has(*each) for each in entry.shows)


def of_incident(views: Views, incident: dict[str, Any]) -> dict[str, Any]:
    return _place(views, Nonfinite.shows, incident["layers"], [incident["step"]])


def of_difference(run: Run, views: Views, layer: str | None, step: int) -> dict[str, Any]:
    """A module with no row of its own, such as an activation, is shown by one that ran just before it."""
    ran = stored.by_step(run).get(step, {}).get("tables", {}).get("outputs", {}).get("names", [])
    layers = ran[ran.index(layer) :: -1][:3] if layer in ran else [layer] if layer else []
    return _place(views, GRADIENT_NORMS[:2], layers, [step])


def _place(views: Views, shown: Shown, layers: list[str], steps: list[int]) -> dict[str, Any]:
    """The choices that the page makes to show it, with None for a default. Of many steps, the last is chosen."""

    def fit(choice: Sequence[str]) -> tuple[bool, bool, bool]:
        names = views.names(*choice)
        measured = len(steps) == 1 and steps[0] in views.steps(*choice)
        return bool(_row(names, layers)), measured, any(layer in names for layer in layers[:1])

    place: dict[str, Any] = dict.fromkeys(("view", "statistic", "layer", "step", "from", "to"))
    choices = [each for each in shown if views.has(*each)] or [each for each in GRADIENT_NORMS if views.has(*each)]
    if not choices:
        return place
    view, statistic = max(choices, key=fit)
    names = views.names(view, statistic)
    place |= {"view": view, "statistic": statistic, "layer": names[0] if len(names) == 1 else _row(names, layers)}
    if not steps:
        return place
    measured = views.steps(view, statistic)
    first, end = int(measured.searchsorted(steps[0])), int(measured.searchsorted(steps[-1], "right"))
    if len(measured) > 4 * CONTEXT and end - first < len(measured) // 10:
        ends = measured[[max(first - CONTEXT, 0), min(end + CONTEXT, len(measured)) - 1]].tolist()
        place |= {"from": min(ends[0], steps[0]), "to": max(ends[1], steps[-1])}
    return place | {"step": int(measured[end - 1]) if end > first else steps[-1]}


def _row(names: list[str], layers: list[str]) -> str | None:
    """The first of the layers that has a row of its own, or else the row nearest to the first."""
    known = set(names)
    own = next((layer for layer in layers if layer in known), None)
    return own or next(filter(None, (nearest_row(names, layer) for layer in layers[:3])), None)
