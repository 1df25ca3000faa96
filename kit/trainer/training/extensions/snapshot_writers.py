"""Writers save a snapshot's state to a file. Pass one to `snapshot` as `writer`."""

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
    """The base class of snapshot writers.

    A subclass implements `__call__(filename, outdir, state)`, which saves the dict `state` as the file
    `filename` in the folder `outdir`.
    """

    def __call__(self, filename: str, outdir: str | os.PathLike[str], state: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    def finalize(self) -> None:
        """Wait until all files are written. The snapshot extension calls this at the end of a run."""


class SimpleWriter(Writer):
    """The default writer, which saves a file and returns when it is complete.

    It writes to a temporary file and then renames it, so an interrupted write never damages a snapshot.

    Args:
        savefun: A function `(state, path)` that writes the file.
        **options: Keyword arguments for `savefun`.

    Raises:
        OSError: When the writer is called, if the disk is full.
    """

    def __init__(self, savefun: Callable[..., Any] = torch.save, **options: Any) -> None:
        self._savefun, self._options = savefun, options

    def __call__(self, filename: str, outdir: str | os.PathLike[str], state: Any) -> None:
        with files.writing(Path(outdir, filename)) as partial:
            self._save(state, partial)

    def _save(self, state: Any, path: Path) -> None:
        if self._savefun is torch.save:
            # Pass an open file. With a file name, torch.save reports a full disk only as "unexpected pos":
            # https://github.com/pytorch/pytorch/issues/76108
            with path.open("wb") as file:
                torch.save(state, file, **self._options)
            return
        # A savefun may call `torch.save`, which rejects a name that starts with a dot and has no extension
        # (`basename` and `PyTorchStreamWriter::setup`):
        # https://github.com/pytorch/pytorch/blob/008955044b090b194b7c2957beca010de6858312/caffe2/serialize/inline_container.cc
        named = path if path.suffix else path.with_suffix(files.BORROWED_ENDING)
        try:
            self._savefun(state, str(named), **self._options)
        except BaseException:
            named.unlink(missing_ok=True)
            raise
        named.replace(path)


class ThreadWriter(SimpleWriter):
    """A writer that saves in a background thread while training continues.

    Use it for slow storage, such as Google Drive. It writes one file at a time, in the same way as
    `SimpleWriter`. If a write fails, the next call, `wait` or `finalize` raises the error. The other names of
    this class exist for Chainer programs, and also use a thread.

    Args:
        savefun: A function `(state, path)` that writes the file.
        **options: Keyword arguments for `savefun`.
    """

    _writing: Future[None] | None = None

    def __call__(self, filename: str, outdir: str | os.PathLike[str], state: Any) -> None:
        # Wait for the previous file, so that states do not pile up in memory when the disk is slow.
        self.wait()
        self._start(super().__call__, filename, outdir, state)

    def _start(self, job: Callable[..., None], *args: Any) -> None:
        thread = ThreadPoolExecutor(1, "snapshot-writer")
        self._writing = thread.submit(job, *args)
        thread.shutdown(wait=False)

    def then(self, job: Callable[[], None]) -> None:
        """Run `job` in the background after the current file is written. Skip it if the write fails.

        :meta private:
        """
        writing = self._writing

        def when_written() -> None:
            if writing is not None:
                writing.result()
            job()

        self._start(when_written)

    def wait(self) -> None:
        """Wait until the current file is written, and raise the error if writing it failed."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def finalize(self) -> None:
        self.wait()


# A writer receives a CPU copy of the state. A separate process would only add the cost of sending it there.
ThreadQueueWriter = ProcessWriter = ProcessQueueWriter = ThreadWriter


def after_writing(writer: Any, job: Callable[[], None]) -> None:
    """Run `job` once the file that `writer` was last called with is complete."""
    if isinstance(writer, ThreadWriter):
        writer.then(job)
    else:
        job()
