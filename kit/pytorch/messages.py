"""The files through which `launch` and its workers talk, in a private temporary folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import cloudpickle
import torch

from kit._atomic import atomic_path

SETTINGS, FUNCTION, RESULT = "settings", "function", "result"


def traceback_file(folder: Path, rank: int) -> Path:
    return folder / f"traceback-{rank}"


def exception_file(folder: Path, rank: int) -> Path:
    return folder / f"exception-{rank}"


def write(path: Path, value: Any) -> None:
    # cloudpickle carries what cells define, and torch's format lets the reader put tensors on the CPU.
    with atomic_path(path) as partial, partial.open("wb") as file:
        torch.save(value, file, pickle_module=cloudpickle)


def read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False)
