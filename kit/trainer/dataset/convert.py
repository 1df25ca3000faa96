"""Turn a list of examples into tensors on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np
import torch

from kit.pytorch import Accelerator
from kit.pytorch.devices import resolve_device
from kit.pytorch.nested import fields_of, from_numpy, items_of, map_leaves, split

__all__ = ["Converter", "concat_examples", "converter", "to_device"]

Device: TypeAlias = Accelerator | torch.device | str | int | None
ConverterFunction: TypeAlias = Callable[..., Any]


class Collated(list[Any]):
    """The tensors of a batch that a DataLoader has collated. The type tells them from a list of examples."""


class Converter:
    """The base class for a converter that has settings or state. A plain function works as well.

    A subclass implements `__call__(batch, device)`, which turns a list of examples into the model's input.
    The updater and the Evaluator pass a `torch.device` or None as `device`.
    """

    def __call__(self, batch: Any, device: torch.device | None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, batch, device).")


def as_device(device: Device) -> torch.device | None:
    if isinstance(device, Accelerator):
        return device.device
    if isinstance(device, int):  # As in Chainer, this is a GPU index, or -1 for the CPU.
        device = "cpu" if device < 0 else f"cuda:{device}"
    if isinstance(device, str):
        return torch.device(resolve_device(device) if device in ("auto", "tpu") else device)
    return device


def to_device(device: Device, x: Any) -> Any:
    """Move tensors and NumPy arrays to a device.

    Args:
        device: A device name, a `torch.device`, an `Accelerator`, a GPU index, or -1 for the CPU. With None,
            `x` is returned unchanged.
        x: A tensor or array, or tuples, lists, dicts and dataclasses that contain them.

    Returns:
        The same structure with its tensors on the device. Numeric arrays become tensors.
    """
    target = as_device(device)
    if target is None:
        return x

    def move(leaf: Any) -> Any:
        leaf = from_numpy(leaf)
        return leaf.to(target) if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(move, x)


def concat_examples(batch: Any, device: Device = None, padding: Any = None) -> Any:
    """Stack a list of examples into a batch. This is the default converter.

    Args:
        batch: A list of examples. An example is a tensor, an array or a scalar, or a tuple, list, dict or
            dataclass of those, which are its fields. A list of numbers inside it is one array, and so is an
            example that is a list of numbers if there is `padding`.
        device: The device for the result, in any form that `to_device` accepts. None does not move it.
        padding: A fill value that pads examples of different sizes to the largest size. For a separate value
            for each field, pass a tuple or dict. With None, all shapes must be equal.

    Returns:
        A batch with the structure of one example, in which each tensor has a new first dimension. Python
        floats become float32. Strings and paths are collected in lists.

    Raises:
        ValueError: If the list is empty, if the examples have different numbers of fields, or if their shapes
            differ and cannot be padded.

    Example:
        >>> import torch
        >>> from kit.trainer.dataset import concat_examples
        >>> concat_examples([(torch.tensor([1, 2]), 0), (torch.tensor([3]), 1)], padding=-1)
        (tensor([[ 1,  2],
                [ 3, -1]]), tensor([0, 1]))
    """
    if isinstance(batch, Collated):
        return to_device(device, tuple(batch))
    if fields_of(batch) is not None:  # The batch is already collated.
        return to_device(device, batch)
    if len(batch) == 0:
        raise ValueError("The batch is empty. Pass concat_examples a list with at least one example.")
    if isinstance(batch[0], list) and (padding is None or not all(map(np.isscalar, batch[0]))):
        batch = [tuple(example) for example in batch]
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
            raise ValueError(
                f"The first example has {count} parts. Every other example must have as many, and so must "
                "`padding` if it is a tuple. If each example is one sequence, pad them: "
                "`converter=functools.partial(concat_examples, padding=0)`."
            )
        columns = list(map(_concat, zip(*items, strict=True), fills))
        return tuple(columns) if isinstance(first, list) else parts[1](columns)
    if isinstance(first, str | bytes | PurePath | None) or (
        isinstance(first, list) and not _is_numbers(first)
    ):
        return list(examples)
    if isinstance(first, int | float | np.generic):
        # Python floats become float32, which is PyTorch's default and matches a model's weights.
        return torch.tensor(examples) if type(first) in (int, float) else from_numpy(np.asarray(examples))
    return _stack([torch.as_tensor(from_numpy(example)) for example in examples], padding)


def _has_parts(example: Any) -> bool:
    """Return whether a value may consist of separate fields, instead of being one array.

    A list counts as one array unless it mixes kinds of items, as `[image, label]` does, or contains a tensor
    with several elements.
    """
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


def converter() -> Callable[[ConverterFunction], ConverterFunction]:
    """Return a decorator for writing your own converter.

    A converter is a function `(batch, device)` that turns a list of examples into the model's input. After
    decoration, it accepts any device that `to_device` accepts, and your function always receives a
    `torch.device` or None.

    Returns:
        The decorator.

    Example:
        >>> import torch
        >>> from kit.trainer.dataset import converter
        >>> @converter()
        ... def as_floats(batch, device):
        ...     return torch.tensor(batch, dtype=torch.float32, device=device)
        >>> as_floats([1, 2], -1)
        tensor([1., 2.])
    """

    def decorate(function: ConverterFunction) -> ConverterFunction:
        @functools.wraps(function)
        def convert(batch: Any, device: Device = None, *args: Any, **kwargs: Any) -> Any:
            return function(batch, as_device(device), *args, **kwargs)

        return convert

    return decorate
