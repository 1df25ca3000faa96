"""Sliders for exploring an autoencoder.

The images for every slider position are computed in advance, in one batch. Moving a slider therefore never
compiles, never accesses a device from the widgets' thread, and still works after the model has been retrained
or deleted.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kit.display import frontend
from kit.display.images import Row, images_figure
from kit.display.pictures import show_explorer, show_figure

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.figure import Figure

POSITIONS = 11
_MOST_NOISY_IMAGES = 8


def _apply(name: str, function: Callable[[Any], Any], batch: np.ndarray) -> np.ndarray:
    from kit.display.arrays import to_numpy

    result = to_numpy(function(batch))
    if result.shape[:1] != batch.shape[:1]:
        raise ValueError(
            f"{name} got {len(batch)} rows and returned the shape {result.shape}. Return a row for each."
        )
    return result


def _show_slider(description: str, labels: Sequence[str], draw: Callable[[int], Figure]) -> None:
    if frontend.has_controls():
        import ipywidgets as widgets

        options = [(label, position) for position, label in enumerate(labels)]
        slider = widgets.SelectionSlider(options=options, value=POSITIONS // 2, description=description)
        slider.layout.width = "420px"
        show_explorer([slider], draw)


def blend_slider(
    first: Any,
    second: Any,
    encode: Callable[[Any], Any],
    decode: Callable[[Any], Any],
    *,
    path: str | os.PathLike[str] | None = None,
) -> None:
    """Interpolate between two images in an autoencoder's latent space.

    The figure shows 11 steps from one image to the other, above a plain cross-fade of their pixels for
    comparison. An interactive notebook also gets a slider. All steps are computed at once, so moving the
    slider does not run the model.

    Args:
        first, second: Two images of the same shape, as arrays or tensors.
        encode: A function from a batch of images to a batch of latent codes. It receives a float32 NumPy
            array in the layout of the given images, with uint8 values scaled to the range 0 to 1.
        decode: A function from a NumPy batch of latent codes to a batch of images.
        path: An image file to save the figure to.

    Raises:
        ValueError: The images differ in shape, or a function does not return one result per input.

    Example:
        >>> import kit
        >>> images = kit.data.load("mnist", sample=True).x_test
        >>> def encode(batch):
        ...     return batch[:, ::2, ::2]
        >>> def decode(codes):
        ...     return codes.repeat(2, axis=1).repeat(2, axis=2)
        >>> kit.display.blend_slider(images[0], images[1], encode, decode, path="blend.png")
        [picture] a blend of two images: saved as blend.png
    """
    import numpy as np

    from kit.display.arrays import to_floats, to_pixels

    first, second = to_floats(first), to_floats(second)
    if first.shape != second.shape:
        raise ValueError(
            f"The images have the shapes {first.shape} and {second.shape}. Pass two of one shape."
        )
    pair = np.stack([first, second])
    ends = to_pixels(pair)
    weights = np.linspace(0, 1, POSITIONS, dtype=np.float32)

    def between(two: np.ndarray) -> np.ndarray:
        return np.stack([(1 - weight) * two[0] + weight * two[1] for weight in weights])

    decoded = to_pixels(_apply("decode", decode, between(_apply("encode", encode, pair))).clip(*_range(pair)))
    faded = between(ends)
    labels = [f"{weight:.0%}" for weight in weights]
    rows = [Row(decoded, "codes mixed", [[label] for label in labels]), Row(faded, "pixels mixed")]
    show_figure(lambda: images_figure(rows, side=0.7), "a blend of two images", path)

    def draw(position: int) -> Figure:
        images = np.empty(4, object)  # The decoder's pictures may have another size.
        images[:] = [ends[0], decoded[position], faded[position], ends[1]]
        captions = [["first"], ["codes mixed"], ["pixels mixed"], ["second"]]
        return images_figure([Row(images, captions=captions)], side=1.5)

    _show_slider("Blend", labels, draw)


def _range(images: np.ndarray) -> tuple[float, float]:
    return min(0.0, float(images.min())), max(1.0, float(images.max()))


def noise_slider(
    images: Any,
    restore: Callable[[Any], Any],
    *,
    max_noise: float = 0.5,
    seed: int = 0,
    path: str | os.PathLike[str] | None = None,
) -> None:
    """Show how well a denoising model restores images as the Gaussian noise on them grows.

    The figure shows the first image at 11 noise levels. An interactive notebook also gets a slider that shows
    the first eight images. All levels are computed at once, so moving the slider does not run the model.

    Args:
        images: A batch of images, as uint8 or as floats from 0 to 1.
        restore: A function from a batch of noisy images to a batch of restored images. It receives a float32
            NumPy array with values from 0 to 1, in the layout of `images`.
        max_noise: The standard deviation of the strongest noise.
        seed: The seed of the noise.
        path: An image file to save the figure to.

    Raises:
        ValueError: `max_noise` is not above 0, the images are floats outside the range 0 to 1, or `restore`
            does not return one image per input.

    Example:
        >>> import kit
        >>> images = kit.data.load("mnist", sample=True).x_test
        >>> kit.display.noise_slider(images, lambda noisy: noisy.round(), path="noise.png")
        [picture] an image restored from growing noise: saved as noise.png
    """
    import numpy as np

    from kit.display.arrays import to_floats, to_pixels

    if not 0 < max_noise < np.inf:
        raise ValueError(f"max_noise must be above 0, not {max_noise}. Pixels run from 0 to 1: try 0.5.")
    clean = to_floats(images[:_MOST_NOISY_IMAGES])
    originals = to_pixels(clean)
    if _range(clean) != (0, 1):
        raise ValueError("noise_slider needs uint8 images or floats from 0 to 1. Normalise inside restore.")
    levels = np.linspace(0, max_noise, POSITIONS, dtype=np.float32)
    noise = np.random.default_rng(seed).standard_normal(clean.shape, dtype=np.float32)
    batch = np.concatenate([(clean + level * noise).clip(0, 1) for level in levels])
    noisy = np.stack(np.split(to_pixels(batch), POSITIONS))
    restored = np.stack(np.split(to_pixels(_apply("restore", restore, batch).clip(0, 1)), POSITIONS))
    labels = [f"{level:.2f}" if max_noise >= 0.1 else f"{level:.2g}" for level in levels]
    rows = [Row(noisy[:, 0], "with noise", [[label] for label in labels]), Row(restored[:, 0], "restored")]
    show_figure(lambda: images_figure(rows, side=0.7), "an image restored from growing noise", path)

    def draw(position: int) -> Figure:
        named = {"original": originals, "with noise": noisy[position], "restored": restored[position]}
        return images_figure([Row(pixels, name) for name, pixels in named.items()])

    _show_slider("Noise", labels, draw)
