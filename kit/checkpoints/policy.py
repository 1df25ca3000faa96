"""What the user decides about a run's checkpoints."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kit.checkpoints.budget import Budget
from kit.checkpoints.schedule import Schedule
from kit.checkpoints.settings import as_setting
from kit.checkpoints.store import Folder, as_folders, expand
from kit.runtime.platforms import require_mounted


class Checkpoints:
    """Keeps the newest `keep` checkpoints of one run in `folder`, and writes one `every` so often.

    `hours` is a time budget from now; by default it is the platform's limit. `resume_from` names further
    folders to continue from, which are only read; Kaggle's attached outputs are found without it.
    `settings` are values or data that must not change, beside those that the kit sees by itself.
    `accept_changes` continues a run whose settings or data have changed, with the new ones.
    """

    def __init__(
        self,
        folder: Folder,
        every: tuple[float, str] = (10, "minute"),
        *,
        keep: int = 2,
        hours: float | None = None,
        resume_from: Folder | Iterable[Folder] | None = None,
        settings: Mapping[str, Any] | None = None,
        accept_changes: bool = False,
    ) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder).strip():
            raise ValueError(f'Name a folder for the checkpoints, such as "runs/cnn", not {folder!r}.')
        schedule = Schedule(every)
        if not isinstance(keep, int) or keep < 1:
            raise ValueError(f"keep must be a whole number of at least 1, not {keep!r}.")
        self.folder = Path(folder).expanduser()
        require_mounted(self.folder)
        self.every = (schedule.period, schedule.unit)
        self.keep, self.accept_changes = keep, accept_changes
        self._resume_from, self._budget = as_folders(resume_from), Budget(hours)
        self._settings = {str(name): as_setting(value) for name, value in (settings or {}).items()}

    def _inside(self, name: str, settings: Mapping[str, Any]) -> Checkpoints:
        """For a part of this run, such as a fold. It shares the time budget."""
        part = copy.copy(self)
        part.folder, part._settings = self.folder / name, {**self._settings, **settings}
        part._resume_from = [
            folder / name for folder in expand(self._resume_from) if (folder / name).is_dir()
        ]
        return part

    def __repr__(self) -> str:
        return f"Checkpoints({str(self.folder)!r}, every=({self.every[0]:g}, {self.every[1]!r}))"
