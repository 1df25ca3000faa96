"""Turn batches and examples into bytes, to send them to another process or to compare them."""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Any:
    return torch.empty(0, dtype=dtype).set_(torch.from_numpy(data).untyped_storage(), 0, shape, strides)


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


class _Packer(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch would copy the whole tensor of which this one may be a single row.
        if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and value.numel():
            dense = value if value.is_contiguous() else value.clone()
            return _tensor, (_bytes_of(dense), value.dtype, value.shape, dense.stride())
        return super().reducer_override(value)


def pack(value: Any, take_buffer: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
    """Return what `pickle.loads` reverses. If `take_buffer` is given, it gets the arrays' memory uncopied."""
    _Packer(file := io.BytesIO(), 5, take_buffer).dump(value)
    return file.getvalue()


class _Values(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            return list, (_bytes_of(value.detach().cpu().to_dense().contiguous()),)
        try:
            return list, (() if callable(value) else value.__reduce_ex__(5),)
        except (TypeError, pickle.PicklingError):
            return list, ()


def checksum(value: Any) -> int:
    """Return a number that is the same in every process for equal data."""
    pickler = _Values(file := io.BytesIO(), 5)
    pickler.fast = True  # Otherwise the bytes would show which of the equal objects are identical.
    pickler.dump(value)
    return zlib.crc32(file.getbuffer())
