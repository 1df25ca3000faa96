"""Distinguish the user's source lines from library code."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import sysconfig
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

_FOLDERS = (f"{Path(__file__).parent}{os.sep}", f"{sysconfig.get_path('stdlib')}{os.sep}")
# Matches installed packages, model code from the Hugging Face Hub, and code that a library has generated.
_LIBRARY = re.compile(r"[/\\]((site|dist)-packages|transformers_modules)[/\\]|__autograph_|^<(frozen|eval_)")


def is_kit(file: str) -> bool:
    return file.startswith(_FOLDERS[0])


@functools.cache
def is_library(file: str | None) -> bool:
    """Return whether a source file belongs to a library. `file` is None for a built-in module."""
    if file is None or file.startswith(_FOLDERS) or _LIBRARY.search(file):
        return True
    # After `pip install --target`, only the .dist-info folder next to a package shows that it is one.
    return any(any(folder.parent.glob(f"{folder.name}-*.dist-info")) for folder in Path(file).parents[:-1])


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called the kit, however deep in the kit the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@dataclass(frozen=True)
class Line:
    file: str
    number: int

    @classmethod
    def of_user(cls, frame: FrameType | None) -> Line:
        """Return the innermost line on the stack that is not in a library."""
        while frame and is_library(frame.f_code.co_filename):
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno) if frame else cls("", 0)

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        if not self.file:
            return "Inside a library"
        in_cell = re.search(r"ipykernel_\d+|<ipython-input", self.file)
        return f"{'cell' if in_cell else Path(self.file).name}, line {self.number}: {self.code}"
