"""The kit's layers, behind functions so that Keras is not imported before `setup`."""

from __future__ import annotations

from typing import Any


def crop_and_flip(*, padding: int = 4, flip: bool = True) -> Any:
    """A layer that, in training, shifts each image by up to `padding` pixels and mirrors half of them."""
    from kit.keras.augmentation import CropAndFlip

    return CropAndFlip(padding, flip)
