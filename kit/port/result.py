"""The result of porting a file, and its findings and changes."""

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
    """A place in the ported file that needs attention.

    Attributes:
        level: "todo" needs an edit by hand, "warning" may be slow or wrong on a TPU, and "note" is advice.
        code: A short, stable name for this kind of finding, such as "wait-every-step".
        cell: The cell's number in the ported notebook, from 1 and counting markdown cells. None in a script.
        line: The line's number in that cell or script, from 1.
        source: The text of that line.
        message: What is wrong, and how to fix it.

    Example:
        >>> from kit.port import port_source
        >>> finding = port_source("import torch\\nstream = torch.cuda.Stream()\\n").findings[0]
        >>> finding.level, finding.code, finding.source
        ('todo', 'cuda', 'stream = torch.cuda.Stream()')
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
    """What one rule changed.

    Attributes:
        rule: The rule's name.
        count: The number of places that it changed.
        message: What the change does.

    Example:
        >>> from kit.port import port_source
        >>> result = port_source("import torch\\nx = torch.ones(2).cuda()\\n")
        >>> [(change.rule, change.count) for change in result.changes]
        [('set_up', 1), ('moves', 1)]
    """

    rule: str
    count: int
    message: str


@dataclass(frozen=True)
class Result:
    """A ported file. Printing it shows the diff, the changes, the findings and the summary.

    Attributes:
        name: The name of the input file.
        family: The kind of code: "gpu", "xla", "keras", "tensorflow" (which needs TensorFlow's own TPU
            support) or "none".
        text: The whole ported file.
        diff: A unified diff of the code, cell by cell.
        changes: A `Change` for each rule that changed something.
        findings: Each `Finding`, with the todos first.
        checked: Whether `kit port --check` has run the ported file, and saw it train and reach its end.
    """

    name: str
    family: str
    text: str = field(repr=False)
    diff: str = field(repr=False)
    changes: tuple[Change, ...]
    findings: tuple[Finding, ...]
    checked: bool = False

    @property
    def complete(self) -> bool:
        """Whether no todo is left. Only `checked` says whether the ported file runs."""
        return self.family != "none" and not any(finding.level == "todo" for finding in self.findings)

    @property
    def summary(self) -> str:
        """One line with the counts and the outcome: "Complete", "Not checked" or "NOT complete"."""
        levels = [finding.level for finding in self.findings]
        edits = _count(sum(change.count for change in self.changes), "change")
        found = (
            f"{self.name}: {_FAMILIES[self.family]}; {edits}, {_count(levels.count('warning'), 'warning')}."
        )
        if self.complete and self.checked:
            return f"{found} Complete: no todo is left, and the check has passed."
        if self.complete:
            return f"{found} Not checked: no todo is left, but only `kit port --check` shows that it runs."
        to_do = f"{_count(levels.count('todo'), 'place')} to edit by hand, marked todo"
        return f"{found} NOT complete: {to_do if 'todo' in levels else 'no code was ported'}."

    def to_dict(self) -> dict[str, Any]:
        """Return the report that `kit port --json` prints, which has every attribute except `text`."""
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
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
