"""In-memory data as columns, which are arrays of equal length. A whole batch is sliced from each at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from kit.pytorch.batching.convert import as_model_input, is_image
from kit.pytorch.nested import items_of, split

# A list of arrays with the same shape is read as examples if it is longer than this. If it is at most half as
# long, it probably holds fields.
_MOST_FIELDS = 8


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) or hasattr(value, "to_numpy")


def _lists_fields(arrays: list[Any]) -> bool:
    """Guess whether a list of arrays holds fields, as in `[inputs, labels]`, rather than examples."""
    lengths = {array.shape[:1] for array in arrays}
    if len(arrays) > _MOST_FIELDS and min(array.ndim for array in arrays) > 1:
        return False  # For example, a list of images that all have the same height.
    if len({(str(getattr(array, "dtype", None)), array.shape[1:]) for array in arrays}) > 1:
        return len(lengths) == 1 or len(arrays) <= _MOST_FIELDS // 2
    if len(lengths) > 1 or len(arrays) > _MOST_FIELDS or (arrays[0].shape or [0])[0] <= len(arrays):
        return False
    raise ValueError(
        f"A list of {len(arrays)} arrays of shape {tuple(arrays[0].shape)} is ambiguous. If they are fields, "
        "such as inputs and targets, pass them as a tuple. If they are examples, stack them into one array."
    )


def _as_column(value: Any) -> Any:
    """Convert a field to a numeric array, or to a list if it holds items such as file names or boxes."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], str):
        return list(value)
    if not isinstance(value, torch.Tensor):
        try:
            value = np.asarray(value)
        except ValueError:  # The items have different shapes.
            return list(value)
    if value.ndim and (isinstance(value, torch.Tensor) or value.dtype.kind in "biufc"):
        return value
    if value.ndim == 1:
        return value.tolist()
    raise _not_numeric(f"one has type {value.dtype} and shape {tuple(value.shape)}")


def _not_numeric(found: str) -> TypeError:
    return TypeError(
        f"The data must consist of numeric arrays with one row per example, but {found}. Encode the values "
        "as numbers, or use a Dataset."
    )


class Columns:
    def __init__(self, data: Any) -> None:
        self.columns: list[Any] = []
        self._assemble = self._take_apart(dict(data) if isinstance(data, Mapping) else data)
        lengths = [len(column) for column in self.columns]
        if len(set(lengths)) > 1:
            raise ValueError(
                "All arrays in the data must have the same number of rows, but their lengths are "
                f"{lengths}. Pass arrays with one row per example."
            )
        if all(isinstance(column, list) for column in self.columns):
            raise _not_numeric("it contains no numeric array")
        self._rows, self._takers = lengths[0], list(map(_taker, self.columns))
        self.has_images = any(map(is_image, self.columns))

    def _take_apart(self, data: Any, is_outermost: bool = True) -> Callable[[list[Any]], Any]:
        """Add the columns of `data`, and return a function that arranges their rows in the same structure."""
        parts = None if isinstance(data, list) else split(data)
        # A nested tuple of plain values is one column, like a list.
        if parts is None or (not is_outermost and type(data) is tuple and not any(map(_is_array, data))):
            self.columns.append(_as_column(data))
            at = len(self.columns) - 1
            return lambda taken: taken[at]
        rebuild, fields = parts[1], [self._take_apart(item, False) for item in parts[0]]
        if is_outermost and not any(map(split, parts[0])):
            return rebuild
        return lambda taken: rebuild([field(taken) for field in fields])

    @classmethod
    def of(cls, data: Any) -> Columns | None:
        """Return the data as columns, or None for a Dataset or a list of examples that has to be collated."""
        if isinstance(data, Columns):
            return data
        if type(data) is TensorDataset:
            return cls(data.tensors)
        if isinstance(data, list):
            if not data or not all(map(_is_array, data)):
                return None
            if _lists_fields(data):
                return cls(tuple(data))
            # Examples of different shapes cannot be stacked.
            with contextlib.suppress(RuntimeError, ValueError):
                return cls(torch.stack(data) if isinstance(data[0], torch.Tensor) else np.stack(data))
            return None
        is_dataset = isinstance(data, Dataset) or (
            hasattr(data, "__getitem__") and not isinstance(data, Mapping | tuple)
        )
        return cls(data) if _is_array(data) or (not is_dataset and items_of(data)) else None

    def __len__(self) -> int:
        return self._rows

    @property
    def nbytes(self) -> int:
        return sum(getattr(column, "nbytes", 0) for column in self.columns)

    def all_on_cpu(self) -> bool:
        return all(isinstance(c, np.ndarray) or getattr(c, "is_cpu", False) for c in self.columns)

    def take(self, index: torch.Tensor) -> Any:
        """Return a copy of the given rows, so that a loop that changes its batch does not change the data."""
        return self._assemble([take(index) for take in self._takers])


def _taker(column: Any) -> Callable[[torch.Tensor], Any]:
    if isinstance(column, list):
        return lambda index: [column[row] for row in index.tolist()]
    if isinstance(column, np.ndarray):
        return lambda index: as_model_input(column[index.numpy()])
    if column.is_cpu:
        return partial(column.index_select, 0)
    return lambda index: column.index_select(0, index.to(column.device))


def can_slice(dataset: Any) -> bool:
    # Accept only the exact types, because a subclass may transform its examples.
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and all(t.layout is torch.strided for t in dataset.tensors)


def slice_rows(dataset: Any, indices: Any) -> list[torch.Tensor]:
    """Return the default collation's batch, but index each tensor once instead of once per example."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    rows = torch.from_numpy(np.asarray(indices, np.int64))
    try:
        return [t.index_select(0, rows) if t.is_cpu else t[rows].contiguous() for t in dataset.tensors]
    except IndexError:  # `index_select` rejects negative indices, so fall back to slower indexing.
        return [tensor[rows].contiguous() for tensor in dataset.tensors]
