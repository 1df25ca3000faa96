"""Read images from CSV in the Digit Recognizer format: a label and a column for each pixel."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

import numpy as np

from kit.data.arrays import ImageData, Split, from_splits, unlabelled
from kit.data.names import as_number, canonical, is_id_title, is_index_title, listed
from kit.data.tables.labels import columns_named, only_column
from kit.data.tables.reader import TABLE_ENDINGS, NoHeader, Table, TableFile, open_table, table_files
from kit.errors import KitError

_HEADER = "label,pixel0,pixel1,…,pixel783, with or without the label"
_PIXEL = re.compile(r"pixel(\d{1,7})|(\d{1,4})x(\d{1,4})")
_LABELS = ("label", "labels", "class", "target", "digit", "y")
_MNIST_PIXELS = 28 * 28


def has_tables(folder: Path) -> bool:
    return bool(_split_files(folder))


def holds_pixels(path: Path, encoding: str | None) -> bool:
    """Return whether the tables in a folder or zip contain pixels, as opposed to names of image files."""

    def is_of_pixels(cells: list[str]) -> bool:
        return len(_pixel_columns(cells)) > 3 or (len(cells) >= _MNIST_PIXELS and _is_bare_row(cells))

    for each in _split_files(path):
        with suppress(NoHeader):
            for file in (file for file in table_files(each, encoding) if not file.is_sample):
                with suppress(NoHeader), open_table(file, is_of_pixels, _HEADER, has_text=False):
                    return True
    return False


def read_pixel_tables(path: Path, label_column: str | None = None, encoding: str | None = None) -> ImageData:
    """Read a CSV file of pixels, or a folder or zip archive with a training and a test file.

    A single file becomes the training split if it has labels, and otherwise the test split.
    """
    files = [file for each in _split_files(path) for file in table_files(each, encoding)]
    if len(files) == 1:
        split = _read(files[0], label_column)
        train, test = (split, None) if len(split[1]) else (None, split)
        return from_splits(train, test, str(path))
    named = [[file for file in files if _is_for(word, file.name)] for word in ("train", "test")]
    if len(named[0]) != 1 or len(named[1]) > 1:
        raise KitError(f"{path} holds {', '.join(file.name for file in files)}. Load one of them by itself.")
    train = _read(named[0][0], label_column)
    if not len(train[1]):
        raise KitError(f'{named[0][0]} has no column named "label". Add it, or load that file by itself.')
    return from_splits(train, _read(named[1][0], label_column) if named[1] else None, str(path))


def _is_for(word: str, name: str) -> bool:
    return word in re.split(r"[^a-z]+", name.lower())


def _split_files(folder: Path) -> list[Path]:
    """Return a folder's training and test tables, ignoring compressed duplicates. A file returns itself."""
    if not folder.is_dir():
        return [folder]
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        name = path.name.lower()
        is_split = _is_for("train", name) or _is_for("test", name)
        if is_split and name.endswith((*TABLE_ENDINGS, ".zip")) and path.is_file() and name[0] != ".":
            found.setdefault(name.partition(".")[0], path)
    return list(found.values())


class _Values(dict[str, int]):
    """A cache of parsed cells. Each distinct string is parsed once, so most cells cost one dict look-up."""

    def __init__(self, decimal_comma: bool) -> None:
        self._decimal_comma = decimal_comma

    def __missing__(self, cell: str) -> int:
        text = cell.strip()
        if not text:
            raise ValueError("the cell is empty")
        if self._decimal_comma and not re.search(r",\d{3}$", text):  # "1,000" may mean a thousand.
            text = text.replace(",", ".")
        if (value := as_number(text)) is None:
            raise ValueError(f"{text[:30]!r} is not a number")
        if not 0 <= value <= 255:
            raise ValueError(f"{text[:30]} is outside 0–255")
        if not value.is_integer():
            raise ValueError(f"{text[:30]} is not a whole number (pixels run from 0 to 255, not to 1)")
        if len(self) < 10_000:
            self[cell] = int(value)
        return int(value)


def _pixel_columns(header: list[str]) -> list[tuple[tuple[int, ...], int]]:
    matches = ((_PIXEL.fullmatch(canonical(name)), column) for column, name in enumerate(header))
    return sorted((tuple(int(n) for n in match.groups() if n), column) for match, column in matches if match)


def _is_bare_row(cells: list[str]) -> bool:
    """Return whether `cells` is a row of MNIST pixels, as in Colab's sample_data, which has no header.

    The test is lenient, so that a row with some bad cells is not mistaken for a caption.
    """
    return sum(as_number(cell) is not None for cell in cells) > _MNIST_PIXELS // 10


def _is_header(cells: list[str]) -> bool:
    return len(_pixel_columns(cells)) > 3 or _is_bare_row(cells)


