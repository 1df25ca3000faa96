"""Stream the rows of a CSV file, whatever its separator and compression."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import itertools
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from kit.data.archives import check_expansion, check_method, check_stream, reporting_damage
from kit.data.names import listed
from kit.errors import KitError

MAX_BYTES = 4 << 30
MAX_LINE = 1 << 22
MAX_BLANK_LINES = 1 << 21  # This is twice the number of rows in a spreadsheet.
ANY_RATIO_BYTES = 128 << 20
HEADER_WITHIN = 100  # The header must be among this many non-blank lines.
TABLE_ENDINGS = tuple(f".{kind}{packed}" for kind in ("csv", "tsv", "txt") for packed in ("", ".gz", ".zip"))
_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8",
}
_STRAY = re.compile(r'"(?!(?:[^"]|"")*"$)')  # A cell that starts with a quote, but is not a quoted cell.
_BLANK = ",;\t\r\n "
_DELIMITERS = ",;\t| "

Rows = list[tuple[int, list[str]]]  # Each non-blank row, with its line number.


class NoHeader(KitError):
    """The file is not the kind of table that was looked for."""


@dataclass(frozen=True)
class TableFile:
    """A file, or a member of a zip archive."""

    path: Path
    member: str | None = None
    encoding: str | None = None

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
    rows: Iterator[tuple[int, list[str]]]
    above: Rows  # The non-blank lines before the header.


def table_files(path: Path, encoding: str | None = None) -> list[TableFile]:
    """The file itself, or the tables in it if it is a zip archive."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return [TableFile(path, None, encoding)]
    with reporting_damage(path), zipfile.ZipFile(path) as archive:
        files = [TableFile(path, name, encoding) for name in archive.namelist()]
    # macOS adds a hidden metadata file for each file in an archive.
    files = [file for file in files if file.name.endswith((".csv", ".tsv", ".txt")) and file.name[0] != "."]
    if not files:
        raise NoHeader(f"{path} holds no CSV file. If it is a spreadsheet, export it as CSV.")
    return [file for file in files if not file.name.endswith(".txt")] or files


