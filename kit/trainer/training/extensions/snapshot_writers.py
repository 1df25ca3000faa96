"""Writers put a state into a file, atomically. Each is called as `writer(filename, outdir, state)`."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from kit.checkpoints import files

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


class SimpleWriter(Writer):
    """Calls `savefun(state, path, **options)` and waits for it."""

    def __init__(self, savefun: Callable[..., Any] = torch.save, **options: Any) -> None:
        self._savefun, self._options = savefun, options

    def __call__(self, filename: str, outdir: str | os.PathLike[str], state: Any) -> None:
        with files.writing(Path(outdir, filename)) as partial:
            self._save(state, partial)

    def _save(self, state: Any, path: Path) -> None:
        if self._savefun is torch.save:
            # Given a name, torch would report a full disk only as an "unexpected pos".
            with path.open("wb") as file:
                torch.save(state, file, **self._options)
            return
        # A savefun may call `torch.save`, which refuses a hidden file that has no ending.
        named = path if path.suffix else path.with_suffix(files.BORROWED_ENDING)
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
