"""Labelled texts from a CSV or JSON Lines file."""

from __future__ import annotations

import functools
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kit.data.arrays import fixed_permutation, stratified_order
from kit.data.names import (
    LABEL_TITLES,
    as_number,
    class_name,
    is_missing,
    listed,
    similar_classes,
    sorted_classes,
)
from kit.data.tables.labels import columns_named, only_column
from kit.data.tables.reader import TableFile, fitted, open_lines, open_table, table_files
from kit.errors import KitError

_TEXT_TITLES = ("text", "sentence", "review", "comment", "commenttext", "message", "tweet", "content", "body")
_LABEL_TITLES = (*LABEL_TITLES, "sentiment", "topic", "intent", "rating")
_MOST_CLASSES = 10_000

Row = tuple[int, str, str]  # A line's number, its text and its label.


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


def _rows(file: TableFile, text: str | None, label: str | None) -> Iterator[Row]:
    expected = (
        f"the columns {text or 'text'!r} and {label or 'label'!r}, or name others with text_column= and "
        "label_column="
    )

    @functools.lru_cache(64)
    def find(*titles: str) -> tuple[int, int] | None:
        texts, labels = columns_named(titles, text, _TEXT_TITLES), columns_named(titles, label, _LABEL_TITLES)
        texts = [at for at in texts if not (label and at in labels)]
        if not texts or not (labels := [at for at in labels if at not in texts]):
            return None
        return only_column(texts, titles, "text", file), only_column(labels, titles, "label", file)

    if not re.search(r"\.(nd)?jsonl?(\.gz)?$", file.name):
        with open_table(file, lambda titles: bool(find(*titles)), expected) as table:
            first, second = find(*table.header) or (0, 0)
            yield from ((at, row[first], row[second]) for at, row in fitted(table.rows, table.header, file))
        return
    with open_lines(file) as lines:
        for number, line in ((number, line) for number, line in enumerate(lines, 1) if line.strip()):
            record = _json_object(line, f"{file}, line {number},")
            if (found := find(*record)) is None:
                raise KitError(
                    f"{file}, line {number}, has the keys {listed([*record])}. It should have {expected}."
                )
            cells = [list(record.values())[at] for at in found]
            if any(isinstance(cell, list | dict) for cell in cells):
                raise KitError(
                    f"{file}, line {number}, has a list or object. Give it one text and one class."
                )
            # pandas writes None or NaN for a missing value.
            cells = ["" if cell is None or cell != cell else str(cell) for cell in cells]
            yield number, cells[0], cells[1]


def _json_object(line: str, where: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    raise KitError(
        f"{where} is not a JSON object. A JSON Lines file has one complete object on each line, as pandas "
        'writes with `to_json(path, orient="records", lines=True)`.'
    )


def load_texts(
    path: str | os.PathLike[str],
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
) -> TextData:
    """Load a text classification dataset from a CSV or JSON Lines file.

    Each row must have one text and one class. Rows that lack either are left out with a warning. A label
    such as "NA", "NaN" or "NULL" counts as missing.

    Args:
        path: The file to read. A name that ends in `.jsonl`, `.ndjson` or `.json` is read as JSON Lines, and
            any other as CSV. The file may be compressed with gzip, and a CSV file may be in a zip archive.
        text_column: The column with the texts. By default, a common name such as "text", "sentence" or
            "review" is used.
        label_column: The column with the classes. By default, a common name such as "label", "target" or
            "sentiment" is used.
        encoding: The file's encoding, such as "cp1252" or "cp932". The default is UTF-8. A byte-order mark
            takes precedence.

    Returns:
        A `TextData`.

    Raises:
        FileNotFoundError: `path` is not a file.
        ValueError: `encoding` is unknown.
        KitError: The file has another encoding, no column or several could be the text or the label, a row is
            malformed, or the labels are not 2 to 10,000 classes.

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
    file, *others = table_files(path, encoding)
    if others:
        raise KitError(f"{path} holds several tables. Unpack it, and name the one to train on.")
    texts, names, gaps = [], [], []
    for number, text, label in _rows(file, text_column, label_column):
        if not text.strip() or is_missing(label):
            gaps.append(number)
        else:
            texts.append(text)
            names.append(class_name(label))
    classes = sorted_classes(names)
    are_scores = sum(bool((as_number(name) or 0) % 1) for name in classes) > 20
    if are_scores or not 2 <= len(classes) <= _MOST_CLASSES:
        raise KitError(
            f"{file} has {len(classes):,} different labels ({listed(classes, 3)}), and a classifier takes "
            f"2 to {_MOST_CLASSES:,} classes. Name the column of classes with label_column=."
        )
    lack = f"{file}: {len(gaps):,} rows lack a text or a label, or have one such as NA, and are left out"
    for message in (*(f"{lack}, from line {at} on." for at in gaps[:1]), *similar_classes(classes, file)):
        warnings.warn(message, stacklevel=2)
    numbers = {name: number for number, name in enumerate(classes)}
    return TextData(texts, np.array([numbers[name] for name in names], np.int64), classes, path.name)
