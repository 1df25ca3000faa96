"""Labelled texts from a CSV or JSON Lines file."""

from __future__ import annotations

import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kit.data.arrays import fixed_permutation, stratified_order
from kit.data.names import LABEL_TITLES, canonical
from kit.data.tables.reader import TableFile, open_lines, open_table, table_files
from kit.errors import KitError

_TEXT_TITLES = ("text", "sentence", "review", "comment", "commenttext", "message", "tweet", "content", "body")
_LABEL_TITLES = (*LABEL_TITLES, "sentiment", "topic", "intent", "rating")
_MOST_CLASSES = 10_000

Row = tuple[int, Any, Any]  # A line's number, its text and its label.


@dataclass(frozen=True, eq=False)
class TextData:
    """Texts with one class each, as `load_texts` returns them.

    Attributes:
        texts: The list of texts.
        labels: An int64 array with the class of each text, as an index into `class_names`.
        class_names: The sorted names of the classes.
        source: The name of the file that the texts came from.
    """

    texts: list[str]
    labels: np.ndarray
    class_names: tuple[str, ...]
    source: str

    def __repr__(self) -> str:
        return f"{self.source}: {len(self.texts):,} texts in {len(self.class_names):,} classes"

    def split(self, share: float = 0.1) -> tuple[TextData, TextData]:
        """Split the texts in two. The split is the same every time, and each class keeps its proportion.

        Args:
            share: The fraction of the texts to hold out.

        Returns:
            Two `TextData` objects, first the texts to train on and then the held-out texts.

        Raises:
            ValueError: `share` is not between 0 and 1, or would leave no text to train on.
        """
        count = max(1, round(share * len(self.texts)))
        if not 0 < share < 1 or count >= len(self.texts):
            raise ValueError(f"A share of {share!r} cannot be set aside from {len(self.texts)} texts.")
        order = stratified_order(self.labels, fixed_permutation(len(self.labels)))
        return self._rows(order[count:]), self._rows(order[:count])

    def _rows(self, chosen: np.ndarray) -> TextData:
        return replace(self, texts=[self.texts[row] for row in chosen], labels=self.labels[chosen])


class _Columns:
    def __init__(self, text: str | None, label: str | None) -> None:
        self._wanted = [
            (canonical(text),) if text else _TEXT_TITLES,
            (canonical(label),) if label else _LABEL_TITLES,
        ]
        self._given = text, label

    def find(self, titles: Sequence[str]) -> tuple[int, int] | None:
        canonical_titles = list(map(canonical, titles))
        text, label = (
            titles.index(given)
            if given in titles
            else next((canonical_titles.index(w) for w in usual if w and w in canonical_titles), None)
            for given, usual in zip(self._given, self._wanted, strict=True)
        )
        return None if text is None or label is None or text == label else (text, label)

    def __str__(self) -> str:
        text, label = (
            repr(given or usual[0]) for given, usual in zip(self._given, self._wanted, strict=True)
        )
        return f"the columns {text} and {label}. Name others with `text_column` and `label_column`"


def _csv_rows(file: TableFile, columns: _Columns) -> Iterator[Row]:
    with open_table(file, lambda titles: bool(columns.find(titles)), str(columns), has_text=True) as table:
        text, label = columns.find(table.header) or (0, 0)
        width = len(table.header)
        for number, cells in table.rows:
            if any(map(str.strip, cells[width:])):
                raise KitError(
                    f"{file}, line {number}, has {len(cells)} cells under {width} titles. Put a text that "
                    f"contains {table.delimiter!r} between double quotes."
                )
            if [cell.strip() for cell in cells] != table.header:  # Concatenated files repeat it.
                cells += [""] * (width - len(cells))
                yield number, cells[text], cells[label]


