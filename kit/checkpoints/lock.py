"""One live run to a folder. The system drops the lock when its process ends, however that happens."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from kit.errors import KitError

if sys.platform != "win32":
    import fcntl

# For each folder that this process has locked, the descriptor and those who hold it.
_held: dict[Path, tuple[int, set[object]]] = {}


def acquire(folder: Path, holder: object) -> None:
    """Within a process the lock is shared, since a cell that is run again leaves its earlier run behind."""
    folder = folder.resolve()
    if sys.platform == "win32":
        return
    if folder in _held and os.path.samestat(os.fstat(_held[folder][0]), folder.stat()):
        _held[folder][1].add(holder)
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise KitError(
            f"Another run is writing its checkpoints to {folder}. Stop it, or give this run its own folder."
        ) from None
    except OSError:  # Some network file systems have no locks; the store notices a stranger's files.
        pass
    _close(folder)
    _held[folder] = (descriptor, {holder})


def release(holder: object) -> None:
    for folder, (_, holders) in list(_held.items()):
        holders.discard(holder)
        if not holders:
            _close(folder)


def _close(folder: Path) -> None:
    with suppress(KeyError, OSError):
        os.close(_held.pop(folder)[0])


def _leave_to_parent() -> None:
    """A DataLoader's worker outlives a killed run by seconds, and must not keep its lock that long."""
    for folder in list(_held):
        _close(folder)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_to_parent)
