"""Manage one run's checkpoint folder: lock it, load the newest readable file, and delete older files."""

from __future__ import annotations

import glob
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from kit.checkpoints import files, lock
from kit.checkpoints.names import NamePattern
from kit.errors import KitError
from kit.runtime import platforms

Folder: TypeAlias = str | os.PathLike[str]


def as_folders(given: Folder | Iterable[Folder] | None) -> list[Folder]:
    return [given] if isinstance(given, str | os.PathLike) else [*(given or ())]


def expand(given: Iterable[Folder]) -> list[Path]:
    """Expand wildcards, and return the folders that exist."""
    folders: list[Path] = []
    for path in (Path(each).expanduser() for each in given):
        if path.is_file():
            raise ValueError(
                f"resume_from takes the folder of the checkpoints, not a file. Pass {path.parent}."
            )
        platforms.require_mounted(path)
        patterns = [path]
        # Kaggle mounts SLUG as notebooks/OWNER/SLUG or datasets/OWNER/SLUG.
        if path.is_relative_to(platforms.KAGGLE_INPUT):
            inside = path.relative_to(platforms.KAGGLE_INPUT)
            patterns += [platforms.KAGGLE_INPUT / kind / "*" / inside for kind in ("notebooks", "datasets")]
        matches = (Path(name) for pattern in patterns for name in sorted(glob.glob(str(pattern))))  # noqa: PTH207
        folders += [path] if path.is_dir() else matches
    return folders


def nothing_to_resume(given: Iterable[Folder]) -> KitError:
    return KitError(
        f"There is no checkpoint of this run in {', '.join(map(str, given))}. Correct resume_from, or leave "
        "it out to start from the beginning."
    )


def carry(earlier: Path, folder: Path, paths: Iterable[Path]) -> None:
    """Copy files from an earlier output into `folder`, in order. Existing files are not overwritten."""
    for path in paths:
        target = folder / path.relative_to(earlier)
        if path.is_file() and not target.exists():
            with files.writing(target) as partial:
                shutil.copyfile(path, partial)


class Store:
    """Reads and deletes only files that match `pattern`."""

    def __init__(self, folder: Path, pattern: NamePattern) -> None:
        self.folder, self.pattern = folder, pattern
        self._known: set[Path] | None = None

    def claim(self) -> None:
        """Lock the folder, and take the checkpoints that are in it for this run's own."""
        platforms.require_mounted(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.hold()
        self._known = self._present()

    def clear_partial_files(self, inside: Path) -> None:
        files.remove_partial_files(inside, lambda name: self.pattern.progress(inside / name) is not None)

    def hold(self) -> None:
        """Lock the folder. After `claim`, this can be called again to undo `release`."""
        lock.acquire(self.folder, self)

    def release(self) -> None:
        lock.release(self)

    def _present(self) -> set[Path]:
        return {path for _, path in self.pattern.find(self.folder)}

    def require_alone(self, writing: Path) -> None:
        """Raise if another run has written to the folder. Call this before each write.

        The lock is not enough, because it does not reach other machines that mount the same Google Drive.
        """
        if self._known is None:
            return
        if strangers := self._present() - self._known:
            raise KitError(
                f"Another run has written {min(strangers)} since this run began. Stop one of the runs, or "
                "give each run its own folder."
            )
        self._known.add(writing)

    def readable(
        self, read: Callable[[Path], Any], others: Iterable[Path]
    ) -> Iterator[tuple[Path, Path, Any]]:
        """Yield the folder, the path and the content of each undamaged checkpoint, newest first.

        If the caller takes none of them and some were damaged, raise instead of letting it start anew.
        """
        found = [(*pair, folder) for folder in (self.folder, *others) for pair in self.pattern.find(folder)]
        damaged = []
        for _, path, folder in sorted(found, key=lambda each: each[0], reverse=True):
            try:
                files.verify(path)
                state = read(path)
            except (MemoryError, PermissionError):
                raise
            except KitError as error:
                raise KitError(f"Cannot resume from {path}. {error}") from None
            except Exception as error:  # A damaged file can raise almost any exception.
                reason = (str(error) or type(error).__name__).splitlines()[0][:200]
                warnings.warn(f"Skipping the damaged snapshot {path}: {reason}", stacklevel=2)
                damaged.append(path)
                continue
            yield folder, path, state
        if damaged:
            raise KitError(
                f"No snapshot can be read: {damaged[0]} and all older ones are damaged, or were not written "
                "by the kit. To start from the beginning, remove them or choose another folder."
            )

    def carry_from(self, earlier: Path, newest: Path, others: Iterable[Path]) -> None:
        """Copy the newest checkpoint, and `others` such as the best model, from an earlier output.

        The next Kaggle version sees only this version's output, so this output must contain all of them.
        """
        checkpoints = {path for _, path in self.pattern.find(earlier)}
        # If this folder has a file of the same name, that file was skipped as damaged.
        if (self.folder / newest.relative_to(earlier)).exists() and not self.folder.samefile(earlier):
            files.discard(self.folder / newest.relative_to(earlier))
        # The checkpoint is copied last, so that an interrupted copy is repeated in the next session.
        carry(earlier, self.folder, [*(path for path in others if path not in checkpoints), newest])
        self._known = self._present()

    def prune(self, newest: Path, keep: int) -> None:
        """Delete all but the last `keep` checkpoints up to `newest`.

        Files from a later iteration are kept. They belong to another run, or will soon be overwritten.
        """
        reached = self.pattern.progress(newest)
        if reached is None:
            return
        found = self.pattern.find(self.folder)
        older = [path for progress, path in found if progress <= reached and path != newest]
        # `newest` may not exist yet, if a snapshot writer is saving it in the background.
        kept = keep - 1 if newest.is_file() else keep
        for path in older[kept:]:
            files.discard(path)


def diverged(what: str, iteration: int) -> KitError:
    return KitError(
        f"Training diverged: {what} holds NaN or infinity after iteration {iteration}. It was not saved, so "
        "the last good checkpoint is kept. Lower the learning rate or clip the gradients, and check the data "
        "for NaN."
    )
