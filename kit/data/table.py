"""Stream the rows of a CSV file, however it was encoded, separated and packed."""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from kit.errors import KitError

MAX_BYTES = 4 << 30
MAX_LINE = 1 << 22
HEADER_WITHIN = 100  # lines with text
TABLE_ENDINGS = tuple(f".{kind}{packed}" for kind in ("csv", "tsv", "txt") for packed in ("", ".gz", ".zip"))
_DELIMITERS = ",;\t| "


@dataclass(frozen=True)
class TableFile:
    """A file, or a member of a zip archive."""

    path: Path
    member: str | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(self.member or self.path.name).name.lower()

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else str(self.path)


@dataclass(frozen=True)
class Table:
    header: list[str]
    header_line: int
    delimiter: str
    rows: Iterator[tuple[int, list[str]]]  # each with its line number; blank ones are left out


def table_files(path: Path) -> list[TableFile]:
    """The file itself, or the tables in it if it is a zip archive."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return [TableFile(path)]
    with _naming(path), zipfile.ZipFile(path) as archive:
        files = [TableFile(path, name) for name in archive.namelist()]
    # macOS adds a hidden twin of each file.
    files = [file for file in files if file.name.endswith((".csv", ".tsv", ".txt")) and file.name[0] != "."]
    if not files:
        raise KitError(f"{path} holds no CSV file. If it is a spreadsheet, export it as CSV.")
    return [file for file in files if not file.name.endswith(".txt")] or files


@contextmanager
def open_table(file: TableFile, is_header: Callable[[list[str]], bool], expected: str) -> Iterator[Table]:
    """Skip to the first line that `is_header` accepts; `expected` describes it, should there be none."""
    with _naming(file), ExitStack() as stack:
        lines = _lines(_open_text(file, stack), file)
        with_text = ((number, line) for number, line in enumerate(lines, 1) if line.strip(",;\t\r\n "))
        for number, line in itertools.islice(with_text, HEADER_WITHIN):
            for delimiter in sorted(_DELIMITERS, key=lambda mark: (mark == " ", -line.count(mark))):
                header = _split_line(line, delimiter)
                if is_header(header):
                    yield Table(header, number, delimiter, _rows(lines, delimiter, number, file))
                    return
        raise KitError(f"{file} has no header row near its top. It should have {expected}.")


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:  # under the wrong delimiter a line is one enormous cell
        return []


def _rows(lines: Iterator[str], delimiter: str, skipped: int, file: TableFile) -> Iterator[Any]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = skipped + 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield number, row
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise KitError(
            f"{file}, row {number}: {error}. Look for a quotation mark that is not closed."
        ) from None


def _open_text(file: TableFile, stack: ExitStack) -> io.TextIOWrapper:
    stream: Any
    if file.member:
        archive = stack.enter_context(zipfile.ZipFile(file.path))
        _check_size(archive.getinfo(file.member).file_size, file)
        try:
            stream = stack.enter_context(archive.open(file.member))
        except RuntimeError as error:  # a password, or a compression that Python lacks
            raise KitError(f"{file} cannot be unpacked ({error}). Unpack it yourself.") from None
    else:
        _check_size(file.path.stat().st_size, file)
        stream = stack.enter_context(file.path.open("rb"))
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
    # JSON's rule goes by the byte-order mark, or else by where the first characters have zero bytes.
    encoding = json.detect_encoding(stream.peek(4)[:4])
    # Only a title can be in another encoding; in a number the replaced character is reported.
    return stack.enter_context(io.TextIOWrapper(stream, encoding, "replace", newline=""))


def _lines(text: io.TextIOWrapper, file: TableFile) -> Iterator[str]:
    size = 0
    while line := text.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise KitError(f"{file} has a line of over {MAX_LINE:,} characters, so it is no table of images.")
        size += len(line)
        _check_size(size, file)  # a gzip file does not tell its size beforehand
        # Files joined end to end carry a byte-order mark each, and DOS ended them with Ctrl-Z.
        yield line.strip("\ufeff\x1a")


def _check_size(size: int, file: TableFile) -> None:
    if size > MAX_BYTES:
        raise KitError(f"{file} is over the limit of {MAX_BYTES >> 30} GiB. Split it, or save it as .npz.")


@contextmanager
def _naming(file: object) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise KitError(f"{file} is truncated or damaged ({error}). Fetch it again.") from None
