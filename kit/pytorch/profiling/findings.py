"""What a profile found, and how it reads."""

from __future__ import annotations

import linecache
import os
import re
import site
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch

import kit
from kit.pytorch.losses import WEIGHT_CURE

_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (
        Path(kit.__file__).parent,
        Path(torch.__file__).parent,
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)

CURES = {
    "weight": WEIGHT_CURE,
    "compile": "Give every step the same shapes: pad sequences with kit.pytorch.pad_to_bucket, "
    "resize images, mask instead of selecting, and keep changing numbers out of indices and branches.",
    "wait": "Keep the value on the device: add up loss.detach() and read the total once an epoch, and use "
    "torch.where instead of `if`.",
    "fallback": "XLA lacks this operation, so the data goes to the CPU and back. Use one whose output shape "
    "does not depend on the values, such as a mask with torch.where, or do it in the data loader.",
    "data": "Hold the data in arrays and use acc.batches, or give the DataLoader num_workers=2 or more and "
    "persistent_workers=True.",
}


def is_library(file: str | None) -> bool:
    """A module that is built in has no file."""
    return file is None or file.startswith((*_LIBRARIES, "<frozen"))


@dataclass(frozen=True)
class Line:
    file: str
    number: int

    @classmethod
    def of_user(cls, frame: FrameType | None) -> Line:
        """The innermost line on the stack that is not a library's."""
        while frame and frame.f_back and is_library(frame.f_code.co_filename):
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno) if frame else cls("unknown", 0)

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        in_cell = re.search(r"ipykernel_\d+|<ipython-input", self.file)
        return f"{'cell' if in_cell else Path(self.file).name}, line {self.number}: {self.code}"


@dataclass(frozen=True)
class Finding:
    kind: str
    line: Line
    detail: str

    @property
    def cure(self) -> str:
        return CURES[self.kind]

    def __str__(self) -> str:
        return f"{self.line}\n    {self.detail}\n    Cure: {self.cure}"
