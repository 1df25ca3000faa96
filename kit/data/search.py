"""Where a data set may lie on this machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from kit.data.catalogue import squeeze

KAGGLE_INPUT = Path("/kaggle/input")
_DEPTH_INSIDE = 2  # enough for torchvision's MNIST/raw inside an attached data set


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kit"


def own_folder() -> Path | None:
    """The folder that KIT_DATA names."""
    value = os.environ.get("KIT_DATA")
    return Path(value).expanduser() if value else None


def candidates(name: str) -> Iterator[Path]:
    """Files and folders that may hold `name`: under KIT_DATA first, then among Kaggle's attachments.

    Only entries whose names mention it are entered, since an attachment can hold millions of files.
    """
    entries = []
    if own := own_folder():
        entries += _children(own)
    attached = _children(KAGGLE_INPUT) + _children(KAGGLE_INPUT / "competitions")
    attached += [slug for owner in _children(KAGGLE_INPUT / "datasets") for slug in _children(owner)]

    def mentioning(paths: list[Path]) -> Iterator[Path]:
        matches = [path for path in paths if squeeze(name) in squeeze(path.name)]
        for match in sorted(matches, key=lambda path: len(path.name)):
            yield from _walk(match, _DEPTH_INSIDE)

    yield from mentioning(entries)
    if own and own.is_dir():
        yield own
    yield from mentioning(attached)


def _walk(path: Path, depth: int) -> Iterator[Path]:
    yield path
    if depth:
        for child in _children(path):
            yield from _walk(child, depth - 1)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []
