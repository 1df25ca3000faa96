"""Write a competition's submission, checked against its sample."""

from __future__ import annotations

import csv
import itertools
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kit._atomic import atomic_path
from kit.data.arrays import ImageData
from kit.data.names import LABEL_TITLES, as_number, canonical, is_id_title, is_index_title, name_key
from kit.data.tables.answers import answers, choose, class_columns
from kit.data.tables.labels import separator_in
from kit.data.tables.reader import TABLE_ENDINGS, TableFile, open_table, table_files
from kit.errors import KitError

_AS_GIVEN = "Use the sample submission as the competition gives it."
_NOT_A_VALUE = re.compile(r"[-+]?(nan|inf|infinity)|<NA>|NaT", re.IGNORECASE)
_FRACTION = re.compile(r"-?\d*\.\d+(e[-+]?\d+)?", re.IGNORECASE)
_MOST_EXTRA_ROWS = 1_000_000


def write_submission(
    path: str | os.PathLike[str],
    predictions: Any,
    *,
    data: ImageData | None = None,
    submit: str = "auto",
    sample: str | os.PathLike[str] | None = None,
    ids: Any = None,
    encoding: str | None = None,
) -> None:
    """Write a competition's submission file, with the header and ids of its sample submission.

    With `data`, the predictions are converted to what the sample asks for: a class, a probability, or one
    column per class. They are checked against the sample before anything is written.

    Args:
        path: The CSV file to write.
        predictions: With `data`, a row for each image of `data.x_test`. It holds the probability of each of
            `data.class_names`, or the predicted numbers, or a mask. Without `data`, these are the cells to
            write: one for each row of the sample, or a 2-D array if it has several columns to fill in.
        data: The `ImageData` whose test images were predicted. It supplies the sample, the ids and the
            names of the classes.
        submit: What to write, where the sample does not settle it. This is "class", "class number",
            "probability", or "probability of NAME" for one class. Masks are run-length encoded at the size of
            their files, with "rle by column" or "rle by row". It needs `data`.
        sample: The path of the competition's sample submission. If there is none, the header is `id,label`,
            and the ids are `ids` or count from 1.
        ids: The id of each prediction. If there are none, the predictions must be in the order of the sample.
        encoding: The encoding of the sample, if it is not UTF-8. The submission is always UTF-8.

    Raises:
        ValueError: The predictions have the wrong shape or contain a missing value, the ids or classes do not
            match the sample, the sample needs `submit`, or `path` is the sample itself.
        KitError: The sample is not a table with a header, an id column and at least one row.
        FileNotFoundError: The sample does not exist.

    Example:
        >>> import csv, kit
        >>> from pathlib import Path
        >>> with open("sample_submission.csv", "w", newline="") as file:
        ...     csv.writer(file).writerows([["ImageId", "Label"], [1, 0], [2, 0]])
        >>> kit.data.write_submission("out.csv", [7, 3], sample="sample_submission.csv", ids=[2, 1])
        >>> print(Path("out.csv").read_text())
        ImageId,Label
        1,3
        2,7
    """
    sample = sample or (data.sample_submission if data else None)
    if sample and Path(path).expanduser().resolve() == Path(sample).expanduser().resolve():
        raise ValueError(f"{path} is the sample itself. Write to another file, such as submission.csv.")
    if not data and submit != "auto":
        raise ValueError("`submit` needs `data`, which has the names of the classes.")
    values = _as_values(predictions)
    form = _Form(sample, ids, data, len(values), values.shape[1], encoding)
    if data:
        if values.dtype.kind not in "buif" or not np.isfinite(values).all():
            raise ValueError("With `data`, the predictions must be finite numbers, such as probabilities.")
        if (separator := separator_in(form.cells)) != " ":
            data = replace(data, _separator=separator)
        values = answers(values, data, form.asks_for(data, submit), form.by_class)
    rows = form.filled_in(values, is_checked=bool(data))
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([form.header, *rows])


def check_submission(data: ImageData, *, submit: str = "auto") -> str:
    """Check, before training, that `write_submission` can fill in the sample that was found with the data.

    Args:
        data: The competition's `ImageData`.
        submit: What to write where the sample does not settle it, as for `write_submission`.

    Returns:
        A sentence that says what the submission will hold.

    Raises:
        ValueError: The data lacks training labels or test images, its ids or classes do not match the sample,
            or the sample needs `submit`.
        KitError: The sample is not a table with a header, an id column and at least one row.
    """
    if not len(data.y_train) or not len(data.x_test):
        raise ValueError(f"{data}. A competition needs labelled training images, and test images to predict.")
    form = _Form(data.sample_submission, None, data, len(data.x_test), 1, None)
    asked = form.asks_for(data, submit)
    columns = f"{len(form.filled)} columns" if len(form.filled) > 1 else f"the column {form.titles[0]!r}"
    return f'The submission will have {len(form.rows):,} rows, with "{asked}" in {columns}.'


