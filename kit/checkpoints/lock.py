"""Allow only one run at a time in a folder. The system releases the lock when the process ends."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from kit.errors import KitError

if sys.platform != "win32":
    import fcntl

# Maps each folder that this process has locked to its file descriptor and the objects that hold the lock.
_held: dict[Path, tuple[int, set[object]]] = {}


def acquire(folder: Path, holder: object) -> None:
    """Lock a folder, or raise KitError if another process has locked it.

    Runs in one process share the lock, because running a cell again leaves the earlier run's objects alive.
    """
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
    except OSError:  # Some network file systems have no locks. `Store.require_alone` covers that case.
        pass
    _close(folder)
    _held[folder] = (descriptor, {holder})


def is_taken(folder: Path) -> bool:
    """Return whether another process has locked the folder."""
    try:
        acquire(folder, holder := object())
    except FileNotFoundError:
        return False
    except KitError:
        return True
    release(holder)
    return False


def release(holder: object) -> None:
    for folder, (_, holders) in list(_held.items()):
        holders.discard(holder)
        if not holders:
            _close(folder)


def _close(folder: Path) -> None:
    with suppress(KeyError, OSError):
        os.close(_held.pop(folder)[0])


def _leave_to_parent() -> None:
    """Close the inherited locks in a forked child.

    A DataLoader's worker outlives a killed run by some seconds, and must not keep the folder locked.
    """
    for folder in list(_held):
        _close(folder)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_to_parent)
