"""`report`: one run's verdict, for a terminal, a notebook or a file."""

import html
import io
import os
from collections.abc import Sequence

import fsspec
from rich.console import Console

from gradlight.checks.judging import diagnose, stored_kinds
from gradlight.checks.registry import known_kinds
from gradlight.events.gradients import Gradients
from gradlight.events.reader import Run
from gradlight.model.source import ipython_shell
from gradlight.reports import terminal

FILE_BYTES, CELL_BYTES = 1_900_000, 600_000


class Report:
    """What is wrong with a run. `str` gives its text, and a notebook shows its findings, loss and map of layers.

    Attributes:
        findings: as `gl.findings` gives them.
        checked, not_checked: the kinds that were checked, and the reason for each that was not.
    """

    def __init__(self, run: str | os.PathLike[str], ignore: Sequence[str] = (), verbose: bool = False) -> None:
        self.gradients, self._verbose = Gradients(Run.find(run := os.fspath(run))), verbose
        if not self.gradients:
            advice = "Add gl.GradientMonitor() to the Trainer, or gl.watch to the loop."
            raise ValueError(
                f"{run} has event files, but no gradlight data. {' '.join(self.gradients.run.damage) or advice}"
            )
        self.diagnosis = diagnosis = diagnose(
            self.gradients, ignore=known_kinds(ignore, list(stored_kinds(self.gradients.run)))
        )
        self.findings, self.checked, self.not_checked = diagnosis.findings, diagnosis.checked, diagnosis.not_checked

    def show(self) -> None:
        terminal.show(self.gradients, self.diagnosis, Console(highlight=False, force_jupyter=False), self._verbose)

    def html(self, most_bytes: int = FILE_BYTES) -> str:
        """The page that `save` writes."""
        from gradlight.board.tab.overview import Snapshot
        from gradlight.reports.page import page

        return page(Snapshot(self.gradients.run, self.diagnosis), str(self), most_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file of under 2 MB, which needs no network."""
        content = self.html().encode(errors="backslashreplace")
        with fsspec.open(os.fspath(path), "wb", expand=False) as file:
            file.write(content)

    def __str__(self) -> str:
        console = Console(file=(text := io.StringIO()), width=110, color_system=None, force_jupyter=False)
        terminal.show(self.gradients, self.diagnosis, console, self._verbose)
        return text.getvalue().rstrip()

    def __repr__(self) -> str:
        return f"<Report of {self.gradients.run.folder}: {', '.join(f.kind for f in self.findings) or 'no findings'}>"

    def _repr_html_(self) -> str:
        """The frame keeps the page's scripts and styles apart from the notebook's."""
        style = "width: 100%; height: 620px; border: 1px solid #8884"
        return (
            f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html(CELL_BYTES))}"></iframe>'
        )

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """The text is for a notebook that is not trusted, or is read on a site that drops frames."""
        return {"text/plain": str(self)}


def report(
    run: str | os.PathLike[str], *, ignore: Sequence[str] = (), verbose: bool = False, show: bool = True
) -> Report:
    """Prints what is wrong with a run, without importing torch. In a notebook, the result shows it instead.

    The result has `findings`, `checked` and `not_checked`. Its `save("run.html")` writes one page of under 2 MB, which
    needs no network. That holds the maps that fit, each at 200 columns or fewer, and no histograms.

    Args:
        run: as for `read`.
        ignore: kinds of finding to leave out.
        verbose: whether to say why each kind was not checked.
        show: whether to print it.
    """
    made = Report(run, ignore, verbose)
    if show and not hasattr(ipython_shell(), "kernel"):
        made.show()
    return made
