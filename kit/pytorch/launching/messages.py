"""Read and write the files that `launch` and its workers exchange in a private temporary folder."""

from __future__ import annotations

import importlib
import marshal
import mmap
import os
import sys
from collections import ChainMap
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, BinaryIO, ClassVar

import cloudpickle
import numpy as np
import torch
from torch.serialization import default_restore_location

from kit._atomic import atomic_path

SETTINGS, FUNCTION, RESULT = "settings", "function", "result"

_SMALL_BYTES = 1024
_PIECE_BYTES = 2**20
_ALIGNMENT = 64
_MAPPINGS = Path("/proc/self/maps")


class _Pickler(cloudpickle.Pickler):
    """A cloudpickle pickler that writes NumPy arrays to the separate file `arrays`, to be memory-mapped."""

    arrays: BinaryIO
    refers_to_files: bool
    # cloudpickle removes the file name from code objects, but a traceback needs it to show a cell's lines.
    # See `_code_reduce` in
    # https://github.com/cloudpipe/cloudpickle/blob/v3.1.3/cloudpickle/cloudpickle.py
    dispatch_table: ClassVar = ChainMap(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}, cloudpickle.Pickler.dispatch_table
    )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # cloudpickle includes every submodule whose name a function uses, such as `torch.classes` for a
        # variable called `classes`. It then fails on submodules that are not plain module objects:
        # https://github.com/cloudpipe/cloudpickle/issues/405
        loaded = reversed(sys.modules.copy().items())
        self._odd_modules = {id(module): name for name, module in loaded if type(module) is not ModuleType}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._odd_modules:
            return importlib.import_module, (self._odd_modules[id(value)],)
        if type(value) is torch.device and value.index is not None:
            return torch.device, (value.type,)  # Without an index, it is the reader's own device.
        if value is self.arrays:
            return _map, (value.name,)
        if (
            type(value) in (np.ndarray, np.memmap)
            and value.nbytes > _SMALL_BYTES
            and not value.dtype.hasobject
        ):
            if self.refers_to_files and (place := _place_on_disk(value)):
                return np.memmap, (place[0], value.dtype, "r", place[1], value.shape)
            return self._write_array(value)
        return super().reducer_override(value)

    def _write_array(self, array: np.ndarray) -> Any:
        self.arrays.write(bytes(-self.arrays.tell() % _ALIGNMENT))
        start, order = self.arrays.tell(), "F" if np.isfortran(array) else "C"
        # Write in pieces, because a non-contiguous array would otherwise be copied in full.
        flags: Any = ["external_loop", "buffered"]
        items = max(1, _PIECE_BYTES // array.itemsize)
        for piece in np.nditer(array.T if order == "F" else array, flags, order="C", buffersize=items):
            self.arrays.write(np.asarray(piece).tobytes())
        return np.ndarray, (array.shape, array.dtype, self.arrays, start, None, order)


def _place_on_disk(array: np.ndarray) -> tuple[str, int] | None:
    """Return the file and offset from which a read-only array is memory-mapped, or None.

    Such an array may be a dataset that is larger than the RAM, so the workers map the same file.
    """
    if array.flags.writeable or not array.flags.c_contiguous or not _MAPPINGS.exists():
        return None
    # Unlike `np.memmap.filename`, the kernel's list shows whether the file was replaced after it was mapped.
    for line in os.fsdecode(_MAPPINGS.read_bytes()).splitlines():
        span, access, offset, *_, path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= array.ctypes.data < end and access == "r--s" and Path(path).is_file():
            return path, int(offset, 16) + array.ctypes.data - start
    return None


def _map(path: str) -> mmap.mmap:
    with Path(path).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def traceback_file(folder: Path, rank: int) -> Path:
    return folder / f"traceback-{rank}"


def exception_file(folder: Path, rank: int) -> Path:
    return folder / f"exception-{rank}"


def write(path: Path, value: Any, *, refers_to_files: bool = False) -> None:
    """Pickle a value to `path`.

    With `refers_to_files`, read-only memory maps are stored as references to their files. Those files must
    then still exist when the value is read.
    """
    # cloudpickle can serialise functions and classes that were defined in cells, and torch's file format lets
    # the reader load tensors onto the CPU.
    with (
        atomic_path(path) as partial,
        partial.open("wb") as file,
        path.with_suffix(".arrays").open("wb") as arrays,
    ):
        pickler = type("Pickler", (_Pickler,), {"arrays": arrays, "refers_to_files": refers_to_files})
        torch.save(value, file, SimpleNamespace(Pickler=pickler, __name__="cloudpickle"), pickle_protocol=5)


def read(path: Path, device: str = "cpu") -> Any:
    """Load a value. Arrays and tensors are mapped copy-on-write, so all readers share one copy in memory.

    Tensors that were not on the writer's CPU are put on `device`.
    """

    def place(storage: Any, saved_on: str) -> Any:
        return default_restore_location(storage, "cpu" if saved_on == "cpu" else device)

    return torch.load(path, map_location=place, weights_only=False, mmap=True)
