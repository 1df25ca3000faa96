"""Find the checkpoint files whose names match a template."""

from __future__ import annotations

import glob
import re
import string
from pathlib import Path
from typing import Any

_COUNTS = ("iteration", "epoch")
_PROGRESS = ("iteration", "epoch_detail", "epoch", "elapsed_time")
_COUNT = r" *\d[\d,]* *"
_NUMBER = r" *[-+]?(?:\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf) *"


def _fixed_text(field: str, subject: Any) -> str | None:
    """Return the value of a template field if it is a string, such as a run's name, and otherwise None."""
    try:
        value, _ = string.Formatter().get_field(field if field[:1].isdigit() else f"0{field}", [subject], {})
    except (AttributeError, LookupError):
        return None
    return value if isinstance(value, str) else None


class NamePattern:
    """Matches only what `template.format(subject)` can give: "iter_5", not "iter_best" or "iter_5.bak"."""

    def __init__(self, template: str, subject: Any) -> None:
        self._fields: list[tuple[str, str]] = []
        wildcard = expression = ""
        for literal, field, spec, _ in string.Formatter().parse(template):
            text = None if field is None else _fixed_text(field, subject)
            literal += "" if text is None else format(text, spec or "")
            wildcard += glob.escape(literal)
            expression += re.escape(literal)
            if field is not None and text is None:
                name = field.rpartition(".")[2]
                self._fields.append((name, spec or ""))
                wildcard += "*"
                expression += f"({_COUNT if name in _COUNTS else _NUMBER})"
        self.wildcard = wildcard
        self._expression = re.compile(rf"(?:^|/){expression.removeprefix(re.escape('./'))}\Z")

    def progress(self, path: Path) -> tuple[float, ...] | None:
        """Return how far training had progressed, or None if the name does not match the template.

        Only the name is used, because copying a file changes its modification time.
        """
        match = self._expression.search(path.as_posix())
        if match is None:
            return None
        numbers = {}
        for (name, spec), text in zip(self._fields, match.groups(), strict=True):
            numbers[name] = float(text.replace(",", ""))
            if name in _COUNTS and format(int(numbers[name]), spec) != text:
                return None
        return tuple(numbers[name] for name in _PROGRESS if name in numbers)

    def find(self, folder: Path) -> list[tuple[tuple[float, ...], Path]]:
        """Return the progress and the path of each matching file, newest first."""
        paths = [folder / name for name in glob.glob(self.wildcard, root_dir=folder)]  # noqa: PTH207
        found = [(progress, path) for path in paths if (progress := self.progress(path)) is not None]
        files = [(progress, path) for progress, path in found if path.is_file()]
        return sorted(files, key=lambda pair: (pair[0], pair[1].stat().st_mtime_ns), reverse=True)
