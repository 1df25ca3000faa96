"""Read the formats that store a dataset as arrays: IDX (MNIST), CIFAR-10's pickled batches, and .npz."""

from __future__ import annotations

import codecs
import gzip
import io
import lzma
import math
import pickle
import re
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from kit.data.archives import (
    check_expansion,
    check_memory,
    check_stream,
    read_arrays,
    reporting_damage,
)
from kit.data.arrays import ImageData, Split, as_images, from_splits, labelled, unlabelled
from kit.errors import KitError

# Copies of MNIST differ in their separators (train-images.idx3-ubyte), and EMNIST adds a prefix.
_IDX_NAME = re.compile(
    r"(?:[\w-]+[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.]ubyte(?:\.gz)?", re.I
)
_UNSIGNED_BYTES = b"\0\0\x08"

CIFAR_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """Map ("train" or "test", "images" or "labels") to the files in `folder`."""
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _IDX_NAME.fullmatch(path.name)) is None:
            continue
        # Some archive tools put each file in a folder with the same name as the file.
        file = path / path.name if path.is_dir() else path
        if not file.is_file():
            continue
        split, kind = match[1].lower().replace("t10k", "test"), match[2].lower()
        first = found.setdefault((split, kind), file)
        if not first.name.lower().startswith(path.name[: match.start(1)].lower()):
            raise KitError(
                f"{first} and {file} belong to different datasets. Put each dataset in its own folder."
            )
    return found


def read_idx_folder(folder: Path) -> ImageData:
    files = idx_files(folder)
    return from_splits(
        _read_idx_split(folder, files, "train"), _read_idx_split(folder, files, "test"), str(folder)
    )


def _read_idx_split(folder: Path, files: dict[tuple[str, str], Path], split: str) -> Split | None:
    images, labels = files.get((split, "images")), files.get((split, "labels"))
    if images is None and labels is None:
        return None
    if images is None or labels is None:
        stem = "train" if split == "train" else "t10k"
        missing = f"{stem}-images-idx3-ubyte" if images is None else f"{stem}-labels-idx1-ubyte"
        raise KitError(f"{folder} lacks {missing} (or {missing}.gz). Copy it there.")
    return labelled(_read_idx(images), str(images), _read_idx(labels), str(labels))


def _read_idx(path: Path) -> np.ndarray:
    check_memory(size := path.stat().st_size, path)
    with reporting_damage(path), path.open("rb") as file:
        # The content decides, because some browsers decompress a download but keep its .gz extension.
        is_packed = file.peek(2).startswith(b"\x1f\x8b")
        if is_packed:
            check_memory(check_stream(file, size, path), path)
            file.seek(0)
        content = gzip.decompress(file.read()) if is_packed else file.read()
    if len(content) < 4 or not content.startswith(_UNSIGNED_BYTES) or content[3] not in (1, 2, 3, 4):
        raise KitError(f"{path} is not an IDX file of bytes: it begins {content[:16]!r}. Fetch it again.")
    start = 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    if len(content) != (expected := start + math.prod(shape)):
        raise KitError(
            f"{path} is truncated or damaged: it has {len(content):,} bytes, but its header specifies "
            f"{expected:,}. Fetch it again."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


class _Placeholder:
    """Replaces a NumPy class during unpickling. It only stores its arguments and state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _BatchUnpickler(pickle.Unpickler):
    """Reads a CIFAR-10 batch without running any code that it refers to."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Placeholder
        if (module, name) == ("_codecs", "encode"):  # Python 3 pickles bytes this way in protocol 2.
            return lambda text, _: codecs.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which a CIFAR-10 batch does not need")


def read_cifar(path: Path) -> ImageData:
    if path.is_dir():
        contents = {name: (path / name).read_bytes() for name in CIFAR_BATCHES if (path / name).is_file()}
    else:
        contents = _read_cifar_archive(path)
    if missing := [name for name in CIFAR_BATCHES if name not in contents]:
        advice = (
            "Fetch it again."
            if len(missing) < len(CIFAR_BATCHES)
            else "If it holds other data, unpack it first."
        )
        raise KitError(f"{path} lacks CIFAR-10's {', '.join(missing)}. {advice}")
    *training, test = (_read_cifar_batch(contents.pop(name), f"{name} in {path}") for name in CIFAR_BATCHES)
    images, labels = zip(*training, strict=True)
    return from_splits((np.concatenate(images), np.concatenate(labels)), test, str(path))


def _read_cifar_archive(path: Path) -> dict[str, bytes]:
    contents = {}
    try:
        with path.open("rb") as packed:
            check_stream(packed, size := path.stat().st_size, path)
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in CIFAR_BATCHES and member.isfile() and (file := archive.extractfile(member)):
                    # A sparse member can be much larger than its archive.
                    check_expansion(size, member.size, path)
                    contents[name] = file.read()
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError):
        raise KitError(f"{path} is truncated or not a tar archive. Fetch it again.") from None
    return contents


def _read_cifar_batch(content: bytes, where: str) -> Split:
    try:
        stored = _BatchUnpickler(io.BytesIO(content), encoding="bytes").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in stored.items()}
        *_, is_column_major, pixels = batch["data"].state
        if is_column_major:
            raise ValueError("its pixels are stored by column")
        images = np.frombuffer(pixels, np.uint8).reshape(-1, 3, 32, 32)
        labels = np.array(batch["labels"])
    except Exception as error:  # A damaged pickle can raise almost any exception.
        raise KitError(f"{where} is truncated or not a CIFAR-10 batch ({error}). Fetch it again.") from None
    return labelled(images, where, labels, where)


def read_npz(path: Path, target: str = "class") -> ImageData:
    arrays = {name.lower(): array for name, array in read_arrays(path).items()}
    if "x_train" not in arrays or (
        "y_train" not in arrays and not all(name.startswith("x_") for name in arrays)
    ):
        raise KitError(
            f"{path} holds {', '.join(arrays) or 'nothing'}. Save it with arrays named x_train and y_train, "
            "and optionally x_val, y_val, x_test and y_test."
        )

    def split(x: str, y: str) -> Split | None:
        if x not in arrays:
            return None
        if y not in arrays:
            return unlabelled(as_images(arrays[x], f"{x} in {path}"))
        return labelled(arrays[x], f"{x} in {path}", arrays[y], f"{y} in {path}", target)

    train, test = split("x_train", "y_train"), split("x_test", "y_test")
    return from_splits(train, test, str(path), split("x_val", "y_val") or split("x_valid", "y_valid"), target)
