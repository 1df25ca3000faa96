"""Turn a list of examples into tensors on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np
import torch

from kit.pytorch import Accelerator
from kit.pytorch.backends.devices import resolve_device
from kit.pytorch.nested import fields_of, from_numpy, items_of, map_leaves, split

__all__ = ["concat_examples", "converter", "to_device"]

Device: TypeAlias = Accelerator | torch.device | str | int | None
Converter: TypeAlias = Callable[..., Any]


class Collated(list[Any]):
    """The columns of a batch from a DataLoader, which must not be mistaken for a list of examples."""


def as_device(device: Device) -> torch.device | None:
    if isinstance(device, Accelerator):
        return device.device
    if isinstance(device, int):  # As in Chainer: a GPU's number, or -1 for the CPU.
        device = "cpu" if device < 0 else f"cuda:{device}"
    if isinstance(device, str):
        return torch.device(resolve_device(device) if device in ("auto", "tpu") else device)
    return device


def to_device(device: Device, x: Any) -> Any:
    """Move tensors and arrays, in any nesting. `None` leaves them as they are."""
    target = as_device(device)
    if target is None:
        return x

    def move(leaf: Any) -> Any:
        leaf = from_numpy(leaf)
        return leaf.to(target) if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(move, x)


def concat_examples(batch: Any, device: Device = None, padding: Any = None) -> Any:
    """Stack examples that are tensors, arrays or scalars, or tuples, dicts or dataclasses of those.

    With `padding` their shapes may differ. It is one fill value, or one for each place or key.
    """
    if isinstance(batch, Collated):
        return to_device(device, tuple(batch))
    if fields_of(batch) is not None:  # Collated already.
        return to_device(device, batch)
    if len(batch) == 0:
        raise ValueError("The batch is empty, so there is nothing to concatenate.")
    return to_device(device, _concat(batch, padding))


def _concat(examples: Any, padding: Any) -> Any:
    if isinstance(examples, torch.Tensor):
        return examples
    first = examples[0]
    if isinstance(first, Mapping):
        by_key = padding if isinstance(padding, Mapping) else dict.fromkeys(first, padding)
        return {key: _concat([example[key] for example in examples], by_key.get(key)) for key in first}
    if _has_parts(first) and (parts := split(first)):
        count, items = len(parts[0]), list(map(items_of, examples))
        if isinstance(padding, Mapping):
            padding = [padding.get(name) for name in fields_of(first) or ()]
        fills = padding if isinstance(padding, tuple | list) else [padding] * count
        if len(fills) != count or any(len(item) != count for item in items):
            raise ValueError(f"Every example, and a tuple of padding values, must have {count} parts.")
        columns = list(map(_concat, zip(*items, strict=True), fills))
        return tuple(columns) if isinstance(first, list) else parts[1](columns)
    if isinstance(first, str | bytes | PurePath | None) or (
        isinstance(first, list) and not _is_numbers(first)
    ):
        return list(examples)
    if isinstance(first, int | float | np.generic):
        # Python floats become float32, as torch has it, so that they suit a model's weights.
        return torch.tensor(examples) if type(first) in (int, float) else from_numpy(np.asarray(examples))
    return _stack([torch.as_tensor(from_numpy(example)) for example in examples], padding)


def _has_parts(example: Any) -> bool:
    """A list is a row of numbers, or of like arrays, unless it mixes kinds as `[image, label]` does."""
    if not isinstance(example, list):
        return True
    kinds = {(isinstance(item, str), *getattr(item, "shape", ())) for item in example}
    return len(kinds) > 1 or any(torch.is_tensor(item) and item.numel() > 1 for item in example)


def _is_numbers(items: list[Any]) -> bool:
    return not items or not isinstance(items[0], str | Mapping)


def _stack(tensors: Sequence[torch.Tensor], padding: Any) -> torch.Tensor:
    shapes = {tuple(tensor.shape) for tensor in tensors}
    if len(shapes) == 1:
        return torch.stack(list(tensors))
    if padding is None or len(set(map(len, shapes))) > 1:
        raise ValueError(
            f"Examples of different shapes cannot be stacked: {sorted(shapes)[:3]}. If only their sizes "
            "differ, pad them: `converter=functools.partial(concat_examples, padding=0)`."
        )
    padded = tensors[0].new_full((len(tensors), *map(max, zip(*shapes, strict=True))), padding)
    for row, tensor in zip(padded, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return padded


def converter() -> Callable[[Converter], Converter]:
    """Decorate a function `(batch, device)`, so that its `device` is always a `torch.device` or None."""

    def decorate(function: Converter) -> Converter:
        @functools.wraps(function)
        def convert(batch: Any, device: Device = None, *args: Any, **kwargs: Any) -> Any:
            return function(batch, as_device(device), *args, **kwargs)

        return convert

    return decorate
