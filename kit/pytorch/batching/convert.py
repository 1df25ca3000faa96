"""Collate examples into a batch, and convert its values to the types that models expect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from kit.pytorch.nested import from_numpy, items_of, split

_CHANNEL_COUNTS = (1, 3, 4)
_BYTES = (torch.uint8, np.uint8)


def collate(examples: Sequence[Any]) -> Any:
    """Collate like `default_collate`, but also accept dataclasses and values such as a Path or None."""
    try:
        return default_collate(examples)  # type: ignore[arg-type]
    except TypeError:
        if (parts := split(examples[0])) is None:
            return list(examples)
    fields = zip(*map(items_of, examples), strict=True)
    return parts[1](list(map(collate, fields)))


def collate_table_rows(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Collate the rows of a Hugging Face dataset, which stores arrays as lists.

    `default_collate` would treat each position in such a list as a separate field.
    """
    return {name: _column(name, [row[name] for row in rows]) for name in rows[0]}


def is_plain_collate(function: Any) -> bool:
    """Return whether a collate function is known to keep every example."""
    return function in (None, default_collate, collate, collate_table_rows)


def _column(name: str, values: list[Any]) -> Any:
    if not isinstance(values[0], list) and not torch.is_tensor(values[0]):
        return collate(values)
    if name == "input_ids" and len(set(map(len, values))) > 1:
        raise ValueError(
            "The texts have different numbers of tokens. Pad them with a collator: `acc.batches(data, 32, "
            "collate_fn=kit.pytorch.bucketed(DataCollatorWithPadding(tokenizer)))`."
        )
    try:
        return torch.stack([torch.as_tensor(value) for value in values])
    except (TypeError, ValueError, RuntimeError):  # The values are strings, or differ in length.
        return values


def as_model_input(array: np.ndarray) -> torch.Tensor:
    """Convert an array to a tensor, with float32 in place of float64, and with integer labels as int64."""
    if array.dtype == np.float64:
        array = array.astype(np.float32)
    elif array.ndim == 1 and array.dtype.kind in "iu":
        array = array.astype(np.int64, copy=False)
    tensor: torch.Tensor = from_numpy(array)
    return tensor


def is_image(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 4 and value.dtype in _BYTES


def scale_image(tensor: torch.Tensor) -> torch.Tensor:
    """Convert uint8 images (NHWC or NCHW) to float NCHW from 0 to 1. Other tensors are returned unchanged."""
    if not is_image(tensor):
        return tensor
    if tensor.shape[3] in _CHANNEL_COUNTS and tensor.shape[1] not in _CHANNEL_COUNTS:
        tensor = tensor.permute(0, 3, 1, 2)
    # Make the result contiguous. With the permuted strides, convolutions would return channels-last tensors,
    # on which `.view` fails.
    return tensor.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