def _json_rows(file: TableFile, columns: _Columns) -> Iterator[Row]:
    with open_lines(file) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise KitError(
                    f"{file}, line {number}, is not a JSON object. A JSON Lines file has one complete "
                    'object on each line, as pandas writes with `to_json(path, orient="records", '
                    "lines=True)`."
                )
            if (found := columns.find(list(record))) is None:
                raise KitError(
                    f"{file}, line {number}, has the keys {list(record)[:20]}. It should have {columns}."
                )
            values = list(record.values())
            yield number, values[found[0]], values[found[1]]


def _as_text(value: Any) -> str:
    """Return a value as text. None and NaN, which pandas writes for a missing value, give ""."""
    return "" if value is None or value != value else str(value)


def _class_name(label: Any) -> str:
    """Normalise a label. "1.0" becomes "1", because pandas writes floats if a column has a missing value."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", _as_text(label)).strip())


def _warn_of_similar_classes(classes: list[str], file: TableFile) -> None:
    first: dict[str, str] = {}
    for name in classes:
        if (similar := first.setdefault(name.casefold().rstrip(".!"), name)) != name:
            warnings.warn(
                f"{file}: {similar!r} and {name!r} are two classes. If they mean the same class, spell them "
                "the same way.",
                stacklevel=3,
            )


def load_texts(
    path: str | os.PathLike[str], *, text_column: str | None = None, label_column: str | None = None
) -> TextData:
    """Load a text classification dataset from a CSV or JSON Lines file.

    Each row must have one text and one class. Rows that lack either are left out with a warning.

    Args:
        path: The file to read. A name that ends in `.jsonl`, `.ndjson` or `.json` is read as JSON Lines, and
            any other as CSV. The file may be compressed with gzip, and a CSV file may be in a zip archive.
        text_column: The column with the texts. By default, a common name such as "text", "sentence" or
            "review" is used.
        label_column: The column with the classes. By default, a common name such as "label", "target" or
            "sentiment" is used.

    Returns:
        A `TextData`.

    Raises:
        FileNotFoundError: `path` is not a file.
        KitError: The columns are not found, a row is malformed, or the number of classes is not between 2 and
            10,000.

    Example:
        >>> import csv, kit
        >>> with open("reviews.csv", "w", newline="") as file:
        ...     csv.writer(file).writerows([["review", "label"], ["Loved it", "good"], ["Too long", "bad"]])
        >>> data = kit.data.load_texts("reviews.csv")
        >>> data.texts, data.labels.tolist(), data.class_names
        (['Loved it', 'Too long'], [1, 0], ('bad', 'good'))
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file. Give the path of a CSV or JSON Lines file.")
    file, *others = table_files(path)
    if others:
        raise KitError(f"{path} holds several tables. Unpack it, and name the one to train on.")
    read = _json_rows if re.search(r"\.(nd)?jsonl?(\.gz)?$", file.name) else _csv_rows
    texts, names, gaps = [], [], []
    for number, text, label in read(file, _Columns(text_column, label_column)):
        if isinstance(text, list | dict) or isinstance(label, list | dict):
            raise KitError(
                f"{file}, line {number}, has a list or object as its text or label. Give each line one text "
                "and one class."
            )
        if not _as_text(text).strip() or not _class_name(label):
            gaps.append(number)
        else:
            texts.append(str(text))
            names.append(_class_name(label))
    if gaps:
        warnings.warn(
            f"{file}: {len(gaps):,} rows lack a text or a label and are left out, from line {gaps[0]} on.",
            stacklevel=2,
        )
    are_numbers = all(re.fullmatch(r"-?\d{1,18}", name) for name in set(names))
    classes = sorted(set(names), key=lambda name: (int(name) if are_numbers else 0, name))
    if not 2 <= len(classes) <= _MOST_CLASSES:
        raise KitError(
            f"{file} has {len(classes):,} different labels, and a classifier takes 2 to {_MOST_CLASSES:,}. "
            "Name the column of classes with `label_column`."
        )
    _warn_of_similar_classes(classes, file)
    numbers = {name: number for number, name in enumerate(classes)}
    return TextData(texts, np.array([numbers[name] for name in names], np.int64), tuple(classes), path.name)
