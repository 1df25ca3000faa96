"""Writers put a state into a file, atomically. Each is called as `writer(filename, outdir, state)`."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from kit._atomic import atomic_path
from kit.trainer.training.extensions._files import BORROWED_ENDING

__all__ = [
    "ProcessQueueWriter",
    "ProcessWriter",
    "SimpleWriter",
    "ThreadQueueWriter",
    "ThreadWriter",
    "Writer",
]


class Writer:
    def __call__(self, filename: str, outdir: str | os.PathLike[str], state: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    def finalize(self) -> None:
        """Return once everything is written."""


def _os_error_behind(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error


def _sync_folder(folder: Path) -> None:
    # Until the folder is on disk, a power cut could undo the renaming after older snapshots have gone.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class SimpleWriter(Writer):
    """Calls `savefun(state, path, **options)` and waits for it."""

    def __init__(self, savefun: Callable[..., Any] = torch.save, **options: Any) -> None:
        self._savefun, self._options = savefun, options

    def __call__(self, filename: str, outdir: str | os.PathLike[str], state: Any) -> None:
        path = Path(outdir, filename)
        try:
            with atomic_path(path) as partial:
                self._save(state, partial)
        except (OSError, RuntimeError) as error:
            cause = _os_error_behind(error)
            if cause is None or cause.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                cause.errno,
                f"There is no space for {path} ({cause.strerror}). Earlier snapshots are intact. "
                "Free some space, or keep fewer with n_retains=.",
            ) from error
        _sync_folder(path.parent)

    def _save(self, state: Any, path: Path) -> None:
        if self._savefun is torch.save:
            # Given a name, torch would report a full disk only as an "unexpected pos".
            with path.open("wb") as file:
                torch.save(state, file, **self._options)
            return
        # A savefun may call `torch.save`, which refuses a hidden file that has no ending.
        named = path if path.suffix else path.with_suffix(BORROWED_ENDING)
        try:
            self._savefun(state, str(named), **self._options)
        except BaseException:
            named.unlink(missing_ok=True)
            raise
        named.replace(path)


class ThreadWriter(SimpleWriter):
    """Writes while training goes on, one file at a time. The next call or `finalize` raises a failure."""

    _writing: Future[None] | None = None

    def __call__(self, filename: str, outdir: str | os.PathLike[str], state: Any) -> None:
        # Waiting here keeps a slow disk from filling the memory with states.
        self.wait()
        self._start(super().__call__, filename, outdir, state)

    def _start(self, job: Callable[..., None], *args: Any) -> None:
        thread = ThreadPoolExecutor(1, "snapshot-writer")
        self._writing = thread.submit(job, *args)
        thread.shutdown(wait=False)

    def then(self, job: Callable[[], None]) -> None:
        """Do `job` in the background once the current file is safe, and not at all if writing it fails."""
        writing = self._writing

        def after_writing() -> None:
            if writing is not None:
                writing.result()
            job()

        self._start(after_writing)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def finalize(self) -> None:
        self.wait()


# The state is a CPU copy by now, so a process would only add the cost of sending it.
ThreadQueueWriter = ProcessWriter = ProcessQueueWriter = ThreadWriter
