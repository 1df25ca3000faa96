"""List the images and tables in a folder or a zip archive, as one tree of names."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kit.data.archives import reporting_damage
from kit.data.names import IMAGE_ENDINGS, to_nfc
from kit.data.tables.reader import TABLE_ENDINGS, TableFile

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8", b"BM")
_IGNORED = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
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


def list_files(path: Path) -> Listing:
    listing = Listing()
    if path.is_dir():
        _add_folder(listing, str(path), "", frozenset())
    else:
        _add_archive(listing, path, "")
    # An archive can contain the same name twice. The later entry is used.
    listing.images = sorted({file.name: file for file in listing.images}.values())
    listing.tables = dict(sorted(listing.tables.items()))
    return listing


def _is_ignored(name: str) -> bool:
    return (name.startswith(".") and name != ".") or name in _IGNORED


def _add_folder(listing: Listing, folder: str, prefix: str, above: frozenset[str]) -> None:
    if (real := os.path.realpath(folder)) in above:  # A symbolic link leads back to a parent folder.
        return
    entries = {entry.name: entry for entry in os.scandir(folder) if not _is_ignored(entry.name)}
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
        if parts[-1] and not any(_is_ignored(part) for part in parts if part != ".."):
            yield "/".join(part for part in parts if part not in ("", ".", "..")), member
