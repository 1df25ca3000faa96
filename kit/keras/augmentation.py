"""A layer that crops and flips each image at random.

Keras's RandomCrop draws one position for the whole batch (`get_random_transformation`):
https://github.com/keras-team/keras/blob/v3.13.2/keras/src/layers/preprocessing/image_preprocessing/random_crop.py
"""

from __future__ import annotations

from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("kit")
class CropAndFlip(keras.layers.Layer):
    def __init__(self, padding: int = 4, flip: bool = True, seed: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        if padding < 0 or padding != int(padding):
            raise ValueError(f"padding is {padding!r}. Set it to a whole number of pixels, 0 or more.")
        self.padding, self.flip, self.seed = int(padding), flip, seed
        self.generator = keras.random.SeedGenerator(seed)

    def build(self, shape: tuple[Any, ...]) -> None:
        if len(shape) != 4 or None in shape[1:3] or min(shape[1:3]) <= self.padding:
            raise ValueError(
                "crop_and_flip needs images of shape (N, H, W, C), where H and W are fixed and larger than "
                f"the padding of {self.padding}, but got {shape}. Check the model's input shape, or reduce "
                "the padding."
            )

    def call(self, images: Any, masks: Any = None, training: bool = False) -> Any:
        if masks is not None and tuple(masks.shape[1:3]) != tuple(images.shape[1:3]):
            raise ValueError(
                f"The masks have the shape {tuple(masks.shape)}, and the images {tuple(images.shape)}. Give "
                "masks of shape (N, H, W) or (N, H, W, C)."
            )
        if training and (self.padding or self.flip):
            shape = (3, ops.shape(images)[0], 1, 1, 1)
            draws = keras.random.uniform(shape, dtype="float32", seed=self.generator)
            images = self._moved(images, draws)
            if masks is not None:
                is_flat = len(masks.shape) == 3
                masks = self._moved(masks[..., None], draws)[..., 0] if is_flat else self._moved(masks, draws)
        return images if masks is None else (images, masks)

    def _moved(self, images: Any, draws: Any) -> Any:
        padding = self.padding
        images = ops.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
        for axis in (1, 2):
            images = _cropped(images, axis, ops.floor(draws[axis] * (2 * padding + 1)), 2 * padding)
        return ops.where(draws[0] < 0.5, ops.flip(images, 2), images) if self.flip else images

    def compute_output_shape(self, images_shape: Any, masks_shape: Any = None) -> Any:
        return images_shape if masks_shape is None else (images_shape, masks_shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "padding": self.padding, "flip": self.flip, "seed": self.seed}


def _cropped(images: Any, axis: int, starts: Any, spare: int) -> Any:
    """Remove `spare` pixels along `axis`, so that each image begins at its own position in `starts`.

    Each round removes half of the remaining spare pixels from one end or the other. This needs only
    elementwise selections, which accelerators run faster than a gather.
    """
    whole = (slice(None),) * axis
    while spare:
        step = (spare + 1) // 2
        is_far, spare = starts >= step, spare - step
        images = ops.where(is_far, images[(*whole, slice(step, None))], images[(*whole, slice(-step))])
        starts = ops.where(is_far, starts - step, starts)
    return images
