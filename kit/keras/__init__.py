"""Train Keras 3 models on any accelerator. Keras is imported by `setup`, not by importing this package."""

from typing import Any

from kit.keras.runtime import Runtime
from kit.keras.start import setup

__all__ = ["Runtime", "crop_and_flip", "dashboard", "setup"]


# These two are functions, because defining a subclass of Keras's would import Keras before `setup` has run.
def dashboard(title: str = "") -> Any:
    """Create a Keras callback that shows training progress, speed and learning curves.

    In a notebook the dashboard updates in place. Elsewhere it prints plain lines. It replaces Keras's
    progress bar in `runtime.fit`. It also works with `model.fit`, where you should pass `verbose=0`.

    Args:
        title: The heading of the dashboard.

    Returns:
        A callback for the `callbacks` list of `fit`.
    """
    from kit.keras.live import DashboardCallback

    return DashboardCallback(title)


def crop_and_flip(*, padding: int = 4, flip: bool = True) -> Any:
    """Create a layer that augments images with random shifts and horizontal flips.

    During training, the layer pads each image with zeros, crops it back to its original size at a random
    position, and mirrors it with probability 0.5. Each image gets its own position and flip. Outside
    training, the layer returns its input unchanged. To load a saved model that contains this layer, call
    `kit.keras.setup()` first. To move masks with their images, call the layer yourself, as in
    `images, masks = layer(images, masks, training=True)`.

    Args:
        padding: The largest shift in each direction, in pixels. 0 turns shifting off.
        flip: Whether to mirror images at random. Turn it off for digits and text.

    Returns:
        A Keras layer for batches of shape (N, H, W, C).

    Raises:
        ValueError: If `padding` is negative or not a whole number. The layer also raises it when it is built,
            if the height or width is unknown or not larger than `padding`.
    """
    from kit.keras.augmentation import CropAndFlip

    return CropAndFlip(padding, flip)
