"""Take nested containers apart and rebuild them: torch's pytree nodes, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from kit.pytorch import private
from kit.pytorch.moving import move_model


def split(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """Return a container's items and a function that builds the same kind of container from new items.

    Return None if `value` is a leaf, which means that it is not a container.
    """
    kind = type(value)
    if kind is torch.Tensor or kind is int or kind is PackedSequence:
        return None
    if kind is tuple or kind is list:
        return list(value), kind
    # pytree would rebuild a state dict without its `_metadata`. See `_ordereddict_unflatten` in
    # https://github.com/pytorch/pytorch/blob/v2.9.0/torch/utils/_pytree.py
    if kind is not OrderedDict and (node := private.pytree_node(value)):
        items, context = node.flatten_fn(value)
        return list(items), lambda others: node.unflatten_fn(others, context)
    if isinstance(value, list):
        return list(value), kind
    fields = fields_of(value)
    return None if fields is None else (list(fields.values()), partial(_refilled, value, list(fields)))


def items_of(value: Any) -> list[Any]:
    """Return a container's items, or an empty list for a leaf."""
    parts = split(value)
    return parts[0] if parts else []


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the items of a mapping, a namedtuple or a dataclass by name, or None for any other value."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _refilled(container: Any, names: list[Any], items: list[Any]) -> Any:
    is_mapping = isinstance(container, Mapping)
    # Copying the container preserves its type and its other attributes.
    result = {} if is_mapping and not isinstance(container, MutableMapping) else copy.copy(container)
    for name, item in zip(names, items, strict=True):
        if is_mapping:
            result[name] = item
        else:
            object.__setattr__(result, name, item)  # This also works for a frozen dataclass.
    return result


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild `value` with `function` applied to everything in it that is not a container."""
    parts = split(value)
    return function(value) if parts is None else parts[1]([map_leaves(function, item) for item in parts[0]])


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    else:
        for item in items_of(value):
            yield from tensors_in(item)


def from_numpy(leaf: Any) -> Any:
    """Convert a numeric NumPy array to a tensor. Any other value is returned unchanged."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.from_numpy(np.require(leaf, leaf.dtype.newbyteorder("="), ["C", "W"]))
    return leaf


def _identity(tensor: torch.Tensor) -> Any:
    """Return a key that is equal for tied weights, which a state dict holds as separate tensor objects."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return id(tensor)
    # On XLA, views have no offset or strides to tell them apart, so `fetch` finds the tied ones.
    return id(tensor) if tensor.device.type == "xla" else private.view_of(tensor)


def to_cpu(value: Any) -> Any:
    """Return a copy on the CPU that later training cannot change. Tied tensors stay tied in the copy."""
    tensors = {_identity(tensor): tensor for tensor in tensors_in(value)}
    copies = {key: t.detach().to("cpu", copy=True) for key, t in tensors.items() if t.device.type != "xla"}
    if lazy := [key for key in tensors if key not in copies]:
        from kit.pytorch.xla.backend import fetch

        copies.update(zip(lazy, fetch([tensors[key] for key in lazy]), strict=True))

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.Module):
            return _module_on_cpu(leaf)
        return copies[_identity(leaf)] if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(copy_leaf, value)


def _module_on_cpu(module: torch.nn.Module) -> torch.nn.Module:
    """Copy the weights straight to the CPU, because the device may have no room for a second set."""
    plain = (torch.Tensor, torch.nn.Parameter)
    tensors = [each for each in (*module.parameters(), *module.buffers()) if type(each) in plain]
    memo: dict[int, Any] = {}
    for old, new in zip(tensors, to_cpu(tensors), strict=True):
        memo[id(old)] = new if type(old) is torch.Tensor else torch.nn.Parameter(new, old.requires_grad)
    return move_model(copy.deepcopy(module, memo), torch.device("cpu"))
