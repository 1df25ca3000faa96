"""Choose the columns of a table that hold the target, and read each row's label from them."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from kit.data.names import LABEL_TITLES, as_number, canonical, class_name, is_missing, listed, to_nfc
from kit.errors import KitError

Columns = dict[str, list[str]]  # The cells under each title.

_MARKS = {"0": False, "1": True, "false": False, "true": True}
_STARTS_AS_NUMBER = re.compile(r"\W*\d")
_MOST_NUMBERED_CLASSES = 20


def columns_named(titles: Sequence[str], given: str | None, usual: Collection[str] = ()) -> list[int]:
    """Return the columns with the `given` title, in any case if none is exact, or else with a usual title."""
    if not given:
        return [at for at, title in enumerate(titles) if canonical(title) in usual]
    wanted = to_nfc(given).strip()
    alike = [at for at, title in enumerate(titles) if to_nfc(title).casefold() == wanted.casefold()]
    return [at for at in alike if to_nfc(titles[at]) == wanted] or alike


def only_column(columns: list[int], titles: Sequence[str], role: str, file: object) -> int:
    if len(columns) > 1:
        found = listed([titles[at] for at in columns])
        raise KitError(f"In {file}, each of {found} could be the {role}. Choose one with {role}_column=.")
    return columns[0]


def candidates(columns: Columns, target: str | None) -> list[str]:
    """Return the titles of the columns that hold the target. Return none if that is not certain."""
    named = [title for title in columns if canonical(title) in LABEL_TITLES]
    marks = [title for title, cells in columns.items() if are_marks(cells)]
    if target == "regression":
        # One number is enough. A badly written cell must raise an error, and not disqualify its column.
        numbers = [title for title, cells in columns.items() if any(map(_STARTS_AS_NUMBER.match, cells))]
        # Beside a column called "target", or flags of 0 and 1, the other numbers may be inputs.
        are_alike = len(numbers) == len(columns) and not marks and set(map(canonical, named)) <= {"y"}
        found = numbers if len(numbers) == 1 or are_alike else []
        return found or (list(columns) if len(columns) == 1 else [])
    if len(marks) == len(columns) and (target == "multilabel" or not named):
        return marks
    found = named or list(columns)
    return found if len(found) == 1 else []


def read_labels(columns: Columns, lines: list[int], target: str | None, file: object) -> list[Any]:
    """Return each row's label, or None if it has none.

    A label is a class name, a tuple of numbers, or a frozenset of class names. One column of several names is
    returned as its text, because the separator is chosen from all the tables together.
    """
    if target == "regression":
        numbers = [_numbers(cells, lines, title, file) for title, cells in columns.items()]
        return [None if None in row else row for row in zip(*numbers, strict=True)]
    first, *others = columns.values()
    if not others and target != "multilabel":
        return [None if is_missing(cell) else class_name(cell) for cell in first]
    if not others and not are_marks(first):
        return [None if cell and is_missing(cell) else cell for cell in first]
    labels: list[Any] = []
    for line, row in zip(lines, zip(*columns.values(), strict=True), strict=True):
        marks = [_MARKS.get(class_name(cell).lower()) for cell in row]
        names = frozenset(title for title, mark in zip(columns, marks, strict=True) if mark)
        if all(map(is_missing, row)):
            labels.append(None)
        elif None in marks:
            at = marks.index(None)
            raise KitError(
                f"{file}, row {line}: {list(columns)[at]} is {row[at]!r}. A class's column holds only "
                '0 and 1. If these are numbers to predict, pass target="regression".'
            )
        elif target != "multilabel" and len(names) != 1:
            raise KitError(
                f"{file}, row {line} marks {len(names)} classes. If an image can have any number of classes, "
                'pass target="multilabel". Otherwise, choose one column with label_column=.'
            )
        else:
            labels.append(names if target == "multilabel" else min(names))
    return labels


def separator_in(cells: Collection[str]) -> str:
    return next((mark for mark in "|;," if any(mark in cell for cell in cells)), " ")


def names_in(cell: str, separator: str) -> frozenset[str]:
    """Split a cell of several names. It may be a list as pandas writes one, such as "['cat', 'dog']"."""
    if cell.startswith("[") and cell.endswith("]"):
        return frozenset(class_name(name.strip(" '\"")) for name in cell[1:-1].split(",")) - {""}
    return frozenset(map(class_name, cell.split(separator.strip() or None))) - {""}


def check_are_classes(labels: list[str], title: str, file: object) -> None:
    """Refuse labels that are plainly numbers to predict, or several names."""
    distinct = set(labels)
    separator = separator_in(distinct)
    combinations = [names_in(label, separator) for label in distinct]
    if 2 * len(numbers := sorted(_numbers_among(distinct))) > len(distinct):
        are_many = len(numbers) > min(_MOST_NUMBERED_CLASSES, max(5, len(labels) / 2))
        counts_up = numbers[0] in (0, 1) and numbers[-1] - numbers[0] < len(numbers)
        name = canonical(title)
        are_ids = name.endswith(("id", "class")) or (counts_up and name in ("", *LABEL_TITLES))
        is_other = any(number % 1 for number in numbers) or (are_many and not are_ids)
        meaning, target = "numbers to predict", "regression"
    else:
        words = len(frozenset().union(*combinations))
        if separator == " ":  # "sea lion" and "lion" are classes, so one shared word proves nothing.
            is_other = words < len(distinct) or any(
                len(each) > 1 and each <= distinct for each in combinations
            )
        else:
            is_other = words < sum(map(len, combinations))
        meaning, target = "several classes for each image", "multilabel"
    if is_other:
        raise KitError(
            f"{file} has {len(distinct):,} different labels, such as {max(sorted(distinct), key=len)!r}. "
            f'If they are {meaning}, pass target="{target}". If each is one class, pass target="class".'
        )


def are_marks(cells: Collection[str]) -> bool:
    return any(cells) and all(is_missing(cell) or class_name(cell).lower() in _MARKS for cell in set(cells))


def _numbers_among(cells: Collection[str]) -> list[float]:
    return [number for cell in set(cells) if (number := as_number(cell.replace(",", "."))) is not None]


def _numbers(cells: list[str], lines: list[int], title: str, file: object) -> list[float | None]:
    # "1,250" may be a thousand and more. The comma is decimal only if another cell shows that it is.
    is_decimal = any(re.search(r",(?!\d{3}(?!\d))|^-?0,", cell) for cell in cells) and "." not in "".join(
        cells
    )
    numbers = [as_number(cell.replace(",", ".") if is_decimal else cell) for cell in cells]
    for line, cell, number in zip(lines, cells, numbers, strict=True):
        if not is_missing(cell) and abs(math.inf if number is None else number) > 3e38:
            raise KitError(
                f"{file}, row {line}: {title or 'the label'} is {cell[:40]!r}, which is not a plain number. "
                "Write it as in 1250.5, or choose other columns with label_column=."
            )
    return numbers
