"""Write a competition's submission, checked against its sample."""

from __future__ import annotations

import csv
import itertools
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from kit._atomic import atomic_path
from kit.data.names import LABEL_TITLES, canonical, is_id_title, is_index_title, name_key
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
    sample: str | os.PathLike[str] | None,
    ids: Any = None,
) -> None:
    """Write a competition's submission file, with the header and ids of its sample submission.

    The predictions are checked against the sample before anything is written.

    Args:
        path: The CSV file to write.
        predictions: An array or list with one prediction per row of the sample. If the sample has several
            columns to predict, give a 2-D array with one column for each.
        sample: The path of the competition's sample submission. With None, the header is `id,label`, and the
            ids are `ids` or count from 1.
        ids: The id of each prediction, such as `ImageData.test_ids`. Without it, the predictions must be in
            the order of the sample.

    Raises:
        ValueError: The predictions have the wrong shape or contain a missing value, `ids` does not match the
            sample, or `path` is the sample itself.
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
    values = _as_values(predictions)
    given = None if ids is None else _as_ids(ids, len(values))
    if sample is None:
        where, header, kept = "A submission without a sample", ["id", "label"], [0]
        rows = [[each, "0"] for each in given or map(str, range(1, len(values) + 1))]
    else:
        if Path(path).expanduser().resolve() == (sample := Path(sample).expanduser()).resolve():
            raise ValueError(f"{path} is the sample itself. Write to another file, such as submission.csv.")
        where, (header, rows) = str(sample), _read_sample(sample, len(values))
        kept = _id_columns(header, rows, given, values.shape[1], where)
    if given and sample and len(values) == len(rows):
        values = values[_order(given, [row[kept[0]] for row in rows], where)]
    values = _without_ids(values, rows, kept)
    filled = [column for column in range(len(header)) if column not in kept]
    _check(values, np.shape(predictions), [header[column] for column in filled], len(rows), where)
    wants_integers = all(row[column].strip().lstrip("-").isdigit() for row in rows for column in filled)
    is_whole = (
        values.dtype.kind == "f" and (values == np.rint(values)).all() and np.abs(values).max() < 2.0**53
    )
    if wants_integers and (is_whole or values.dtype == bool):
        # Write 3, not 3.0, which Kaggle scores as wrong where it expects the class 3.
        values = values.astype(np.int64)
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        for row, cells in zip(rows, values, strict=True):
            for column, cell in zip(filled, cells, strict=True):
                row[column] = str(cell)
            writer.writerow(row)


def find_sample(path: Path) -> TableFile | None:
    """The sample submission directly inside a folder, or in a zip archive."""
    files = map(TableFile, sorted(path.iterdir())) if path.is_dir() else table_files(path)
    return next((file for file in files if file.is_sample and file.name.endswith(TABLE_ENDINGS)), None)


def _read_sample(sample: Path, expected: int) -> tuple[list[str], list[list[str]]]:
    files = table_files(sample)
    file = min(files, key=lambda file: (not file.is_sample, "submission" not in file.name))
    described = "an id column and the columns to predict"
    with open_table(file, lambda cells: any(cells[1:]), described, has_text=True) as table:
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


def _check(values: np.ndarray, shape: tuple[int, ...], titles: list[str], rows: int, where: str) -> None:
    if values.shape != (rows, len(titles)):
        are_scores = values.ndim == 2 and len(values) == rows and len(titles) == 1
        raise ValueError(
            f"{where} has {rows:,} rows of {', '.join(titles)}, but the predictions have the shape {shape}. "
            + ("Turn scores into classes with .argmax(1)." if are_scores else "Predict each test row once.")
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
