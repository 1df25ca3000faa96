"""Cache decoded images in a memory-mapped file, and decode only the images that have changed.

The file contains the pixels of each image, then an index as JSON, then the length of that index in bytes.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from kit._atomic import PARTIAL_PREFIX, atomic_path
from kit.data.archives import in_units
from kit.data.images.decode import Decoded, Original, Shape, ShapeRequest, ShapesSeen
from kit.data.images.listing import ImageFile
from kit.data.images.workers import Decoder, decode_all
from kit.data.search import cache_folder
from kit.errors import KitError

# The version is part of the cache key, so a change to the decoding or the format starts a new cache.
_VERSION = 2
_LENGTH_BYTES = 8
_QUIET_SECONDS = 1.0


class Pixels(NamedTuple):
    array: np.ndarray  # This has a row for each readable file, in order.
    originals: dict[str, Original]  # These are the readable files, by name.
    broken: dict[str, str]  # This has the error for each other file.


class _Stored(NamedTuple):
    pixels: np.ndarray
    rows: dict[str, tuple[int, Original]]  # Maps each file's `_entry_key` to its row and what it held.


_NOTHING = _Stored(np.empty(0, np.uint8), {})


class _ShapeChanged(Exception):
    """An image's size or colour changed the shape of the dataset, so the cache must be written again."""


def load_pixels(files: list[ImageFile], request: ShapeRequest, source: Path) -> Pixels:
    key = json.dumps([_VERSION, str(source.resolve()), *astuple(request)])
    path = cache_folder() / "images" / hashlib.sha256(key.encode()).hexdigest()[:20] / "pixels"
    with _locked(path.parent):
        stored = _read(path)
        known = [file for file in files if _entry_key(file) in stored.rows]
        seen = ShapesSeen()
        for file in known:
            seen.add(stored.rows[_entry_key(file)][1], file.name)
        broken, has_new = _try_new(files, stored, request, seen)
        if not seen.sizes:
            name, fault = next(iter(broken.items()))
            raise KitError(f"None of the {len(files):,} images in {source} can be read. {name}: {fault}.")
        is_current = not has_new and list(map(_entry_key, known)) == list(stored.rows)
        while not is_current:
            with suppress(_ShapeChanged):
                _write(path, files, stored, request, seen, broken)
                stored, is_current = _read(path), True
    originals = {file.name: stored.rows[_entry_key(file)][1] for file in files if file.name not in broken}
    return Pixels(stored.pixels, originals, broken)


def _entry_key(file: ImageFile) -> str:
    return f"{file.size} {file.version} {file.name}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the cache, so that one process decodes the images while the others wait."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise KitError(
            f"The cache of decoded images cannot be created ({error}). Set XDG_CACHE_HOME to a writable "
            "folder."
        ) from None
    with lock:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
                for abandoned in folder.glob(f"{PARTIAL_PREFIX}*"):
                    abandoned.unlink()
        yield


def _read(path: Path) -> _Stored:
    """Open the cache. A missing or damaged cache is treated as empty."""
    try:
        with path.open("rb") as file:
            end = file.seek(-_LENGTH_BYTES, os.SEEK_END)
            length = int.from_bytes(file.read(), "little")
            start = file.seek(end - length)
            shape, index = json.loads(file.read(length))
        rows = {entry: (row, Original(*own)) for row, (entry, own) in enumerate(index)}
        if start != len(rows) * math.prod(shape):
            return _NOTHING
    except (OSError, ValueError, TypeError, OverflowError):
        return _NOTHING
    return _Stored(np.memmap(path, np.uint8, "r", shape=(len(rows), *shape)), rows)


def _try_new(
    files: list[ImageFile], stored: _Stored, request: ShapeRequest, seen: ShapesSeen
) -> tuple[dict[str, str], bool]:
    """Decode uncached files until one succeeds. Return the errors, and whether one succeeded.

    Errors are never cached, because they may be temporary.
    """
    broken: dict[str, str] = {}
    with Decoder() as decoder:
        for file in (file for file in files if _entry_key(file) not in stored.rows):
            (result,) = decoder.decode([file], (1, 1, 1), request)
            if isinstance(result, Decoded):
                seen.add(result.original, file.name)
                return broken, True
            broken[file.name] = result
    return broken, False


def _write(
    path: Path,
    files: list[ImageFile],
    stored: _Stored,
    request: ShapeRequest,
    seen: ShapesSeen,
    broken: dict[str, str],
) -> None:
    """Write the cache, and record the images' shapes in `seen` and their errors in `broken`."""
    shape = request.shape_for(seen)
    files = [file for file in files if file.name not in broken]
    _check_room(path.parent, len(files), shape)
    kept = stored.rows if stored.pixels.shape[1:] == shape else {}
    new = [file for file in files if _entry_key(file) not in kept]
    index = []
    with (
        atomic_path(path) as partial,
        partial.open("wb") as output,
        closing(decode_all(new, shape, request)) as results,
        # This is tqdm's text bar, for the reason given in `kit.data.datasets.catalogue`.
        tqdm(files, "Decoding", unit=" images", delay=_QUIET_SECONDS) as progress,
    ):
        for file in progress:
            found = kept.get(entry := _entry_key(file))
            result = Decoded(found[1], stored.pixels[found[0]].tobytes()) if found else next(results)
            if isinstance(result, str):
                broken[file.name] = result
                continue
            if request.shape_for(seen.add(result.original, file.name)) != shape:
                raise _ShapeChanged
            output.write(result.pixels)
            index.append((entry, result.original))
        length = output.write(json.dumps([shape, index]).encode())
        output.write(length.to_bytes(_LENGTH_BYTES, "little"))


def _check_room(folder: Path, rows: int, shape: Shape) -> None:
    if (size := rows * math.prod(shape)) > (free := shutil.disk_usage(folder).free):
        raise KitError(
            f"{rows:,} images of {shape[0]}×{shape[1]} need {in_units(size)} in {folder.parent}, which has "
            f"{in_units(free)} free. Give a smaller image_size, or set XDG_CACHE_HOME to a larger disk."
        )
