"""Data held in memory as arrays of equal length, from which whole batches are sliced at once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from kit.pytorch.backends import Backend
from kit.pytorch.nested import from_numpy

_CHANNEL_COUNTS = (1, 3, 4)


def require_batch_size(batch_size: int) -> None:
    if isinstance(batch_size, bool) or not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")


def scale_image(tensor: torch.Tensor) -> torch.Tensor:
    """Turn uint8 images, NHWC or NCHW, into float NCHW from 0 to 1; leave other tensors alone."""
    if tensor.dtype is not torch.uint8 or tensor.ndim != 4:
        return tensor
    if tensor.shape[3] in _CHANNEL_COUNTS and tensor.shape[1] not in _CHANNEL_COUNTS:
        tensor = tensor.permute(0, 3, 1, 2)
    # The permuted strides would make convolutions return channels-last, on which `.view` fails.
    return tensor.to(torch.float32, memory_format=torch.contiguous_format) / 255


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) or hasattr(value, "to_numpy")


def _as_column(value: Any) -> torch.Tensor | np.ndarray:
    column = value if isinstance(value, torch.Tensor) else np.asarray(value)
    if not column.ndim or (isinstance(column, np.ndarray) and column.dtype.kind not in "biufc"):
        raise TypeError(
            f"Each part of the data must be a numeric array with a row per example, but one has type "
            f"{column.dtype} and shape {tuple(column.shape)}. Encode it as numbers, or use a Dataset."
        )
    return column


def _as_tensor(array: np.ndarray) -> Any:
    """NumPy's defaults are not torch's: models take float32, and losses take int64 labels."""
    if array.dtype == np.float64:
        array = array.astype(np.float32)
    elif array.ndim == 1 and array.dtype.kind in "iu":
        array = array.astype(np.int64, copy=False)
    return from_numpy(array)


class Columns:
    def __init__(self, data: Any) -> None:
        data = data.tensors if type(data) is TensorDataset else data
        self._single = _is_array(data)
        self._keys = list(data) if isinstance(data, Mapping) else None
        parts = [data] if self._single else data.values() if self._keys else data
        self._columns = [_as_column(part) for part in parts]
        lengths = [len(column) for column in self._columns]
        if len(set(lengths)) > 1:
            raise ValueError(f"The parts of the data must have equally many rows, but have {lengths}.")
        self._rows = lengths[0]
        self.has_images = any(c.ndim == 4 and c.dtype in (torch.uint8, np.uint8) for c in self._columns)

    @staticmethod
    def can_hold(data: Any) -> bool:
        """Whether `data` is arrays, as opposed to a Dataset or a list of examples."""
        if isinstance(data, Mapping | tuple):
            return len(data) > 0
        if isinstance(data, list):
            return len(data) > 0 and all(map(_is_array, data))
        return _is_array(data) or type(data) is TensorDataset

    def __len__(self) -> int:
        return self._rows

    def move_if_room(self, backend: Backend) -> bool:
        if not backend.has_room_for(sum(column.nbytes for column in self._columns)):
            return False
        tensors = [_as_tensor(c) if isinstance(c, np.ndarray) else c for c in self._columns]
        self._columns = [tensor.to(backend.device) for tensor in tensors]
        return True

    def all_on_cpu(self) -> bool:
        return all(isinstance(column, np.ndarray) or column.is_cpu for column in self._columns)

    def take(self, index: torch.Tensor) -> Any:
        """A copy of those rows, so that a loop which changes its batch does not change the data."""
        parts = [
            _as_tensor(column[index.numpy()])
            if isinstance(column, np.ndarray)
            else column.index_select(0, index if column.is_cpu else index.to(column.device))
            for column in self._columns
        ]
        if self._keys:
            return dict(zip(self._keys, parts, strict=True))
        return parts[0] if self._single else tuple(parts)
