"""A run as one HTML page that needs no network: the tab's own code, with the answers that its server would give."""

import graphlib
import html
import itertools
import json
import posixpath
import re
from pathlib import Path
from typing import Any

from gradlight.board import tab
from gradlight.board.tab.maps import Map
from gradlight.board.tab.overview import Snapshot
from gradlight.board.tab.views import Views

_STATIC = Path(tab.__file__).parent / "static"
_REPLACED = {"server": "stored", "address": "stored"}
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|const|class) (\w+))", re.MULTILINE)
_CHOICES = ("run", "versus", "view", "statistic", "colour", "filter", "layer", "step", "peak", "from", "to", "open")
_MOST_CELLS, _COLUMNS = 40_000, (20, 200)  # of one map
_MOST_LISTED = 50  # findings, incidents, and the layers and steps of one
_MOST_CHARACTERS = 3000  # of a text, and of a finding's evidence
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; \
style-src 'unsafe-inline'">
<title>gradlight: {title}</title>
<style>{style}
header label:has(#versus) {{ display: none; }}</style>
<script id="stored" type="application/json">{stored}</script>
<script type="module">{code}</script>
<body><pre>{text}</pre></body>
</html>
"""


def page(snapshot: Snapshot, text: str, most_bytes: int) -> str:
    """`text` is shown where scripts do not run. The maps that prove the findings come first, and then what fits."""
    views, name = snapshot.views, posixpath.basename(snapshot.run.folder.rstrip("/")) or snapshot.run.folder
    overview = _shortened(snapshot.overview)
    stored: dict[str, Any] = {"run": name, "overview": overview, "start": dict.fromkeys(_CHOICES)}
    for first in overview["findings"][:1]:  # it opens as after a click on that card
        choices = first["place"] | {"open": ":".join([first["kind"], *first["layers"][:1]])}
        stored["start"] |= {name: str(value) for name, value in choices.items() if value is not None}
    parts = {"title": html.escape(name), "style": (_STATIC / "style.css").read_text("utf-8"), "code": _code()}
    parts["text"] = html.escape(text[: most_bytes // 50])
    room = most_bytes - len(_PAGE.format(stored=_json(stored), **parts).encode(errors="backslashreplace")) - 20_000
    places = [each["place"] for each in (*overview["findings"], *overview["incidents"]) if each["place"]["view"]]
    maps: list[dict[str, Any]] = []
    for view, statistic in _by_importance(views, places):
        rows = len(views.names(view, statistic))
        columns = min(max(_MOST_CELLS // max(rows, 1), _COLUMNS[0]), _COLUMNS[1])
        if 5 * rows * min(columns, len(views.gradients.measured_steps)) > room:  # it is not worth reading
            continue
        query = {"view": view, "statistic": statistic, "columns": str(columns)}
        made = Map([views], query, [place["step"] for place in places if place["step"] is not None])
        answer = made.heat_map() | {"counts": made.counts}
        (stored["losses"],) = answer.pop("losses")
        if (size := len(_json(answer))) <= room:
            maps.append(answer)
            room -= size
    overview["views"] = {view: [] for view in views.statistics if any(each["view"] == view for each in maps)}
    for view, statistics in overview["views"].items():
        statistics += (s for s in views.statistics[view] if any((m["view"], m["statistic"]) == (view, s) for m in maps))
    stored |= {"maps": maps, "blocks": views.gradients.blocks if len(_json(views.gradients.blocks)) < room else {}}
    return _PAGE.format(stored=_json(stored), **parts)


def _by_importance(views: Views, places: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """A page with no finding opens on the first."""
    everything = [(view, statistic) for view, statistics in views.statistics.items() for statistic in statistics]
    proofs = [(place["view"], place["statistic"]) for place in places]
    beside = [each for each in everything if each[0].startswith("checkup") and each[0] in dict(proofs)]
    norms = [each for each in everything if each[1] == "norm"]
    wanted = [views.nearest("", "norm", filtered=False), *proofs, *beside, *norms, *everything]
    return [each for each in dict.fromkeys(wanted) if views.has(*each)]


def _shortened(overview: dict[str, Any]) -> dict[str, Any]:
    def short(value: Any) -> Any:
        if isinstance(value, dict):
            parts = {key: short(part) for key, part in itertools.islice(value.items(), _MOST_LISTED)}
            return parts | ({"evidence": {}} if len(_json(parts.get("evidence"))) > _MOST_CHARACTERS else {})
        if isinstance(value, list):  # the last is the end of a finding's steps
            return [short(part) for part in (*value[: _MOST_LISTED - 1], *value[_MOST_LISTED - 1 :][-1:])]
        return value[:_MOST_CHARACTERS] if isinstance(value, str) else value

    return overview | {key: short(overview[key]) for key in ("findings", "incidents")} | {"views": {}}


def _json(value: Any) -> str:
    """With no `<`, so that no name can end the script element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _code() -> str:
    """The tab's modules as one script, since a page that is a file can import none."""
    sources = {
        file.stem: file.read_text("utf-8") for file in sorted(_STATIC.glob("*.js")) if file.stem not in _REPLACED
    }
    needs = {name: [_REPLACED.get(each, each) for _, each in _IMPORT.findall(text)] for name, text in sources.items()}
    modules = []
    for name in graphlib.TopologicalSorter(needs).static_order():
        body = _IMPORT.sub(lambda found: f"const {found[1]} = ${_REPLACED.get(found[2], found[2])};", sources[name])
        exports = ", ".join(export for _, export in _EXPORT.findall(body))
        body = _EXPORT.sub(r"\1", body)
        modules.append(f"const ${name} = (() => {{\n{body}return {{ {exports} }};\n}})();\n")
    return "".join(modules) + "$index.render();"
