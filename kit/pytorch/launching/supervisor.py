"""Start the workers of `launch`, relay what they print, and leave none behind."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from pathlib import Path

from kit._relay import Relay
from kit._signals import Terminated, sigterm_as_interrupt
from kit.errors import KitError
from kit.pytorch.launching import messages, outputs

_POLL_SECONDS = 0.05
# How long the main process may take to print and save when a peer has failed or stopped first.
_GRACE_SECONDS = 2.0
# How long an interrupted worker may take to finish its step and write a snapshot.
_STOP_SECONDS = 60.0


class WorkerTraceback(Exception):
    """Carries a worker's traceback, as the cause of the exception that `launch` raises."""


def _relay(folder: Path, rank: int, stream: str) -> Relay:
    """The main process's output goes through as it is; the others' lines are labelled."""
    if (rank, stream) == (0, "stdout"):
        return Relay(outputs.Receiver(folder).show)

    def show(text: str) -> None:
        if rank:
            lines = (line.rstrip().rpartition("\r")[2] for line in text.removesuffix("\n").split("\n"))
            text = "".join(f"[process {rank}] {line}\n" for line in lines)
        print(text, end="", file=getattr(sys, stream), flush=True)

    return Relay(show, ends="\n" if rank else "")


def _relay_output(selector: selectors.BaseSelector, timeout: float) -> bool:
    events = selector.select(timeout)
    for key, _ in events:
        if not key.data.copy_some(key.fd):
            selector.unregister(key.fileobj)
    return bool(events)


def _start(folder: Path, rank: int, count: int, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return subprocess.Popen(
        [sys.executable, "-u", "-m", "kit.pytorch.launching.worker", str(folder)],
        env={
            **environment,
            **{name: str(value) for name, value in ranks.items()},
            "PYTHONIOENCODING": "utf-8",
        },
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


def _kill(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)


def _await(
    workers: list[subprocess.Popen[bytes]], selector: selectors.BaseSelector, deadline: float
) -> list[int | None]:
    """The workers' exit codes; None for those that had to be killed."""
    while None in (codes := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        _relay_output(selector, _POLL_SECONDS)
    for worker in workers:
        _kill(worker)
    while _relay_output(selector, 0):
        pass
    return codes


def run_workers(folder: Path, count: int, environment: dict[str, str]) -> None:
    """Return when all workers have succeeded; otherwise raise the first failure."""
    workers = []
    with sigterm_as_interrupt(), contextlib.ExitStack() as cleanup:
        selector = cleanup.enter_context(selectors.DefaultSelector())
        for rank in range(count):
            worker = cleanup.enter_context(_start(folder, rank, count, environment))
            cleanup.callback(_kill, worker)
            workers.append(worker)
            for stream in ("stdout", "stderr"):
                selector.register(getattr(worker, stream), selectors.EVENT_READ, _relay(folder, rank, stream))
        try:
            codes = _await(workers, selector, float("inf"))
        except KeyboardInterrupt as stop:
            # Passed on, so that a Trainer can save. A second interrupt leaves this block, which kills them.
            for worker in workers:
                worker.send_signal(signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
            _await(workers, selector, time.monotonic() + _STOP_SECONDS)
            raise
    if any(codes) or not (folder / messages.RESULT).exists():
        raise _first_failure(folder, codes)


def _first_failure(folder: Path, codes: list[int | None]) -> BaseException:
    """When one worker fails its peers lose their connection to it, which is only a consequence."""
    raised = [rank for rank in range(len(codes)) if messages.traceback_file(folder, rank).exists()]
    died = [rank for rank, code in enumerate(codes) if code and rank not in raised]
    if died or not raised:
        rank = min(died, default=0)
        return KitError(
            f"Process {rank} of {len(codes)} ended with exit code {codes[rank]} and no exception. "
            "Code -9 usually means that memory ran out: every process holds its own copy of the data and "
            "the model, so use a smaller batch, fewer DataLoader workers or fewer processes."
        )
    rank = min(raised, key=lambda rank: messages.traceback_file(folder, rank).stat().st_mtime_ns)
    text = messages.traceback_file(folder, rank).read_text("utf-8")
    error: BaseException = KitError(f"Process {rank} failed with {text.strip().splitlines()[-1]}")
    # Not every exception survives pickling.
    with contextlib.suppress(Exception):
        error = messages.read(messages.exception_file(folder, rank))
    error.__cause__ = WorkerTraceback(f"in process {rank} of {len(codes)}\n{text}")
    return error
