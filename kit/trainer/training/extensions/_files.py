"""Files in a trainer's output folder."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kit._atomic import PARTIAL_PREFIX

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop

BORROWED_ENDING = ".partial"
_PARTIAL = re.compile(re.escape(PARTIAL_PREFIX) + r"[0-9a-f]+-(.+)")


def output_path(trainer: Loop, filename: str = "") -> Path:
    return Path(trainer.out).expanduser() / filename


def remove_partial_files(folder: Path, is_mine: Callable[[str], bool]) -> None:
    """Remove what a killed run was writing, given a test of the name that it would have got."""
    for path in folder.glob(f"{PARTIAL_PREFIX}*"):
        if (match := _PARTIAL.fullmatch(path.name)) and is_mine(match[1].removesuffix(BORROWED_ENDING)):
            with suppress(OSError):
                path.unlink()
