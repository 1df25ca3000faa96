"""Notice that the processes wait for each other in different calls.

All must make the same collective calls in the same order. Each writes its nth call into row n of a shared
file before it makes it, and whoever finds another call there raises. No clock is involved, so a process may
be busy for any time, and it does not matter whether a collective blocks (gloo) or is only queued (NCCL).
"""

from __future__ import annotations

import fcntl
import functools
import os
import sys
from pathlib import Path
from types import FrameType

from kit.errors import KitError
from kit.pytorch.profiling.findings import Line

# Rows are used in turn. A host gets ahead of another only by the collectives that its device has queued.
_ROWS = 4096
_ENTRY_BYTES = 512
_RETURNED = "returned"

_describe = functools.lru_cache(maxsize=256)(Line.__str__)


class Ledger:
    def __init__(self, path: Path, rank: int, size: int) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._rank, self._row_bytes = rank, size * _ENTRY_BYTES
        self._calls = 0

    def enter(self, operation: str) -> None:
        """Call it before a collective. `operation` says all that has to be the same in every process."""
        self._record(*_here(operation))

    def leave(self) -> None:
        self._record(_RETURNED, "")

    def main_has_moved_on(self) -> KitError | None:
        """The error for a process that waits for a file while the main one is at its next collective."""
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
        """The call and the line of each process that has got as far as this one's next call."""
        row, number = os.pread(self._file, self._row_bytes, self._row_start()), b"%d\n" % self._calls
        entries = {}
        for rank, start in enumerate(range(0, len(row), _ENTRY_BYTES)):
            if row.startswith(number, start):
                _, call, line = row[start : start + _ENTRY_BYTES].decode(errors="replace").split("\n", 2)
                entries[rank] = call, line
        return entries


def _here(operation: str) -> tuple[str, str]:
    frame = sys._getframe()
    return f"{_caller(frame)} ({operation})", _describe(Line.of_user(frame))


def _caller(frame: FrameType | None) -> str:
    """The innermost method of `acc` on the stack, or else the module of the kit that needs the others."""
    asking = ""
    while frame:
        module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        if module in ("kit.pytorch.accelerator", "kit.pytorch.stepping") and function[0] not in "_<":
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
    return KitError(
        f"The processes would wait for each other forever.\n{places}"
        "Every process must make the same calls of `acc` in the same order. Give all the same number of "
        "steps, decide a `break` by `acc.mean` or `acc.broadcast`, and take `predict`, `gather`, `mean` and "
        "`state_dict` out of `if acc.is_main:`."
    )
