"""Random crops and flips of a whole batch, on its device."""

from __future__ import annotations

import torch
import torch.nn.functional as F


def crop_and_flip(images: torch.Tensor, *, padding: int = 4, flip: bool = True) -> torch.Tensor:
    """Shift each NCHW image by up to `padding` pixels, filling with zeros, and mirror half of them.

    The random numbers are drawn on the device and no shape depends on them, so XLA compiles once.
    """
    if not isinstance(images, torch.Tensor) or images.ndim != 4:
        found = f"{type(images).__name__} of shape {tuple(getattr(images, 'shape', ()))}"
        raise ValueError(f"crop_and_flip takes a tensor of shape (N, C, H, W), not a {found}.")
    if images.shape[3] in (1, 3) and images.shape[1] not in (1, 3, 4):
        raise ValueError(
            f"The shape {tuple(images.shape)} has the channels last. Pass `images.permute(0, 3, 1, 2)`."
        )
    if not 0 <= padding < min(images.shape[2:]) or padding != int(padding):
        raise ValueError(
            f"padding is {padding!r}. Give a whole number of pixels, less than the images' side."
        )
    if not padding and not flip:
        return images
    lots = torch.rand(3, len(images), 1, 1, 1, device=images.device, dtype=torch.float32)
    images = F.pad(images, (int(padding),) * 4)
    for axis in (2, 3):
        images = _cropped(images, axis, (lots[axis - 1] * (2 * padding + 1)).floor(), 2 * int(padding))
    return torch.where(lots[0] < 0.5, images.flip(3), images) if flip else images


def _cropped(images: torch.Tensor, axis: int, starts: torch.Tensor, spare: int) -> torch.Tensor:
    """Halve the spare pixels until none is left. XLA would run `gather` one element at a time."""
    while spare:
        step = (spare + 1) // 2
        length, is_far, spare = images.shape[axis] - step, starts >= step, spare - step
        images = torch.where(is_far, images.narrow(axis, step, length), images.narrow(axis, 0, length))
        starts = torch.where(is_far, starts - step, starts)
    return images