class _Form:
    """A sample submission: its rows, the prediction for each, and the columns to fill in."""

    def __init__(
        self, sample: Any, ids: Any, data: ImageData | None, count: int, width: int, encoding: str | None
    ) -> None:
        ids = data.test_ids if data and ids is None else ids
        given = None if ids is None else _as_ids(ids, count)
        if sample is None:
            has_columns = data and data.target in ("multilabel", "regression")
            titles = list(data.class_names) if data and has_columns else ["label"]
            self.where, self.header = "A submission without a sample", ["id", *titles]
            self.rows = [[each] + [""] * len(titles) for each in given or map(str, range(1, count + 1))]
        else:
            files = table_files(Path(sample).expanduser(), encoding or (data._encoding if data else None))
            self.where, (self.header, self.rows) = str(sample), _read_sample(files, count)
        named = class_columns(self.header, data) if data else []
        self.by_class, self.has_sample = bool(named), sample is not None
        width = (len(named) or 1) if data else width
        self.kept = _id_columns(self.header, self.rows, given, width, self.where) if sample else [0]
        others = [at for at in range(len(self.header)) if at not in self.kept and at not in named]
        if named and others:
            raise ValueError(
                f"{self.where} has the column {self.header[others[0]]!r}, which is not among the classes of "
                "the data. Leave out `data`, and pass the cells themselves."
            )
        self.filled = named or others
        self.titles = [self.header[column] for column in self.filled]
        self.cells = {row[column] for row in self.rows for column in self.filled} if sample else set()
        if count != len(self.rows):
            raise ValueError(
                f"{self.where} has {len(self.rows):,} rows of {', '.join(self.titles)}, but the test set or "
                f"its predictions have {count:,}. Predict each test row once."
            )
        wanted = [row[self.kept[0]] for row in self.rows]
        self.order = _order(given, wanted, self.where) if given else list(range(count))

    def asks_for(self, data: ImageData, submit: str) -> str:
        if not self.has_sample and submit == "auto":
            submit = {"multilabel": "probability", "mask": "rle by column"}.get(data.target, submit)
        return choose(self.titles, self.cells, data, submit, self.where)

    def filled_in(self, values: np.ndarray, is_checked: bool) -> list[list[str]]:
        values = values[self.order]
        if not is_checked:
            values = _without_ids(values, self.rows, self.kept)
            _check(values, self.titles, self.cells, self.where)
        is_whole = (
            values.dtype.kind == "f" and (values == np.rint(values)).all() and np.abs(values).max() < 2.0**53
        )
        if all(cell.strip().lstrip("-").isdigit() for cell in self.cells) and (
            is_whole or values.dtype == bool
        ):
            # Write 3, not 3.0, which Kaggle scores as wrong where it expects the class 3.
            values = values.astype(np.int64)
        for row, cells in zip(self.rows, values, strict=True):
            for column, cell in zip(self.filled, cells, strict=True):
                row[column] = str(cell)
        return self.rows


def find_sample(path: Path) -> TableFile | None:
    """The sample submission directly inside a folder, or in a zip archive."""
    files = map(TableFile, sorted(path.iterdir())) if path.is_dir() else table_files(path)
    return next((file for file in files if file.is_sample and file.name.endswith(TABLE_ENDINGS)), None)


def _read_sample(files: list[TableFile], expected: int) -> tuple[list[str], list[list[str]]]:
    file = min(files, key=lambda file: (not file.is_sample, "submission" not in file.name))
    described = "an id column and the columns to predict"
    with open_table(file, lambda cells: any(cells[1:]), described) as table:
        width = max(column + 1 for column, name in enumerate(table.header) if name)
        rows = []
        for number, row in itertools.islice(table.rows, expected + _MOST_EXTRA_ROWS):
            if len(row) < width or any(map(str.strip, row[width:])):
                raise KitError(
                    f"{file}, row {number}: {len(row)} cells under a header of {width}. {_AS_GIVEN}"
                )
            rows.append(row[:width])
    if not rows:
        raise KitError(f"{file} has no rows. {_AS_GIVEN}")
    if len(rows) == expected + _MOST_EXTRA_ROWS:
        raise ValueError(
            f"{file} has over {len(rows):,} rows, but there are only {expected:,} predictions. Make a "
            "prediction for every row."
        )
    return table.header[:width], rows


