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
    rows, channels, height, width = images.shape
    lots = torch.rand(rows, 3, device=images.device, dtype=torch.float32)
    starts = (lots[:, :2] * (2 * padding + 1)).long().clamp(max=2 * padding)
    down = starts[:, :1] + torch.arange(height, device=images.device)
    across = starts[:, 1:] + torch.arange(width, device=images.device)
    if flip:
        across = torch.where(lots[:, 2:] < 0.5, width + 2 * padding - 1 - across, across)
    padded = F.pad(images, (int(padding),) * 4)
    padded = padded.gather(2, down[:, None, :, None].expand(-1, channels, -1, padded.shape[3]))
    return padded.gather(3, across[:, None, None, :].expand(-1, channels, height, -1))
