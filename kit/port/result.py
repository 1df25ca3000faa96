"""What porting gives back."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

_JSON_VERSION = 1
_FAMILIES = {
    "gpu": "PyTorch GPU code",
    "xla": "old torch_xla code",
    "keras": "Keras code",
    "tensorflow": "code that needs TensorFlow's own TPU support",
    "none": "no PyTorch or Keras code that can be ported",
}


@dataclass(frozen=True)
class Finding:
    """Something left as it was. `cell` and `line` count from 1 in the ported file; a script has no cell.

    level: "todo" needs an edit by hand, "warning" may be slow or wrong on a TPU, "note" needs nothing.
    """

    level: str
    code: str
    cell: int | None
    line: int
    source: str
    message: str

    def __str__(self) -> str:
        place = f"line {self.line}" if self.cell is None else f"cell {self.cell}, line {self.line}"
        return f"{self.level}: {place}: {self.source}\n    {self.message} [{self.code}]"


@dataclass(frozen=True)
class Change:
    """One rule's work: what it does, and in how many places."""

    rule: str
    count: int
    message: str


@dataclass(frozen=True)
class Result:
    """`text` is the whole ported file. Printing a result shows the diff, the findings and the summary."""

    name: str
    family: str
    text: str = field(repr=False)
    diff: str = field(repr=False)
    changes: tuple[Change, ...]
    findings: tuple[Finding, ...]

    @property
    def complete(self) -> bool:
        """Whether reading found nothing that must still be done by hand."""
        return self.family != "none" and not any(finding.level == "todo" for finding in self.findings)

    @property
    def summary(self) -> str:
        levels = [finding.level for finding in self.findings]
        edits = _count(sum(change.count for change in self.changes), "change")
        found = (
            f"{self.name}: {_FAMILIES[self.family]}; {edits}, {_count(levels.count('warning'), 'warning')}."
        )
        if self.complete:
            return f"{found} Complete: nothing is left to do by hand, as far as reading can tell."
        to_do = f"{_count(levels.count('todo'), 'place')} to edit by hand, marked todo"
        return f"{found} NOT complete: {to_do if 'todo' in levels else 'no code was ported'}."

    def to_dict(self) -> dict[str, Any]:
        """What `kit port --json` prints."""
        fields = {name: value for name, value in asdict(self).items() if name != "text"}
        return {"version": _JSON_VERSION, "complete": self.complete, "summary": self.summary, **fields}

    def __str__(self) -> str:
        changes = "\n".join(f"{change.count:4} × {change.message}" for change in self.changes)
        findings = "\n".join(map(str, self.findings))
        parts = [
            self.diff.rstrip("\n"),
            changes and f"Changes:\n{changes}",
            findings and f"Findings, at their places in the ported file:\n{findings}",
            self.summary,
        ]
        return "\n\n".join(filter(None, parts))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