def _id_columns(
    header: list[str], rows: list[list[str]], given: list[str] | None, predicted: int, where: str
) -> list[int]:
    """Return the columns to copy from the sample. The ids in `given` refer to the first of them."""
    cells = [[row[column] for row in rows] for column in range(len(header))]
    counts = [len(set(values)) for values in cells]
    distinct = [at for at, count in enumerate(counts) if count == len(rows)]
    indexes = [at for at in distinct if is_index_title(header[at])]
    named = [at for at in distinct if is_id_title(header[at])]
    # A column of placeholder predictions has repeated values or fractions. An id column has neither.
    plain = [
        at
        for at in distinct
        if at not in indexes
        and canonical(header[at]) not in LABEL_TITLES
        and not all(map(_FRACTION.fullmatch, cells[at]))
    ]
    keys = set(map(name_key, given or ()))
    matching = [at for at in (*named, *distinct) if keys and set(map(name_key, cells[at])) == keys]
    first = matching[:1] + named or ([0] if is_id_title(header[0]) else plain[:1])
    kept = list(dict.fromkeys(first + indexes)) or [0]
    if len(rows) > 1 and counts[kept[0]] == 1:
        raise KitError(
            f"{where} has no column of ids: every value in the first column is {rows[0][0]!r}. {_AS_GIVEN}"
        )
    if len(kept) == len(header):
        return [0] if not matching else kept[:1]
    if len(header) - len(kept) > predicted:  # The id has several parts, such as patient_id,visit_id.
        kept += [at for at, title in enumerate(header) if at not in kept and canonical(title).endswith("id")]
    return kept


def _as_values(predictions: Any) -> np.ndarray:
    if np.ma.is_masked(predictions):
        raise ValueError("Some predictions are masked. Fill them in before you write the submission.")
    values = np.asarray(predictions)
    if values.dtype.kind == "V" and values.dtype.names is None:  # NumPy reports bfloat16 as raw bytes.
        values = values.astype(np.float32)
    return values.reshape(-1, 1) if values.ndim < 2 else values


def _without_ids(values: np.ndarray, rows: list[list[str]], kept: list[int]) -> np.ndarray:
    """Drop any column of the predictions that only repeats one of the sample's later id columns."""
    if 0 not in kept or values.shape != (len(rows), len(rows[0]) - 1):
        return values
    repeated = [
        column - 1
        for column in kept
        if column
        and [name_key(str(cell)) for cell in values[:, column - 1]] == [name_key(row[column]) for row in rows]
    ]
    return np.delete(values, repeated, axis=1)


def _check(values: np.ndarray, titles: list[str], cells: set[str], where: str) -> None:
    convert = "Pass the model's probabilities with `data=`, which writes what the sample asks for."
    if values.shape[1:] != (len(titles),):
        raise ValueError(
            f"{where} has {len(values):,} rows of {', '.join(titles)}, but the predictions have the shape "
            f"{values.shape}. {convert} Or turn scores into classes with .argmax(1)."
        )
    missing = (
        np.vectorize(_is_missing, [bool])(values) if values.dtype.kind in "OUST" else ~np.isfinite(values)
    )
    if missing.any():
        row, column = np.argwhere(missing)[0]
        raise ValueError(
            f"Prediction {row + 1} has {values[row, column]} for {titles[column]}. Fill it in with a valid "
            "value."
        )
    fraction = next((cell for cell in cells if (as_number(cell) or 0) % 1), None)
    if fraction and values.dtype.kind in "OUST" and as_number(str(values[0, 0])) is None:
        raise ValueError(
            f"{where} holds numbers such as {fraction}, not names like '{values[0, 0]}'. {convert}"
        )


def _is_missing(cell: Any) -> bool:
    """Test the cell's text, because a NaN in an array of strings has become the string "nan"."""
    return cell is None or bool(_NOT_A_VALUE.fullmatch(str(cell).strip()))


def _as_ids(ids: Any, rows: int) -> list[str]:
    items = ids if isinstance(ids, list | tuple) else np.asarray(ids).tolist()
    given = [str(each.item() if hasattr(each, "item") else each) for each in items]
    if len(given) != rows or len(set(given)) != rows:
        raise ValueError(f"`ids` should hold {rows:,} different ids, one for each prediction.")
    return given


def _order(given: list[str], wanted: list[str], where: str) -> list[int]:
    """Return the position in `given` of each id in `wanted`.

    An id without an exact match is compared by `name_key`, so that "7" matches "images/007.jpg".
    """
    exact = {each: at for at, each in enumerate(given)}
    keys = [name_key(each) for each in given]
    counts = Counter(keys)
    loose = {key: at for at, key in enumerate(keys) if counts[key] == 1}
    order = [exact.get(each, loose.get(name_key(each), -1)) for each in wanted]
    uses = Counter(order)
    for each, at in zip(wanted, order, strict=True):
        if at < 0 or (uses[at] > 1 and each not in exact):
            raise ValueError(f"{where} asks for the id {each!r}, which is not among `ids` ({given[0]!r}, …).")
    return order
