"""Keep the files that a rehearsal overwrites or deletes, so that it never replaces a trained model.

The rehearsed program copies each such file before it changes it, and the process that started the rehearsal
puts the copies back.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from kit._atomic import atomic_path

T = TypeVar("T")

_CACHES = {"__pycache__", ".cache", "site-packages", "dist-packages"}


def watch() -> None:
    """From now on, keep every file that Python code overwrites, renames or deletes."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        # Appending loses nothing, and another process may be appending to the same log.
        if arguments[2] & (os.O_WRONLY | os.O_RDWR) and not arguments[2] & os.O_APPEND:
            _keep(arguments[0])
    elif event == "os.remove":
        _keep(arguments[0])
    elif event in ("os.rename", "shutil.rmtree"):
        for target in arguments[: 2 if event == "os.rename" else 1]:
            _keep(target, inside="**/*")


def protect(target: T) -> T:
    """Keep the file or folder that `target` may name, for a writer that bypasses Python. Return `target`."""
    _keep(target, inside="*")
    return target


def _keep(target: object, inside: str | None = None) -> None:
    store = os.environ.get("KIT_REHEARSAL")
    if not (store and isinstance(target, str | os.PathLike) and (name := os.fsdecode(target))):
        return
    if "\0" in name or name.startswith(store + os.sep):
        return
    path = os.path.realpath(name)
    files = map(str, Path(path).glob(inside)) if inside and os.path.isdir(path) else [path]  # noqa: PTH112
    for file in files:
        if not _CACHES.intersection(Path(file).parts):
            _copy(file, Path(store))


def _copy(file: str, store: Path) -> None:
    record = store / f"{hashlib.sha256(os.fsencode(file)).hexdigest()}.path"
    if record.exists():
        return
    # `Path.is_file` would raise for a string that is too long to be a path.
    if os.path.isfile(file) and not _started(store) <= Path(file).stat().st_ctime <= time.time():  # noqa: PTH113
        shutil.copy2(file, partial := record.with_suffix(".partial"))
        partial.rename(record.with_suffix(".original"))
    record.write_bytes(os.fsencode(file))


def _started(store: Path) -> float:
    return (store / "started").stat().st_ctime


def begin(store: Path) -> None:
    """Mark the time. Files that change after it are the rehearsal's own."""
    (store / "started").touch()


def restore(store: Path) -> Iterator[Path]:
    """Put back the files that have changed, and yield their paths."""
    for original in store.glob("*.original"):
        path = _path_of(original)
        if path.exists() and _stamp(path) == _stamp(original):
            continue
        with atomic_path(path) as partial:
            shutil.copy2(original, partial)
        yield path


def created(store: Path) -> Iterator[Path]:
    """Yield the files that the program was seen to create."""
    for record in store.glob("*.path"):
        path = _path_of(record)
        is_new = os.path.isfile(path) and not record.with_suffix(".original").exists()  # noqa: PTH113
        if is_new:
            yield path


def _path_of(entry: Path) -> Path:
    return Path(os.fsdecode(entry.with_suffix(".path").read_bytes()))


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns
