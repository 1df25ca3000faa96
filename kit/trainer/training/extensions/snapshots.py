"""Save the trainer or one object as training goes, and take the newest file up again."""

from __future__ import annotations

import glob
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from kit.display.frontend import print_line
from kit.errors import KitError
from kit.trainer._checks import require_count
from kit.trainer._plain import from_plain, to_plain
from kit.trainer.training._matching import require_same_model
from kit.trainer.training.extension import EACH_EPOCH, Extension
from kit.trainer.training.extensions._files import output_path, remove_partial_files
from kit.trainer.training.extensions._snapshot_files import NamePattern, read_checked
from kit.trainer.training.extensions.snapshot_writers import SimpleWriter, ThreadWriter
from kit.trainer.training.triggers import BestValueTrigger

if TYPE_CHECKING:
    from kit.trainer.training._entries import Entry
    from kit.trainer.training._loop import Loop

Folder = str | os.PathLike[str]


class Snapshot(Extension):
    """Saves `target`, by default the whole trainer, as `filename.format(trainer)` in `trainer.out`.

    It is skipped while `condition()` is false. `n_retains` above 0 keeps only that many files. `autoload`
    resumes from the newest file that can be read, in `trainer.out` or in the folders `resume_from`, which
    may hold wildcards and are never written to.
    """

    trigger = EACH_EPOCH
    priority = -100
    default_name = "snapshot"

    def __init__(
        self,
        savefun: Callable[..., Any] | None = None,
        filename: str | Callable[[Loop], str] = "snapshot_iter_{.updater.iteration}",
        *,
        target: Any = None,
        condition: Callable[[], bool] | None = None,
        writer: Any = None,
        snapshot_on_error: bool = False,
        n_retains: int = -1,
        autoload: bool = False,
        resume_from: Folder | Iterable[Folder] | None = None,
    ) -> None:
        if savefun is not None and not callable(savefun):
            raise TypeError(f"The first argument is savefun. Give a name as filename={savefun!r}.")
        if savefun is not None and writer is not None:
            raise TypeError("Give either savefun or writer. A writer takes a savefun of its own.")
        if target is not None and not hasattr(target, "state_dict"):
            raise TypeError(f"A {type(target).__name__} has no state_dict(), so it cannot be saved.")
        self.n_retains = require_count("n_retains", n_retains, least=-1)
        self.autoload = autoload or resume_from is not None
        if callable(filename) and (self.autoload or n_retains > 0):
            raise ValueError(
                "autoload and n_retains find files by their name, so it must be a format string."
            )
        self.filename = filename if callable(filename) else os.fspath(filename)
        self.condition = condition
        self.writer = SimpleWriter(savefun or torch.save) if writer is None else writer
        self.loaded_from: Path | None = None
        self._target, self._snapshot_on_error = target, snapshot_on_error
        self._resume_from = (
            [resume_from] if isinstance(resume_from, str | os.PathLike) else [*(resume_from or ())]
        )

    def saves(self, trainer: Loop) -> bool:
        """Whether this snapshot holds the whole trainer."""
        return self._target is None or self._target is trainer

    def _needs_all_processes(self, trainer: Loop) -> bool:
        return self.saves(trainer)

    def initialize(self, trainer: Loop) -> None:
        self.loaded_from = None
        if callable(self.filename):
            return
        pattern, folder = NamePattern(self.filename, trainer), output_path(trainer, self.filename).parent
        if trainer.accelerator.is_main:
            remove_partial_files(folder, lambda name: pattern.progress(folder / name) is not None)
        if self.autoload:
            self._load_newest(trainer, pattern)

    def _folders_to_search(self, trainer: Loop) -> list[Path]:
        folders = [output_path(trainer)]
        for given in self._resume_from:
            path = Path(given).expanduser()
            if path.is_file():
                raise ValueError(f"resume_from takes the folder of the snapshots, here {path.parent}.")
            folders += [path] if path.is_dir() else map(Path, sorted(glob.glob(str(path))))  # noqa: PTH207
        return folders

    def _load_newest(self, trainer: Loop, pattern: NamePattern) -> None:
        found = [pair for folder in self._folders_to_search(trainer) for pair in pattern.find(folder)]
        if self._resume_from and not found:
            places = ", ".join(map(str, self._resume_from))
            warnings.warn(f"There is no snapshot in {places}, so training starts anew.", stacklevel=2)
        for _, path in sorted(found, key=lambda pair: pair[0], reverse=True):
            try:
                state = read_checked(path)
            except (MemoryError, PermissionError):
                raise
            except Exception as error:  # Damage shows as almost any exception.
                reason = (str(error) or type(error).__name__).splitlines()[0][:100]
                warnings.warn(f"Skipping the damaged snapshot {path}: {reason}", stacklevel=2)
            else:
                self._load(trainer, state, path)
                return
        if found:
            raise KitError(
                f"No snapshot can be read: {found[0][1]} and any before it are damaged, or were not written "
                "by the kit with `torch.save`. To start anew, remove them or choose another `out` folder."
            )

    def _load(self, trainer: Loop, state: Any, path: Path) -> None:
        try:
            if self.saves(trainer):
                trainer.load_state_dict(state)
            else:
                state = from_plain(state)
                if isinstance(self._target, nn.Module):
                    require_same_model(state, self._target)
                self._target.load_state_dict(state)
        except KitError as error:
            raise KitError(f"Cannot resume from {path}. {error}") from None
        self.loaded_from = path
        if trainer.accelerator.is_main:
            print_line(f"Resumed from {path}")

    def __call__(self, trainer: Loop) -> None:
        wanted = self.condition is None or bool(self.condition())
        if trainer.accelerator.broadcast(wanted) if self.saves(trainer) else wanted:
            self.save(trainer)

    def on_error(self, trainer: Loop, exc: Exception, tb: TracebackType | None) -> None:
        # The other processes have not failed, and would never join in saving the whole trainer.
        if self._snapshot_on_error and not (self.saves(trainer) and trainer.accelerator.process_count > 1):
            self.save(trainer)

    def save(self, trainer: Loop, *, wait: bool = False) -> Path:
        name = self.filename(trainer) if callable(self.filename) else self.filename.format(trainer)
        path, folder = output_path(trainer, name), output_path(trainer)
        state = trainer.state_dict() if self.saves(trainer) else to_plain(self._target.state_dict())
        if not trainer.accelerator.is_main:
            return path
        self.writer(name, str(folder), state)
        if self.n_retains > 0:
            pattern = NamePattern(str(self.filename), trainer)
            if isinstance(self.writer, ThreadWriter):
                self.writer.then(lambda: self._remove_older(pattern, folder, path))
            else:
                self._remove_older(pattern, folder, path)
        if wait and isinstance(self.writer, ThreadWriter):
            self.writer.wait()
        return path

    def _remove_older(self, pattern: NamePattern, folder: Path, newest: Path) -> None:
        """Files further on than `newest` stay: they are another run's, or are about to be replaced."""
        reached = pattern.progress(newest)
        if reached is None:
            return
        older = [path for progress, path in pattern.find(folder) if progress <= reached and path != newest]
        # Someone else's writer may not have finished.
        for path in older[self.n_retains - newest.is_file() :]:
            path.unlink(missing_ok=True)

    def finalize(self) -> None:
        if hasattr(self.writer, "finalize"):
            self.writer.finalize()


snapshot = Snapshot


def snapshot_object(
    target: Any, filename: str, savefun: Callable[..., Any] | None = None, **options: Any
) -> Snapshot:
    """Saves `target.state_dict()`, such as a model's weights. The options are those of `snapshot`."""
    extension = Snapshot(savefun, filename, target=target, **options)
    extension.default_name = "snapshot_object"
    return extension


def snapshot_for_resuming(trainer: Loop, entries: Iterable[Entry]) -> Snapshot:
    """The extension whose files the next run will look for, and never one that keeps the best so far."""
    candidates = [
        entry.extension
        for entry in entries
        if isinstance(entry.extension, Snapshot)
        and entry.extension.saves(trainer)
        and (entry.extension.autoload or not isinstance(entry.trigger, BestValueTrigger))
    ]
    return max(candidates, key=lambda extension: extension.autoload) if candidates else Snapshot()
