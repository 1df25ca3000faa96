"""Batches and checkpoints are tensors inside any nesting of tuples, lists and mappings."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from kit.pytorch.backends.moving import move_model


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild `value` with `function` applied to everything in it that is not a container."""
    kind = type(value)
    if kind is torch.Tensor:
        return function(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*(map_leaves(function, item) for item in value))
    if isinstance(value, Mapping):
        # A copy keeps the type and its attributes, such as a state dict's `_metadata`.
        result = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            result[key] = map_leaves(function, item)
        return result
    return function(value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def count_rows(batch: Any) -> int:
    """The length of the batch's first tensor; 1 for a batch that holds none."""
    return next((tensor.shape[0] for tensor in tensors_in(batch) if tensor.ndim), 1)


def select_rows(batch: Any, rows: int, chosen: slice) -> Any:
    """Slice whatever has one entry for each of the batch's `rows`: tensors, and lists of names or ids."""
    if isinstance(batch, torch.Tensor):
        return batch[chosen] if batch.ndim and len(batch) == rows else batch
    if isinstance(batch, Mapping):
        return {key: select_rows(item, rows, chosen) for key, item in batch.items()}
    if not isinstance(batch, tuple | list):
        return batch
    if len(batch) == rows and next(tensors_in(batch), None) is None:
        return batch[chosen]
    items = [select_rows(item, rows, chosen) for item in batch]
    return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)


def from_numpy(leaf: Any) -> Any:
    """A tensor for a numeric array; anything else as it is."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.from_numpy(np.require(leaf, leaf.dtype.newbyteorder("="), ["C", "W"]))
    return leaf


def to_cpu(value: Any) -> Any:
    """A copy on the CPU that later training does not change."""
    fetched = {}
    if lazy := [tensor for tensor in tensors_in(value) if tensor.device.type == "xla"]:
        from kit.pytorch.backends.xla import fetch

        fetched = dict(zip(map(id, lazy), fetch(lazy), strict=True))

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.Module):
            return move_model(copy.deepcopy(leaf), torch.device("cpu"))
        if isinstance(leaf, torch.Tensor):
            return fetched[id(leaf)] if id(leaf) in fetched else leaf.detach().to("cpu", copy=True)
        return leaf

    return map_leaves(copy_leaf, value)


def to_portable(value: Any) -> Any:
    """As `to_cpu`, and without NumPy values, which plain `torch.load` refuses."""
    return map_leaves(
        lambda leaf: leaf.item() if isinstance(leaf, np.generic) else from_numpy(leaf), to_cpu(value)
    )
