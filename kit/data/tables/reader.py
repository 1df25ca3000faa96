"""Stream the rows of a CSV file, whatever its encoding, separator and compression."""

from __future__ import annotations

import copy
import csv
import gzip
import io
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from kit.data.archives import check_expansion, check_stream, reporting_damage
from kit.errors import KitError

MAX_BYTES = 4 << 30
MAX_LINE = 1 << 22
MAX_BLANK_LINES = 1 << 21  # This is twice the number of rows in a spreadsheet.
ANY_RATIO_BYTES = 128 << 20
HEADER_WITHIN = 100  # The header must be among this many non-blank lines.
TABLE_ENDINGS = tuple(f".{kind}{packed}" for kind in ("csv", "tsv", "txt") for packed in ("", ".gz", ".zip"))
_UNDECODED = re.compile("[\udc80-\udcff]")
_BLANK = ",;\t\r\n "
_DELIMITERS = ",;\t| "


class NoHeader(KitError):
    """The file is not the kind of table that was looked for."""


@dataclass(frozen=True)
class TableFile:
    """A file, or a member of a zip archive."""

    path: Path
    member: str | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(self.member or self.path.name).name.lower()

    @property
    def is_sample(self) -> bool:
        """Whether this is a sample submission. A file named only submission.csv is the user's output."""
        return "sample" in self.name and "sub" in self.name and not self.name.startswith(".")

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else str(self.path)


@dataclass(frozen=True)
class Table:
    header: list[str]
    header_line: int
    delimiter: str
    rows: Iterator[tuple[int, list[str]]]  # Each non-blank row, with its line number.
    above: list[tuple[int, list[str]]]  # The non-blank lines before the header.


def table_files(path: Path) -> list[TableFile]:
    """The file itself, or the tables in it if it is a zip archive."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return [TableFile(path)]
    with reporting_damage(path), zipfile.ZipFile(path) as archive:
        files = [TableFile(path, name) for name in archive.namelist()]
    # macOS adds a hidden metadata file for each file in an archive.
    files = [file for file in files if file.name.endswith((".csv", ".tsv", ".txt")) and file.name[0] != "."]
    if not files:
        raise NoHeader(f"{path} holds no CSV file. If it is a spreadsheet, export it as CSV.")
    return [file for file in files if not file.name.endswith(".txt")] or files


@contextmanager
def open_table(
    file: TableFile, is_header: Callable[[list[str]], bool], expected: str, has_text: bool = False
) -> Iterator[Table]:
    """Open a table whose header is the first line that `is_header` accepts.

    `expected` describes that header in the error if there is none. Pass `has_text=True` if the cells contain
    text and not only numbers. Their spaces are then kept, and a guessed encoding gives a warning.
    """
    guessed: list[str] = []
    above: list[tuple[int, str]] = []
    with reporting_damage(file), ExitStack() as stack:
        lines = _lines(_open_text(file, stack), file, guessed)
        with_text = ((number, line) for number, line in enumerate(lines, 1) if line.strip(_BLANK))
        for number, line in itertools.islice(with_text, HEADER_WITHIN):
            for delimiter in sorted(_DELIMITERS, key=lambda mark: (mark == " ", -line.count(mark))):
                # Text can contain spaces, so a space counts as a separator only in a .txt file.
                if has_text and delimiter == " " and ".txt" not in file.name:
                    continue
                header = _split_line(line, delimiter)
                if is_header(header):
                    is_padded = not has_text or delimiter == " " or f"{delimiter} " in line
                    rows = _rows(lines, delimiter, is_padded, number, file)
                    if has_text:  # A quoted cell may continue on the next line.
                        rows = _rows(itertools.chain([line], lines), delimiter, is_padded, number - 1, file)
                        header = [cell.strip() for cell in next(rows)[1]]
                    before = [(at, _split_line(text, delimiter)) for at, text in above]
                    yield Table(header, number, delimiter, rows, before)
                    if has_text and guessed:
                        warnings.warn(
                            f"{file} is not UTF-8, and was read as Windows-1252: {guessed[0][:60]!r}. "
                            "If that looks wrong, save it as UTF-8.",
                            stacklevel=5,
                        )
                    return
            above.append((number, line))
            guessed.clear()  # The encoding of a caption above the header does not matter.
        raise NoHeader(f"{file} has no header row near its top. It should have {expected}.")


@contextmanager
def open_lines(file: TableFile) -> Iterator[Iterator[str]]:
    """Yield the lines of a text file, with the same encodings and compression as `open_table` accepts."""
    with reporting_damage(file), ExitStack() as stack:
        yield _lines(_open_text(file, stack), file, [])


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:  # With the wrong separator, a line can be one cell that exceeds the size limit.
        return []


def _rows(
    lines: Iterator[str], delimiter: str, is_padded: bool, skipped: int, file: TableFile
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded)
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
        member = archive.getinfo(file.member)
        packed = member.compress_size
        _check_size(member.file_size, file)
        check_expansion(packed, member.file_size, file, ANY_RATIO_BYTES)
        try:
            stream = stack.enter_context(_open_member(archive, member))
        except RuntimeError as error:  # The member is encrypted, or Python lacks its compression method.
            raise KitError(f"{file} cannot be unpacked ({error}). Unpack it yourself.") from None
    else:
        _check_size(packed := file.path.stat().st_size, file)
        stream = stack.enter_context(file.path.open("rb"))
    if stream.peek(2).startswith(b"\x1f\x8b"):
        check_stream(stream, packed, file, ANY_RATIO_BYTES)
        stream.seek(0)
        stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
    # json.detect_encoding looks at the byte-order mark, or else at the zero bytes of the first characters.
    encoding = json.detect_encoding(stream.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    return stack.enter_context(io.TextIOWrapper(stream, encoding, errors, newline=""))


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(member)
    # zipfile decompresses bzip2 without a limit, which can take gigabytes, so check the compressed bytes
    # first. See https://github.com/python/cpython/issues/156002
    packed = copy.copy(member)
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
    del packed.CRC
    with archive.open(packed) as stream:
        check_stream(stream, member.compress_size, archive.filename, ANY_RATIO_BYTES)
    return archive.open(member)


def _lines(text: io.TextIOWrapper, file: TableFile, guessed: list[str]) -> Iterator[str]:
    """Yield the lines of a file, within the size limits.

    A line that is not UTF-8 is read as Windows-1252, which spreadsheets use. The first such line is stored in
    `guessed`.
    """
    size = blank = 0
    while line := text.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise KitError(
                f"{file} has a line of over {MAX_LINE:,} characters. Put each example on a line of its own."
            )
        size += len(line)
        _check_size(size, file)  # The unpacked size of a gzip file is not known in advance.
        if not line.strip(_BLANK):
            blank += 1
        if blank > MAX_BLANK_LINES:
            raise KitError(f"{file} is over the limit of {MAX_BLANK_LINES:,} blank lines. Remove them.")
        if not line.isascii() and _UNDECODED.search(line):
            line = line.encode(errors="surrogateescape").decode("cp1252", "replace")
            guessed[:] = guessed or [line.strip()]
        # Concatenated files each start with a byte-order mark, and DOS files end with Ctrl-Z.
        yield line.strip("\ufeff\x1a")


def _check_size(size: int, file: TableFile) -> None:
    if size > MAX_BYTES:
        raise KitError(f"{file} is over the limit of {MAX_BYTES >> 30} GiB. Split it, or save it as .npz.")
