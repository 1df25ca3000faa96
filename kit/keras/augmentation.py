"""Random crops and flips as a layer. Keras's RandomCrop cuts a whole batch at one place."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("kit")
class CropAndFlip(keras.layers.Layer):
    def __init__(self, padding: int = 4, flip: bool = True, seed: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        if padding < 0 or padding != int(padding):
            raise ValueError(f"padding is {padding!r}. Give a whole number of pixels, 0 or more.")
        self.padding, self.flip, self.seed = int(padding), flip, seed
        self.generator = keras.random.SeedGenerator(seed)

    def build(self, shape: tuple[Any, ...]) -> None:
        if len(shape) != 4 or None in shape[1:3] or min(shape[1:3]) <= self.padding:
            raise ValueError(
                f"crop_and_flip takes images of shape (N, H, W, C), with H and W fixed and above its "
                f"padding of {self.padding}, but got {shape}."
            )

    def call(self, images: Any, training: bool = False) -> Any:
        if not training or not (self.padding or self.flip):
            return images
        padding, (height, width) = self.padding, images.shape[1:3]
        lots = keras.random.uniform((ops.shape(images)[0], 3), dtype="float32", seed=self.generator)
        starts = ops.minimum(ops.cast(lots[:, :2] * (2 * padding + 1), "int32"), 2 * padding)
        down = starts[:, :1] + ops.arange(height, dtype="int32")
        across = starts[:, 1:2] + ops.arange(width, dtype="int32")
        if self.flip:
            across = ops.where(lots[:, 2:] < 0.5, width + 2 * padding - 1 - across, across)
        padded = ops.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
        padded = ops.take_along_axis(padded, down[:, :, None, None], axis=1)
        cropped = ops.take_along_axis(padded, across[:, None, :, None], axis=2)
        return ops.reshape(cropped, (-1, *images.shape[1:]))  # TensorFlow loses the static shape

    def compute_output_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "padding": self.padding, "flip": self.flip, "seed": self.seed}
