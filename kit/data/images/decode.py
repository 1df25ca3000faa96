"""Decode images and masks of any size into pixels of a given shape."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from kit.data.archives import check_memory
from kit.errors import KitError

AUTO_SIDE = 64
_METADATA = {"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"}
_ORIENTATION = 0x0112
# Pillow's exif_transpose is not used, because it also rewrites the EXIF data, which raises for some cameras.
# See https://github.com/python-pillow/Pillow/issues/7839
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Shape = tuple[int, int, int]  # height, width, channels


class Original(NamedTuple):
    """What a file held before it was resized."""

    height: int
    width: int
    channels: int
    peak: float | None = None  # The largest value, if the image has more than 8 bits.
    white: float | None = None  # The value that stood for white in such an image.
    values: Sequence[int] = ()  # The different values in a mask.


class Decoded(NamedTuple):
    original: Original
    pixels: bytes


class ShapesSeen:
    """Tracks the largest number of channels so far, and a file name for each of the first two image sizes."""

    def __init__(self) -> None:
        self.channels = 0
        self.sizes: dict[tuple[int, int], str] = {}

    def add(self, original: Original, name: str) -> ShapesSeen:
        self.channels = max(self.channels, original.channels)
        if len(self.sizes) < 2:
            self.sizes.setdefault(original[:2], name)
        return self


@dataclass(frozen=True)
class ShapeRequest:
    """The size and channels that `load` was asked for. Unspecified values are derived from all the images."""

    size: tuple[int, int] | str | None
    channels: int | None
    max_value: float | None = None
    mask_white: int | None = None  # This is set for masks. It is the class number that the value 255 becomes.

    @classmethod
    def of(cls, image_size: Any, channels: Any, max_value: Any) -> ShapeRequest:
        if max_value is not None and not 0 < max_value < math.inf:
            raise ValueError(
                f"max_value is {max_value!r}. Give the value that stands for white, such as 4095."
            )
        if channels not in (None, 1, 3):
            raise ValueError(f"channels is {channels!r}. Give 1 for grey or 3 for colour.")
        white = max_value and float(max_value)
        if image_size is None or (isinstance(image_size, str) and image_size == "auto"):
            return cls(image_size, channels, white)
        sides = image_size if isinstance(image_size, tuple | list) else (image_size, image_size)
        if len(sides) != 2 or not all(np.issubdtype(type(side), np.integer) and side > 0 for side in sides):
            raise ValueError(
                f'image_size is {image_size!r}. Give a number of pixels, a (height, width) or "auto".'
            )
        return cls((int(sides[0]), int(sides[1])), channels, white)

    def shape_for(self, seen: ShapesSeen) -> Shape:
        channels = self.channels or seen.channels
        if isinstance(self.size, tuple):
            return (*self.size, channels)
        (first, name), *others = seen.sizes.items()
        if self.size == "auto" and (others or max(first) > AUTO_SIDE):
            return AUTO_SIDE, AUTO_SIDE, channels
        if others:
            (second, other), *_ = others
            raise KitError(
                f"The images differ in size: {name} is {first[0]}×{first[1]} and {other} is "
                f"{second[0]}×{second[1]}. Give one size for all, such as image_size={AUTO_SIDE}."
            )
        return (*first, channels)

    def check_depth(self, originals: dict[str, Original]) -> None:
        """Refuse images of more than 8 bits if their format does not tell which value is white."""
        peaks = [
            (each.peak / each.white, each.peak, name)
            for name, each in originals.items()
            if each.peak and each.white
        ]
        # A camera with 12 bits uses only a sixteenth of the values that a file with 16 bits can hold.
        if (
            peaks
            and not self.max_value
            and (max(peaks)[0] > 1 or sorted(peaks)[len(peaks) // 2][0] <= 1 / 16)
        ):
            share, peak, name = max(peaks)
            raise KitError(
                f"The images have over 8 bits, and would come out too {'bright' if share > 1 else 'dark'}. "
                f"The largest value is {peak:g}, in {name}. Pass the value that stands for white, such as "
                "max_value=4095 for 12 bits."
            )


def decode_image(image: Image.Image, shape: Shape, request: ShapeRequest) -> Decoded:
    width, height = image.size
    is_deep_colour = image.mode in ("RGB", "RGBA") and re.search(";16[BLN]", str(getattr(image, "tile", "")))
    # A JPEG decodes faster at 1/2 to 1/8 of its size. Twice the target size leaves enough detail to resize.
    is_reduced = not request.mask_white and image.draft(None, (2 * max(shape[:2]),) * 2)
    # Load before reading the orientation. A PNG may store its EXIF data after the pixels, and Pillow rotates
    # a TIFF while loading it. See `TiffImageFile.load_end` in
    # https://github.com/python-pillow/Pillow/blob/13.0.0/src/PIL/TiffImagePlugin.py
    image.load()
    if not is_reduced:
        width, height = image.size
    orientation = _orientation(image)
    facts: dict[str, Any] = {}
    if request.mask_white:
        numbers = _class_numbers(image)
        facts["values"] = np.unique(numbers)[-257:].tolist()
        image = Image.fromarray(np.where(numbers == 255, request.mask_white, numbers).astype(np.uint8))
    elif is_deep_colour:
        if request.max_value not in (None, 65535):
            raise ValueError("only the top 8 of its 16 bits of colour can be read; save it with 8 bits")
        facts.update(peak=256 * int(np.asarray(image)[..., :3].max()) or 255, white=65535)
    elif image.mode.startswith(("I", "F")):
        # Pillow's `convert` clips values above 255 instead of scaling them. See
        # https://github.com/python-pillow/Pillow/issues/3159
        values, white = np.asarray(image), request.max_value or (1 if image.mode == "F" else 65535)
        if not values.min() >= 0:
            raise ValueError("it has negative or missing values")
        facts.update(peak=float(values.max()), white=white)
        image = Image.fromarray(np.rint(values * np.float32(255 / white)).clip(0, 255).astype(np.uint8))
    image = _as_grey_or_colour(image)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
        width, height = (height, width) if orientation > 4 else (width, height)
    if request.mask_white:  # Blending would invent classes along the edges.
        image = image.resize((shape[1], shape[0]), Image.Resampling.NEAREST)
    return Decoded(Original(height, width, len(image.mode), **facts), _resized(image, shape).tobytes())


def _class_numbers(image: Image.Image) -> np.ndarray:
    """Return the class number of each pixel of a mask. A colour, or any other value, becomes 256."""
    if image.mode == "P" and not (image.format == "GIF" and _is_grey(image)):  # GIF renumbers its greys.
        return np.asarray(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        values = values // 257 if np.isin(values, (0, 65535)).all() else values
        return np.where(np.isin(values, range(256)), values, 256).astype(np.int16)
    if image.format == "JPEG":  # Its compression blurs the values, so only black and white can be restored.
        values = np.asarray(image.convert("L"))
        is_clear = np.mean((values > 63) & (values < 192)) < 0.02 and not 0 < values.max() < 192
        return (values > 127) * 255 if is_clear else np.full(values.shape, 256)
    if image.mode == "L":
        return np.asarray(image)
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA"), np.int16), 2, 0)
    if alpha.min() < 255:  # The mask was painted on a transparent layer.
        shown = (red[alpha > 0], green[alpha > 0], blue[alpha > 0])
        return alpha if all(len(np.unique(each)) < 2 for each in shown) else np.full(alpha.shape, 256)
    return np.where((red == green) & (green == blue), red, 256)


def _orientation(image: Image.Image) -> Any:
    if image.format == "TIFF" or not image.info.keys() & _METADATA:
        return None
    try:
        return image.getexif().get(_ORIENTATION)
    except Exception:  # Only the EXIF data is damaged, so use the pixels unrotated, as viewers do.
        return None


def _is_grey(image: Image.Image) -> bool:
    palette = image.getpalette() if image.mode in ("P", "PA") else None
    return palette[::3] == palette[1::3] == palette[2::3] if palette else image.mode in ("1", "L", "LA")


def _as_grey_or_colour(image: Image.Image) -> Image.Image:
    mode = "L" if _is_grey(image) else "RGB"
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        # Transparent pixels become white. Their stored colour is arbitrary, and often equals the foreground.
        image, paper = image.convert("RGBA"), Image.new(mode, image.size, "white")
        paper.paste(image, mask=image)
        return paper
    return image if image.mode == mode else image.convert(mode)


def _resized(image: Image.Image, shape: Shape) -> Image.Image:
    height, width, channels = shape
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3.0)
    return image if len(image.mode) == channels else image.convert("L" if channels == 1 else "RGB")


def resize_array(images: np.ndarray, request: ShapeRequest, source: str) -> np.ndarray:
    """Convert images that were loaded as an array to the requested size and channels."""
    rows, height, width, channels = images.shape
    shape = request.shape_for(ShapesSeen().add(Original(height, width, channels), source))
    if shape == (height, width, channels):
        return images
    if channels not in (1, 3, 4):
        raise KitError(f"{source} has images of {channels} channels. Load it without image_size or channels.")
    if shape[2] == 4:
        shape = (*shape[:2], 3)
    check_memory(rows * int(np.prod(shape)), f"{source} at {shape[0]}×{shape[1]}")
    result = np.empty((rows, *shape), np.uint8)
    for row, pixels in enumerate(images):
        image = _as_grey_or_colour(Image.fromarray(pixels[..., 0] if channels == 1 else pixels))
        result[row] = np.asarray(_resized(image, shape)).reshape(shape)
    return result
