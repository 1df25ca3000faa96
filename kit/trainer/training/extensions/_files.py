"""Files in a trainer's output folder."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop


def output_path(trainer: Loop, filename: str = "") -> Path:
    return Path(trainer.out).expanduser() / filename
