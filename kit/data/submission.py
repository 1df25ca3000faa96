"""Write a competition's submission, checked against its sample."""

from __future__ import annotations

import csv
import os
from pathlib import Path
from typing import Any

import numpy as np

from kit._atomic import atomic_path
from kit.data.table import open_table, table_files
from kit.errors import KitError

_AS_GIVEN = "Use the sample submission as the competition gives it."


def write_submission(
    path: str | os.PathLike[str], predictions: Any, *, sample: str | os.PathLike[str], ids: Any = None
) -> None:
    """Write `predictions` under the header and beside the ids of the `sample` submission.

    They must be in the sample's order, unless `ids` says which row each belongs to.
    """
    sample = Path(sample).expanduser()
    if Path(path).expanduser().resolve() == sample.resolve():
        raise ValueError(f"{path} is the sample itself. Write to another file, such as submission.csv.")
    header, rows = _read_sample(sample)
    values = _as_table(predictions, header, len(rows), sample)
    if ids is not None:
        values = values[_order(ids, [row[0] for row in rows], sample)]
    wants_integers = all(cell.lstrip("-").isdigit() for row in rows for cell in row[1:])
    is_whole = (
        values.dtype.kind == "f" and (values == np.rint(values)).all() and np.abs(values).max() < 2.0**53
    )
    if wants_integers and (is_whole or values.dtype == bool):
        values = values.astype(np.int64)  # Kaggle scores the class 3.0 as wrong where it expects 3
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows([row[0], *map(str, cells)] for row, cells in zip(rows, values, strict=True))


def _read_sample(sample: Path) -> tuple[list[str], list[list[str]]]:
    files = table_files(sample)
    file = next((file for file in files if "submission" in file.name), files[0])
    with open_table(file, lambda cells: any(cells[1:]), "an id column and the columns to predict") as table:
        width = max(column + 1 for column, name in enumerate(table.header) if name)
        rows = []
        for number, row in table.rows:
            if len(row) < width or any(map(str.strip, row[width:])):
                raise KitError(
                    f"{file}, row {number}: {len(row)} cells under a header of {width}. {_AS_GIVEN}"
                )
            rows.append([cell.strip() for cell in row[:width]])
    if not rows:
        raise KitError(f"{file} has no rows. {_AS_GIVEN}")
    if len(rows) > 1 and len({row[0] for row in rows}) == 1:
        raise KitError(
            f"{file} should start with the ids, but its first column is all {rows[0][0]!r}. {_AS_GIVEN}"
        )
    return table.header[:width], rows


def _as_table(predictions: Any, header: list[str], rows: int, sample: Path) -> np.ndarray:
    values = np.asarray(predictions)
    values = values[:, None] if values.ndim == 1 else values
    if values.shape != (rows, len(header) - 1):
        are_scores = values.ndim == 2 and len(values) == rows and len(header) == 2
        raise ValueError(
            f"{sample} has {rows:,} rows of {', '.join(header[1:])}, but the predictions have the shape "
            f"{np.shape(predictions)}. "
            + ("Turn scores into classes with .argmax(1)." if are_scores else "Predict each test row once.")
        )
    if values.dtype.kind == "O":
        missing = np.array([[cell is None or cell != cell for cell in row] for row in values])
    else:
        missing = ~np.isfinite(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
    if missing.any():
        row, column = np.argwhere(missing)[0]
        raise ValueError(
            f"Prediction {row + 1} has {values[row, column]} for {header[column + 1]}. Fill it in."
        )
    return values


def _order(ids: Any, wanted: list[str], sample: Path) -> list[int]:
    given = [str(each) for each in np.asarray(ids).tolist()]
    position = {each: at for at, each in enumerate(given)}
    if len(given) != len(wanted) or len(position) != len(given):
        raise ValueError(f"`ids` should hold {len(wanted):,} different ids, one for each prediction.")
    if absent := [each for each in wanted if each not in position]:
        raise ValueError(
            f"{sample} asks for the id {absent[0]!r}, which is not among `ids` ({given[0]!r}, …)."
        )
    return [position[each] for each in wanted]
