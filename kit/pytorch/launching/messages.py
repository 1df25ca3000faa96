"""The files through which `launch` and its workers talk, in a private temporary folder."""

from __future__ import annotations

import marshal
from collections import ChainMap
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, ClassVar

import cloudpickle
import torch

from kit._atomic import atomic_path

SETTINGS, FUNCTION, RESULT = "settings", "function", "result"


class _Pickler(cloudpickle.Pickler):
    # cloudpickle drops the file names of code, without which a traceback cannot show a cell's lines.
    dispatch_table: ClassVar = ChainMap(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}, cloudpickle.Pickler.dispatch_table
    )


_PICKLE_MODULE = SimpleNamespace(Pickler=_Pickler, __name__="cloudpickle")


def traceback_file(folder: Path, rank: int) -> Path:
    return folder / f"traceback-{rank}"


def exception_file(folder: Path, rank: int) -> Path:
    return folder / f"exception-{rank}"


def returned_file(folder: Path, rank: int) -> Path:
    return folder / f"returned-{rank}"


def write(path: Path, value: Any) -> None:
    # cloudpickle carries what cells define, and torch's format lets the reader put tensors on the CPU.
    with atomic_path(path) as partial, partial.open("wb") as file:
        torch.save(value, file, pickle_module=_PICKLE_MODULE)


def read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False)
