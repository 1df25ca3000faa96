"""Crop and flip a whole batch of images at random, on the batch's device."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F


def crop_and_flip(
    images: torch.Tensor, targets: torch.Tensor | None = None, *, padding: int = 4, flip: bool = True
) -> Any:
    """Augment a batch of images with random shifts and horizontal flips.

    Each image is padded with zeros and cropped back to its size at a random position. The random numbers are
    drawn on the images' device, and no shape depends on them, so XLA compiles this function only once.

    Args:
        images: A tensor of shape (N, C, H, W).
        targets: The batch's targets. Masks, of shape (N, H, W) or (N, C, H, W), move with their images, and
            are padded with class 0. Targets with one or two dimensions are returned unchanged.
        padding: The largest shift in each direction, in pixels. It must be smaller than the height and the
            width.
        flip: Whether each image is mirrored from left to right with a probability of 0.5.

    Returns:
        The augmented images, with the same shape and on the same device. With `targets`, the result is the
        pair of images and targets.

    Raises:
        ValueError: `images` is not a four-dimensional tensor or has its channels last, the masks have
            another size, or `padding` is out of range or not a whole number.

    Example:
        >>> import torch
        >>> from kit.pytorch import crop_and_flip
        >>> crop_and_flip(torch.rand(8, 3, 32, 32), padding=4).shape
        torch.Size([8, 3, 32, 32])
        >>> images = torch.tensor([1, 2, 3, 4]).expand(100, 1, 4, 4)
        >>> crop_and_flip(images, padding=0)[:, 0, 0].unique(dim=0)  # The distinct top rows.
        tensor([[1, 2, 3, 4],
                [4, 3, 2, 1]])
    """
    if not isinstance(images, torch.Tensor) or images.ndim != 4:
        found = f"{type(images).__name__} of shape {tuple(getattr(images, 'shape', ()))}"
        raise ValueError(f"crop_and_flip takes a tensor of shape (N, C, H, W), not a {found}.")
    if images.shape[3] in (1, 3) and images.shape[1] not in (1, 3, 4):
        raise ValueError(
            f"The images have the shape {tuple(images.shape)}, with the channels last, but crop_and_flip "
            "needs (N, C, H, W). Pass `images.permute(0, 3, 1, 2)`."
        )
    if not 0 <= padding < min(images.shape[2:]) or padding != int(padding):
        raise ValueError(
            "padding must be a whole number of pixels, at least 0 and smaller than the images' height and "
            f"width, not {padding!r}."
        )
    has_masks = getattr(targets, "ndim", 0) > 2
    if (
        targets is not None
        and has_masks
        and (len(targets), *targets.shape[-2:]) != (len(images), *images.shape[2:])
    ):
        raise ValueError(
            f"The masks have the shape {tuple(targets.shape)}, and the images {tuple(images.shape)}. Give "
            "masks of shape (N, H, W) or (N, C, H, W)."
        )
    if padding or flip:
        draws = torch.rand(3, len(images), 1, 1, 1, device=images.device, dtype=torch.float32)
        images = _moved(images, draws, int(padding), flip)
        if targets is not None and has_masks:
            masks = _moved(targets[:, None] if targets.ndim == 3 else targets, draws, int(padding), flip)
            targets = masks[:, 0] if targets.ndim == 3 else masks
    return images if targets is None else (images, targets)


def _moved(images: torch.Tensor, draws: torch.Tensor, padding: int, flip: bool) -> torch.Tensor:
    images = F.pad(images, (padding,) * 4)
    for axis in (2, 3):
        images = _cropped(images, axis, (draws[axis - 1] * (2 * padding + 1)).floor(), 2 * padding)
    return torch.where(draws[0] < 0.5, images.flip(3), images) if flip else images


def _cropped(images: torch.Tensor, axis: int, starts: torch.Tensor, spare: int) -> torch.Tensor:
    """Remove `spare` pixels along an axis, so that each image begins at its own offset in `starts`.

    Each iteration removes half of the remaining pixels, choosing one of two slices for each image. A `gather`
    would be simpler, but XLA runs it one element at a time.
    """
    while spare:
        step = (spare + 1) // 2
        length, is_far, spare = images.shape[axis] - step, starts >= step, spare - step
        images = torch.where(is_far, images.narrow(axis, step, length), images.narrow(axis, 0, length))
        starts = torch.where(is_far, starts - step, starts)
    return images
