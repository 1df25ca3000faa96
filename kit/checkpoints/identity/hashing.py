"""Hash arrays and files in full."""

from __future__ import annotations

import functools
import hashlib
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

_BLOCK_BYTES, _ROWS, _WIDTH = 2**20, 256, 1024
# Rounding moves a projection by about a tenth of this, and a change of one grey level by ten times as much.
ROUNDING = 2e-6
# Reading more than this at the start of every session would take minutes on Kaggle or Drive.
MOST_FILE_BYTES = 4 * 2**30


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def hash_array(
    array: Any, to_numpy: Callable[[Any], Any] = np.asarray, projects: bool = True
) -> tuple[str, list[float]]:
    """Return a digest of all the values, and for float32 or float64 a projection of each block.

    The array is read a block at a time, so it may be on a device or on disk, and is never copied whole.
    """
    shape = tuple(array.shape)
    features = max(1, shape[-1]) if len(shape) > 1 else 1
    blocks = max(1, min(shape[0], math.prod(shape) // max(_BLOCK_BYTES // 4, _ROWS * features)))
    whole, projections = hashlib.sha256(), []
    for number in range(blocks):
        rows = array[shape[0] * number // blocks : shape[0] * (number + 1) // blocks]
        block = np.ascontiguousarray(to_numpy(rows))
        whole.update(block.reshape(-1).view(np.uint8).data)
        if projects and block.dtype in (np.float32, np.float64) and block.size:
            projections.append(_project(block.reshape(-1, features)))
    whole.update(block.dtype.name.encode())
    return whole.hexdigest()[:16], projections


@functools.lru_cache(maxsize=16)
def _weights(count: int) -> np.ndarray:
    # NumPy guarantees that RandomState's output never changes.
    draws = np.random.RandomState(count).uniform(-0.5, 0.5, count)
    return (draws + 0.75 * np.sign(draws)).astype(np.float32)


@np.errstate(all="ignore")
def _project(rows: np.ndarray) -> float:
    """Reduce a table to one number that every value moves, but that rounding hardly does.

    Another processor or thread count normalises the same data with other last bits, which changes the digest.
    Each column is measured against its own size, so that large columns do not hide a change in small ones.
    """
    side_by_side = max(1, min(len(rows) // _ROWS, _WIDTH // rows.shape[1]))  # Narrow tables are slow.
    width, values = rows.shape[1] * side_by_side, rows.reshape(-1)
    table, rest = (
        values[: len(values) // width * width].reshape(-1, width),
        values[len(values) // width * width :],
    )
    sums, squares = _weights(len(table)) @ table, np.einsum("ij,ij->j", table, table)
    sums[: len(rest)] += rest
    squares[: len(rest)] += rest**2
    norms = np.sqrt(squares + (squares == 0), dtype=np.float64)
    return round(float((sums / norms + np.log(norms)) @ _weights(width)) / math.sqrt(width), 8)


def hash_files(paths: Sequence[str]) -> tuple[list[str], bool]:
    """Return "SIZE:DIGEST" for each file, and whether they were read. Above the limit it is only "SIZE:"."""
    stats = [os.stat(path) for path in paths]  # noqa: PTH116
    if sum(stat.st_size for stat in stats) > MOST_FILE_BYTES:
        return [f"{stat.st_size}:" for stat in stats], False
    keys = [
        (path, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino)
        for path, s in zip(paths, stats, strict=True)
    ]
    if len(keys) <= 64:
        return [_hash_file(*key) for key in keys], True
    # Network folders answer slowly, but answer many requests at once.
    with ThreadPoolExecutor(16) as threads:
        parts = threads.map(
            lambda start: [_hash_file(*key) for key in keys[start : start + 64]], range(0, len(keys), 64)
        )
        return [entry for part in parts for entry in part], True


@functools.cache
def _hash_file(path: str, size: int, *version: int) -> str:
    try:
        with Path(path).open("rb") as file:
            return f"{size}:{hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"
    except PermissionError:  # Then training cannot read it either.
        return f"{size}:"
