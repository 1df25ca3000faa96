"""What the user decides about a run's checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from kit.checkpoints.budget import Budget
from kit.checkpoints.schedule import Schedule
from kit.checkpoints.store import Folder, as_folders
from kit.runtime.platforms import require_mounted


class Checkpoints:
    """Keeps the newest `keep` checkpoints of one run in `folder`, and writes one `every` so often.

    `hours` is a time budget from now; by default it is the platform's limit. `resume_from` names further
    folders to continue from, which are only read; Kaggle's attached outputs are found without it.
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

    def __repr__(self) -> str:
        return f"Checkpoints({str(self.folder)!r}, every=({self.every[0]:g}, {self.every[1]!r}))"
