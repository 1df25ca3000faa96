"""Open compressed files safely. Each limit on their size is checked before the memory is allocated."""

from __future__ import annotations

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kit.errors import KitError

# Real images compress by a factor of 2 to 60, and a file of zeros by a factor of 1,000.
MAX_RATIO = 250
ANY_RATIO_BYTES = 512 << 20
_PIECE_BYTES = 1 << 20
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def in_units(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def check_expansion(packed: int, unpacked: int, what: object, any_ratio: int = ANY_RATIO_BYTES) -> None:
    if unpacked > (limit := max(any_ratio, MAX_RATIO * packed)):
        raise KitError(
            f"{what} unpacks to more than {in_units(limit)}, the limit for a file of {packed:,} bytes. If "
            "the data really is that large, unpack it yourself or save it without compression."
        )


def check_stream(stream: Any, packed: int, what: object, any_ratio: int = ANY_RATIO_BYTES) -> int:
    """Check and return the unpacked size of a gzip, bzip2 or xz stream.

    The whole stream is read, because these formats have no reliable size in their header.
    """
    start, size = stream.peek(8), packed
    for magic, opener in _OPENERS.items():
        if start.startswith(magic):
            with opener(stream) as unpacked:
                while unpacked.read(_PIECE_BYTES):
                    check_expansion(packed, size := unpacked.tell(), what, any_ratio)
    return size


def check_method(member: zipfile.ZipInfo, what: object) -> None:
    """Refuse a zip member that is compressed with any method but deflate.

    For other methods, zipfile decompresses without a limit, whatever size the archive states. See
    https://github.com/python/cpython/issues/156002
    """
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise KitError(f"{what} is not packed by zip's usual method, deflate. Unpack it yourself.")


def check_memory(size: int, what: object) -> None:
    import psutil

    if size > (total := psutil.virtual_memory().total):
        raise KitError(
            f"{what} needs {in_units(size)}, over the limit of this machine's {in_units(total)} of memory. "
            "Save the images as files in folders, which the kit reads from disk as needed."
        )


@contextmanager
def reporting_damage(file: object) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise KitError(f"{file} is truncated or damaged ({error}). Fetch it again.") from None


def read_arrays(path: Path, if_damaged: str = "Fetch or save it again.") -> dict[str, np.ndarray]:
    """Read every array in an .npz file. Pickled objects are refused, since loading them would run code."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            members = archive.zip.infolist() if archive.zip else []
            check_expansion(path.stat().st_size, size := sum(member.file_size for member in members), path)
            check_memory(size, path)
            for member in members:
                check_method(member, path)
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError) as error:
        raise KitError(
            f"{path} is truncated, damaged or not an .npz file of plain arrays ({error}). {if_damaged}"
        ) from None
    except MemoryError as error:  # This also happens if a damaged header gives an enormous shape.
        raise KitError(f"{path} is too large for the memory that is free, or damaged ({error}).") from None
