"""A finding as users get it, and as it is stored."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gradlight.events.text import Place, listed, printable

Reach = Literal["own", "upstream", "model"]


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run.

    Attributes:
        layers: the parameters, modules or taps where it starts.
        steps: those of an episode, or the first and last of a lasting condition.
        message: one line, which ends with the `remedy`.
        evidence: the numbers that it rests on.
        certain: whether it is a fact about the program, and not a judgement of a curve.
        file, line, code: the place in the user's own code and its text, or None. Installed packages do not count. The
            line that builds an optimizer, a scheduler or a loader is known if it ran after `import gradlight`.
    """

    kind: str
    layers: list[str]
    steps: list[int]
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)
    remedy: str = ""
    certain: bool = False
    file: str | None = None
    line: int | None = None
    code: str | None = None

    @property
    def place(self) -> Place | None:
        return Place(self.file, self.line, self.code or "") if self.file and self.line else None

    def __str__(self) -> str:
        return printable(f"{self.kind}: {self.message}") + (f"\n  {self.place}" if self.place else "")


@dataclass(frozen=True)
class Entry:
    """A finding with all that its check knows of it, so that readers do not need that check's code.

    Attributes:
        key: stays the same while the finding is revised.
        order, explains, reach, episodic, shows: the check's.
        rows, steps: where the tab looks for it.
        withdrawn: the reason, if it has been.
        missing_since: the step from which its check has no longer found it, while it is not yet withdrawn.
    """

    key: str
    finding: Finding
    order: int
    explains: list[str]
    reach: Reach
    episodic: bool
    shows: list[list[str]]
    rows: list[str]
    steps: list[int]
    withdrawn: str | None = None
    missing_since: int | None = None

    @property
    def withdrawal(self) -> str:
        where = f" at {listed(self.finding.layers, 1)}" if self.finding.layers else ""
        return f"{self.finding.kind}{where} is withdrawn, as {self.withdrawn}."

    @classmethod
    def decoded(cls, note: dict[str, Any]) -> "Entry":
        fields: dict[str, Any] = note | {"finding": Finding(**note["finding"])}
        return cls(*(fields[name] for name in cls.__annotations__))
