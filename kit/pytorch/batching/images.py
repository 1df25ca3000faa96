"""Decide which uint8 images of a batch are scaled. A target is never scaled unless the user asks for it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch

from kit.pytorch.batching.calling import label_name
from kit.pytorch.batching.convert import is_image, scale_image
from kit.pytorch.nested import fields_of, items_of, map_tensors, split, tensors_in

# True means the model's input. A sequence holds the positions or the names of a batch's items.
Scaling: TypeAlias = bool | Literal["all"] | Sequence[int | str]
_MASK = re.compile(r"(^|_)masks?$")


def _items(batch: Any) -> dict[Any, Any]:
    return dict(fields_of(batch) or enumerate(items_of(batch) or [batch]))


def _inputs(items: dict[Any, Any]) -> list[Any]:
    """Return the keys of the items that are certain to be an input."""
    if 0 in items:
        return [0]
    pictures = [key for key, item in items.items() if any(each.ndim == 4 for each in tensors_in(item))]
    return pictures if len(pictures) == 1 and not label_name({pictures[0]: None}) else []


def _chosen(items: dict[Any, Any], asked: Scaling, used: set[int] | None = None) -> list[Any]:
    if asked == "all":
        return list(items)
    if isinstance(asked, list | tuple) and all(key in items for key in asked):
        return list(asked)
    if asked not in (True, False):
        raise ValueError(
            f'scale_images must be True, False, "all" or a list of the batch\'s items {list(items)}, not '
            f"{asked!r}."
        )
    items = {key: item for key, item in items.items() if asked and not _MASK.search(str(key))}
    images = [
        key
        for key, item in items.items()
        if any(is_image(each) and (used is None or id(each) in used) for each in tensors_in(item))
    ]
    if unknown := [key for key in images if key not in _inputs(items)]:
        first = next((key for key in images if key != unknown[-1]), None)
        raise ValueError(
            f"The batch's item {unknown[-1]!r} is four-dimensional uint8 data, which could be masks or "
            f"images. For masks, which must keep their numbers, pass "
            f"`scale_images={False if first is None else [first]}`. For images, which become floats from 0 "
            'to 1, pass `scale_images="all"`.'
        )
    return images


def scaled(batch: Any, asked: Scaling) -> Any:
    """Return the batch with the images that are `asked` for as floats from 0 to 1, in NCHW layout."""
    items, parts = _items(batch), split(batch)
    if not (chosen := _chosen(items, asked)):
        return batch
    if parts is None:
        return map_tensors(scale_image, batch)
    wanted = {at for at, key in enumerate(items) if key in chosen}
    return parts[1](
        [map_tensors(scale_image, item) if at in wanted else item for at, item in enumerate(parts[0])]
    )


def images_among(inputs: Any, batch: Any, asked: Scaling) -> tuple[bool, ...]:
    """Say for each tensor of `inputs`, which were taken from `batch`, whether `scaled` would scale it."""
    items, tensors = _items(batch), list(tensors_in(inputs))
    chosen = _chosen(items, asked, set(map(id, tensors)))
    images = {id(each) for key in chosen for each in tensors_in(items[key])}
    return tuple(id(tensor) in images for tensor in tensors)


def scale_where(inputs: Any, are_images: Sequence[bool]) -> Any:
    """Scale the tensors that `images_among` has chosen."""
    flags = iter(are_images)

    def scale(tensor: torch.Tensor) -> torch.Tensor:
        return scale_image(tensor) if next(flags) else tensor

    return map_tensors(scale, inputs) if any(are_images) else inputs
