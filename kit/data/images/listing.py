"""List the images and tables in a folder or a zip archive, as one tree of names."""

from __future__ import annotations

import itertools
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kit.data.archives import reporting_damage
from kit.data.names import IMAGE_ENDINGS, split_named, to_nfc
from kit.data.tables.reader import TABLE_ENDINGS, TableFile
from kit.errors import KitError

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8", b"BM")
_LITTER = re.compile(
    r"\._.*|\.(ipynb_checkpoints|git|cache|venv|thumbnails|Trash.*)|__MACOSX|__pycache__|@eaDir|\$RECYCLE.BIN"
)
_HIDDEN = re.compile(r"(^|/)\.\D")  # A name such as ".22 rifle" is not meant to be hidden.
_HAS_UTF8_NAME = 0x800


class ImageFile(NamedTuple):
    name: str  # The path inside the dataset, with forward slashes.
    path: str
    member: str | None  # The name inside the archive, if `path` is a zip archive.
    size: int
    version: str  # This changes whenever the content changes.

    @property
    def folders(self) -> list[str]:
        return self.name.split("/")[:-1]


@dataclass
class Listing:
    images: list[ImageFile] = field(default_factory=list)
    tables: dict[str, TableFile] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def list_files(path: Path, encoding: str | None) -> Listing:
    listing = Listing()
    if path.is_dir():
        _add_folder(listing, str(path), "", frozenset())
    else:
        _add_archive(listing, path, "")
    # An archive can contain the same name twice. The later entry is used.
    files = {file.name: file for file in listing.images}
    for name in [name for name in files if _HIDDEN.search(name)]:
        listing.skipped[files.pop(name).name] = "it is hidden, since its name or folder starts with a dot"
    copies = _copies(files)
    listing.images = sorted(file for name, file in files.items() if not name.startswith(copies))
    listing.tables = {
        name: replace(file, encoding=encoding)
        for name, file in sorted(listing.tables.items())
        if not name.startswith(copies) and not _HIDDEN.search(name)
    }
    return listing


def _copies(files: dict[str, ImageFile]) -> tuple[str, ...]:
    """Return the archives that were unpacked in place, and folders that repeat those beside them."""
    repeated: dict[str, set[str]] = {}
    for name, file in files.items():
        parts = name.split("/")
        for start, end in itertools.combinations(range(len(parts)), 2):
            twin = files.get("/".join(parts[:start] + parts[end:]))
            if twin is None or twin.size != file.size:
                continue
            # Users do copy loose images into class folders, and class folders into splits.
            is_sorted = end == len(parts) - 1 or split_named(parts[end - 1])
            if (not is_sorted or (file.member and not twin.member)) and _crc(twin) == _crc(file):
                repeated.setdefault("/".join(parts[:end]) + "/", set()).add(name)
    sizes = Counter(name[: at.end()] for name in (files if repeated else ()) for at in re.finditer("/", name))
    for folder, names in repeated.items():
        if len(names) < sizes[folder]:
            raise KitError(
                f"{len(names):,} of the {sizes[folder]:,} images in {folder[:-1]} are also beside it, such "
                f"as {min(names)}. Remove either copy, or load that folder or archive by itself."
            )
    return tuple(repeated)


def _crc(file: ImageFile) -> str:
    return file.version if file.member else str(zlib.crc32(Path(file.path).read_bytes()))


def _add_folder(listing: Listing, folder: str, prefix: str, above: frozenset[str]) -> None:
    if (real := os.path.realpath(folder)) in above:  # A symbolic link leads back to a parent folder.
        return
    entries = {entry.name: entry for entry in os.scandir(folder) if not _LITTER.fullmatch(entry.name)}
    for own_name, entry in entries.items():
        name, lower = prefix + to_nfc(own_name), own_name.lower()
        try:
            if entry.is_dir():
                _add_folder(listing, entry.path, f"{name}/", above | {real})
            elif lower.endswith(IMAGE_ENDINGS) or ("." not in lower and _begins_as_image(entry)):
                stat = entry.stat()
                # Copying or renaming a file can preserve its mtime, but always updates its ctime.
                version = f"{stat.st_mtime_ns} {stat.st_ctime_ns}"
                listing.images.append(ImageFile(name, entry.path, None, stat.st_size, version))
            elif lower.endswith(".zip"):
                # Skip an archive such as Kaggle's train.zip if it has been unpacked next to itself.
                if own_name[:-4] not in entries:
                    _add_archive(listing, Path(entry.path), f"{name[:-4]}/")
            elif lower.endswith(TABLE_ENDINGS):
                listing.tables[name] = TableFile(Path(entry.path))
        except OSError as error:
            listing.skipped[name] = error.strerror or str(error)


def _begins_as_image(entry: os.DirEntry[str]) -> bool:
    if not entry.is_file():
        return False
    with Path(entry.path).open("rb") as file:
        return file.read(4).startswith(_SIGNATURES)


def _add_archive(listing: Listing, path: Path, prefix: str) -> None:
    for name, member in _members(path):
        lower = name.rpartition("/")[2].lower()
        if lower.endswith(IMAGE_ENDINGS):
            file = ImageFile(prefix + name, str(path), member.filename, member.file_size, str(member.CRC))
            listing.images.append(file)
        elif lower.endswith(".zip"):
            listing.skipped[prefix + name] = "it is an archive in an archive; unpack the outer one"
        elif lower.endswith(TABLE_ENDINGS):
            listing.tables[prefix + name] = TableFile(path, member.filename)


def _members(path: Path) -> Iterator[tuple[str, zipfile.ZipInfo]]:
    with reporting_damage(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    for member in members:
        name = member.filename
        if not member.flag_bits & _HAS_UTF8_NAME:
            # macOS writes UTF-8 names without setting the UTF-8 flag, so zipfile decodes them as cp437. See
            # https://github.com/jupyterlab-contrib/jupyter-archive/pull/75
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        parts = to_nfc(name).replace("\\", "/").split("/")
        if parts[-1] and not any(map(_LITTER.fullmatch, parts)):
            yield "/".join(part for part in parts if part not in ("", ".", "..")), member