def _read(file: TableFile, label_column: str | None) -> Split:
    expected = f"{_HEADER}. If it names image files, load their folder"
    with open_table(file, _is_header, expected, has_text=False) as table:
        if _is_bare_row(table.header):
            return _read_bare(table, file)
        pixels, label = _check_pixels(table.header, file), _label_column(table.header, label_column, file)
        values = _read_values(table, table.rows, table.header, pixels + label, file)
    side = math.isqrt(len(pixels))
    images = np.ascontiguousarray(values[:, : len(pixels)]).reshape(-1, side, side, 1)
    return (images, values[:, -1].astype(np.int64)) if label else unlabelled(images)


def _check_pixels(header: list[str], file: TableFile) -> list[int]:
    numbers, columns = zip(*_pixel_columns(header), strict=True)
    for (before, at), (number, column) in itertools.pairwise(zip(numbers, columns, strict=True)):
        if number == before:
            raise KitError(f"{file} has the column {header[column]} twice. Remove one.")
        if len(number) == 1 and number[0] != before[0] + 1:
            raise KitError(f"{file} lacks the column after {header[at]}. The header should read {_HEADER}.")
    if math.isqrt(len(columns)) ** 2 != len(columns):
        raise KitError(
            f"{file} has {len(columns)} pixel columns, which is not the size of a square image. For "
            "example, 28×28 images need 784 columns."
        )
    return list(columns)


def _label_column(header: list[str], given: str | None, file: TableFile) -> list[int]:
    if found := columns_named(header, given, _LABELS):
        return [only_column(found, header, "label", file)]
    others = [
        t for t in header if not (_PIXEL.fullmatch(canonical(t)) or is_id_title(t) or is_index_title(t))
    ]
    if (others or given) and not _is_for("test", file.name):
        raise KitError(
            f"{file} has no column {given or 'label'!r}. Beside the pixels it has {listed(others) or 'none'}."
            " Name the column of labels with label_column=."
        )
    return []


def _read_bare(table: Table, file: TableFile) -> Split:
    width = len(table.header)
    if width not in (_MNIST_PIXELS, _MNIST_PIXELS + 1):
        raise KitError(f"{file}, row {table.header_line}: {width} cells, and no header. Add one: {_HEADER}.")
    is_numbered = table.header == [str(number) for number in range(width)]  # pandas numbers unnamed columns.
    rows = table.rows if is_numbered else itertools.chain([(table.header_line, table.header)], table.rows)
    values = _read_values(table, rows, [str(number + 1) for number in range(width)], list(range(width)), file)
    if width == _MNIST_PIXELS:
        return unlabelled(values.reshape(-1, 28, 28, 1))
    # The corner pixels of a digit are always 0, so the end with non-zero values is the label.
    label_is_first = values[:, 0].any()
    if label_is_first == values[:, -1].any():
        raise KitError(f"{file} has no header, and its label may be first or last. Add a header: {_HEADER}.")
    images, labels = (values[:, 1:], values[:, 0]) if label_is_first else (values[:, :-1], values[:, -1])
    return np.ascontiguousarray(images).reshape(-1, 28, 28, 1), labels.astype(np.int64)


def _read_values(
    table: Table, rows: Iterable[tuple[int, list[str]]], names: list[str], columns: list[int], file: TableFile
) -> np.ndarray:
    value_of = _Values(decimal_comma=table.delimiter != ",").__getitem__
    pick, content = itemgetter(*columns), bytearray()
    width = max(column + 1 for column, name in enumerate(names) if name)
    for number, row in rows:
        try:
            if len(row) < width or any(map(str.strip, row[width:])):
                raise ValueError
            content += bytes(map(value_of, pick(row)))
        except ValueError:
            # Concatenated files repeat their header.
            if number > table.header_line and [cell.strip() for cell in row] == table.header:
                continue
            where = f"{file}, row {number} (image {len(content) // len(columns) + 1})"
            raise KitError(f"{where}, {_fault(row, names[:width], columns, table)}. Correct it.") from None
    if not content:
        raise KitError(f"{file} has a header but no rows. Fetch or export it again.")
    return np.frombuffer(content, np.uint8).reshape(-1, len(columns))


def _fault(row: list[str], names: list[str], columns: list[int], table: Table) -> str:
    if len(row) < len(names):
        return f"column {names[len(row)]}: the row ends after {len(row)} of {len(names)} cells"
    values = _Values(decimal_comma=table.delimiter != ",")
    for column in sorted(columns):
        try:
            values[row[column]]
        except ValueError as error:
            return f"column {names[column]}: {error}"
    return f"after column {names[-1]}: the row has {len(row)} cells and the header only {len(names)}"
