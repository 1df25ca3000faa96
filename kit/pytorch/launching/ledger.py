"""Detect a deadlock in which the processes wait for each other in different collective calls.

All processes must make the same collective calls in the same order. Before its nth call, each process writes
a description of the call into row n of a shared file. A process that finds a different call in that row
raises an error. There is no timeout, so a process may be busy for any length of time, and it does not matter
whether a collective blocks (Gloo) or is only queued (NCCL).
"""

from __future__ import annotations

import fcntl
import functools
import os
import sys
from pathlib import Path
from types import FrameType

from kit._lines import Line
from kit.errors import KitError

# The rows form a ring buffer. A process can be ahead of another only by the collectives that its device has
# queued.
_ROWS = 4096
_ENTRY_BYTES = 512
_RETURNED = "returned"
_ADVICE = {
    "`acc.backward`": "To skip a batch, write `if not torch.isfinite(acc.mean(loss)): continue`.",
    "BatchNorm": (
        "A BatchNorm layer in training mode waits for all processes. To use a model in one process, call its "
        "`eval()` first, or pass `sync_batch_norm=False` to `launch`."
    ),
    "cross-entropy": (
        "The loss must have the same cross-entropy terms in every process, unless you pass `weight` to "
        "`acc.backward`."
    ),
}

_describe = functools.lru_cache(maxsize=256)(Line.__str__)


class Ledger:
    def __init__(self, path: Path, rank: int, size: int) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._rank, self._row_bytes = rank, size * _ENTRY_BYTES
        self._calls = 0

    def enter(self, operation: str) -> None:
        """Record a collective before it runs. `operation` must be the same in every process."""
        self._record(*_here(operation))

    def leave(self) -> None:
        self._record(_RETURNED, "")

    def main_has_moved_on(self) -> KitError | None:
        """Return an error if the main process has reached its next collective, and otherwise None.

        A process calls this while it waits for the main process to write a file.
        """
        fcntl.flock(self._file, fcntl.LOCK_SH)
        try:
            entries = self._read_row()
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        return _mismatch({**entries, self._rank: _here("for the file")}) if 0 in entries else None

    def _record(self, call: str, line: str) -> None:
        entry = f"{self._calls}\n{call}\n{line}".encode(errors="replace")[:_ENTRY_BYTES]
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            entries = self._read_row()
            if any(theirs != call for theirs, _ in entries.values()):
                raise _mismatch({**entries, self._rank: (call, line)})
            os.pwrite(self._file, entry.ljust(_ENTRY_BYTES), self._row_start() + self._rank * _ENTRY_BYTES)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._calls += 1

    def _row_start(self) -> int:
        return self._calls % _ROWS * self._row_bytes

    def _read_row(self) -> dict[int, tuple[str, str]]:
        """Return the call and the source line of each process that has reached this process's next call."""
        row, number = os.pread(self._file, self._row_bytes, self._row_start()), b"%d\n" % self._calls
        entries = {}
        for rank, start in enumerate(range(0, len(row), _ENTRY_BYTES)):
            if row.startswith(number, start):
                _, call, line = row[start : start + _ENTRY_BYTES].decode(errors="replace").split("\n", 2)
                entries[rank] = call, line
        return entries


def _here(operation: str) -> tuple[str, str]:
    # A frame that held itself would keep its callers' tensors alive until the next garbage collection.
    frame = sys._getframe(1)
    return f"{_caller(frame)} ({operation})", _describe(Line.of_user(frame))


def _caller(frame: FrameType | None) -> str:
    """Name the innermost `acc` method on the stack, or else the kit's module that made the call."""
    asking = ""
    while frame:
        module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        if module == "kit.pytorch.accelerator" and function[0] not in "_<":
            return f"`acc.{function}`"
        if not asking and module.startswith("kit.") and not module.startswith(__package__):
            asking = module
        frame = frame.f_back
    return asking or "the group"


def _mismatch(entries: dict[int, tuple[str, str]]) -> KitError:
    places = "".join(
        f"  Process {rank} had already returned.\n"
        if call == _RETURNED
        else f"  Process {rank} waits in {call} at {line.rstrip()}\n"
        for rank, (call, line) in sorted(entries.items())
    )
    calls = " ".join(call for call, _ in entries.values())
    advice = "".join(f" {text}" for sign, text in _ADVICE.items() if sign in calls)
    return KitError(
        f"The processes would wait for each other forever.\n{places}Every process must make the same calls "
        "of `acc` in the same order. Give every process the same number of steps, base any `break` or "
        "`continue` on a value from `acc.mean` or `acc.broadcast`, and move `predict`, `gather`, `mean` and "
        "`state_dict` out of `if acc.is_main:` blocks."
        f"{advice}"
    )
