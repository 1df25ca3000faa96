"""The record of a run: which experiment it is, how far it has come, and which files it wrote.

Each checkpoint holds the record as it was at that time, and `kit-run.json` in the folder holds the newest.
"""

from __future__ import annotations

import importlib.machinery
import json
import os
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from kit._atomic import write_text
from kit.checkpoints import status
from kit.checkpoints.identity import Difference, Tree
from kit.errors import KitError

FILE, VERSION = "kit-run.json", 1
_CODE = tuple(importlib.machinery.all_suffixes())


class Progress(NamedTuple):
    """`epoch` has a fraction inside an epoch."""

    iteration: int = 0
    epoch: float = 0

    def __str__(self) -> str:
        place = f"in epoch {int(self.epoch) + 1}" if self.epoch % 1 else f"after epoch {int(self.epoch)}"
        return f"{place}, at iteration {self.iteration:,}"


@dataclass
class Record:
    identity: dict[str, Tree] = field(default_factory=dict)
    iteration: int = 0
    epoch: float = 0
    length: float | None = None  # The number of units that the program asked for.
    unit: str = "epoch"
    stages: list[float] = field(default_factory=list)  # Earlier lengths that one program trains to in turn.
    finished: bool = False
    files: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **vars(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> Record:
        fields: dict[str, Any] = json.loads(text)
        if fields.pop("version") != VERSION:
            raise KitError("Its record was written by a newer version of the kit. Update the kit.")
        return cls(**fields)

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, self.to_json())

    def done(self, unit: str) -> float:
        return self.epoch if unit == "epoch" else self.iteration

    def overshoot(self, length: float | None, unit: str) -> list[Difference]:
        """Return a difference if the run has trained for longer than `length`."""
        done = self.done(unit)
        # The last batch of a finished run may go past its length.
        limit = min(done, self.length) if self.length and unit == self.unit else done
        if length is None or length >= limit or length in self.stages:
            return []
        return [Difference(f"the number of {unit}s", "", f"is now {length:g}, but the run has gone further")]

    def allows_length(self, change: Difference) -> bool:
        """Return whether a changed value is only the number of epochs, as in a config object."""
        is_length = "epoch" in (change.root + change.place).lower() and change.was == self.length
        return is_length and isinstance(change.now, int) and change.now >= self.epoch


def read(folder: Path) -> Record | None:
    try:
        return Record.from_json((folder / FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except KitError as error:
        raise KitError(f"Cannot resume from {folder}. {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise KitError(
            f"{folder / FILE} is damaged, or was not written by the kit. Delete or rename that file. "
            f'The checkpoints beside it still open with kit.Checkpoints("{folder}").'
        ) from None


def listing(folder: Path) -> dict[str, tuple[int, int]]:
    """Return the size and the time of each file that is not hidden, by its path inside the folder.

    The status file belongs to the session, even if a run has the working folder as its own.
    """
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in names if name[0] != "." and name != status.FILE):
            try:
                stat = path.stat()
            except OSError:  # It has just been deleted, or is a broken link.
                continue
            found[path.relative_to(folder).as_posix()] = stat.st_size, stat.st_mtime_ns
    return found


def has_work(folder: Path) -> bool:
    return any(PurePath(name).name != FILE for name in listing(folder))


def own_files(folder: Path) -> list[Path]:
    """Return the files that the run in an earlier output wrote.

    Earlier releases kept no list, so all their files count. Code never does, because Python would import a
    file that an attached dataset had placed in the working folder.
    """
    present, record = listing(folder), read(folder)
    names = present.keys() & set(record.files) if record else present
    return [folder / name for name in sorted(names) if not name.endswith(_CODE) and name != FILE]