@contextmanager
def open_table(
    file: TableFile, is_header: Callable[[list[str]], bool], expected: str, has_text: bool = True
) -> Iterator[Table]:
    """Open a table whose header is the first line that `is_header` accepts.

    `expected` describes that header in the error if there is none. If the cells hold only numbers, pass
    `has_text=False`, and spaces may then separate them.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    delimiters = _DELIMITERS if ".txt" in file.name or not has_text else _DELIMITERS.rstrip(" ")
    above: list[tuple[int, str]] = []
    with open_lines(file) as lines:
        with_text = ((number, line) for number, line in enumerate(lines, 1) if line.strip(_BLANK))
        for number, line in itertools.islice(with_text, HEADER_WITHIN):
            for delimiter in sorted(delimiters, key=lambda mark: (mark == " ", -line.count(mark))):
                if is_header(_split_line(line, delimiter)):
                    is_padded = not has_text or delimiter == " " or f"{delimiter} " in line
                    is_literal = has_text and delimiter == "\t" and _has_no_quoting(file, number, line)
                    quoting: Any = csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL
                    options = {"delimiter": delimiter, "skipinitialspace": is_padded, "quoting": quoting}
                    rows = _rows(itertools.chain([line], lines), number, file, options)
                    before = [(at, _split_line(text, delimiter)) for at, text in above]
                    yield Table([cell.strip() for cell in next(rows)[1]], number, delimiter, rows, before)
                    return
            above.append((number, line))
    # The titles are the first line that has as many cells as most lines have. A caption has fewer.
    delimiter = max(_DELIMITERS.rstrip(" "), key=lambda mark: sum(mark in line for _, line in above))
    split = [_split_line(line, delimiter) for _, line in above]
    titles = max(
        split, key=lambda row: (len(row) > 1, sum(len(each) == len(row) for each in split)), default=[]
    )
    found = f"has the columns {listed(titles)}" if titles else "is empty"
    raise NoHeader(f"{file} {found}. It should have {expected}.")


@contextmanager
def open_lines(file: TableFile) -> Iterator[Iterator[str]]:
    """Yield the lines of a text file, which may be compressed."""
    with reporting_damage(file), ExitStack() as stack:
        try:
            yield _lines(_open_text(file, stack), file)
        except UnicodeError as error:
            raise KitError(
                f"{file} is not {file.encoding or 'UTF-8'} text ({error}). Save it as UTF-8, or name its "
                'encoding, such as encoding="cp1252" for Western European Windows or "cp932" for Japanese.'
            ) from None


def fitted(
    rows: Iterable[tuple[int, list[str]]], header: list[str], file: TableFile
) -> Iterator[tuple[int, list[str]]]:
    """Give each row as many cells as the header. Leave out copies of the header, which joined files have."""
    width = len(header)
    for number, row in rows:
        if any(map(str.strip, row[width:])):
            raise KitError(
                f"{file}, row {number}: {len(row)} cells under a header of {width}. Remove the extra cells, "
                "or put double quotes around a cell that contains the separator."
            )
        if [cell.strip() for cell in row[:width]] != header:
            yield number, (row + [""] * width)[:width]


def _split_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _has_no_quoting(file: TableFile, start: int, header: str) -> bool:
    """Return whether each line of a tab-separated file is a whole row, and some have stray quotes."""
    has_stray = False
    with open_lines(file) as lines:
        for line in itertools.islice(lines, start - 1, None):
            if line.strip(_BLANK) and line.count("\t") != header.count("\t"):
                return False
            has_stray = has_stray or ('"' in line and any(map(_STRAY.match, line.rstrip("\r\n").split("\t"))))
    return has_stray


def _rows(lines: Iterator[str], start: int, file: TableFile, options: Any) -> Iterator[tuple[int, list[str]]]:
    reader, number = csv.reader(lines, strict=True, **options), start
    try:
        for row in reader:
            if start + reader.line_num > number + 1 and _holds_rows(row, options["delimiter"]):
                raise csv.Error(f"the next quotation mark is in row {start + reader.line_num - 1}")
            if any(map(str.strip, row)):
                yield number, row
            number = start + reader.line_num
    except csv.Error as error:
        raise KitError(
            f"{file}, row {number}: a cell starts with a quotation mark but does not end with one ({error}). "
            'Remove the mark, or put the whole cell in quotes and write each mark inside it as "".'
        ) from None


def _holds_rows(row: list[str], delimiter: str) -> bool:
    """Return whether each line of a row looks like a whole row. In prose, a space follows a comma."""
    lines = delimiter.join(row).splitlines()
    is_prose = delimiter != "\t" and (len(lines) < 3 or any(f"{delimiter} " in f"{line} " for line in lines))
    return not is_prose and all(line.count(delimiter) == len(row) - 1 > 0 for line in lines)


def _open_text(file: TableFile, stack: ExitStack) -> io.TextIOWrapper:
    stream: Any
    if file.member:
        archive = stack.enter_context(zipfile.ZipFile(file.path))
        member = archive.getinfo(file.member)
        packed = member.compress_size
        check_method(member, file)
        _check_size(member.file_size, file)
        check_expansion(packed, member.file_size, file, ANY_RATIO_BYTES)
        try:
            stream = stack.enter_context(archive.open(member))
        except RuntimeError as error:  # The member is encrypted.
            raise KitError(f"{file} cannot be unpacked ({error}). Unpack it yourself.") from None
    else:
        _check_size(packed := file.path.stat().st_size, file)
        stream = stack.enter_context(file.path.open("rb"))
    if stream.peek(2).startswith(b"\x1f\x8b"):
        check_stream(stream, packed, file, ANY_RATIO_BYTES)
        stream.seek(0)
        stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
    marked = next((name for mark, name in _MARKS.items() if stream.peek(4).startswith(mark)), None)
    try:
        return stack.enter_context(io.TextIOWrapper(stream, marked or file.encoding or "utf-8", newline=""))
    except LookupError:
        raise ValueError(f'encoding is {file.encoding!r}. Give a name such as "utf-8" or "cp1252".') from None


def _lines(text: io.TextIOWrapper, file: TableFile) -> Iterator[str]:
    """Yield the lines of a file, within the size limits."""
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
        if line.count("\0") > 1:
            raise UnicodeError("it has zero bytes, as UTF-16 does")
        # Concatenated files each start with a byte-order mark, and DOS files end with Ctrl-Z.
        yield line.strip("\ufeff\x1a")


def _check_size(size: int, file: TableFile) -> None:
    if size > MAX_BYTES:
        raise KitError(f"{file} is over the limit of {MAX_BYTES >> 30} GiB. Split it, or save it as .npz.")
