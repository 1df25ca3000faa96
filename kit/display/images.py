"""Rows of pictures with captions."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kit.display.pictures import LITERAL, new_figure, show_figure
from kit.display.text import shorten, width

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.figure import Figure

MAX_IMAGES = 400
_GAP = 0.07  # All lengths are in inches.
_LINE = 0.16
_LETTER = 0.072


@dataclass(frozen=True)
class Row:
    pixels: np.ndarray
    name: str = ""
    captions: Sequence[Sequence[str]] = ()  # The lines above each picture.


def wrap_rows(rows: Sequence[Row], columns: int) -> list[Row]:
    """Wrap rows of equal length, so that the pictures of one example stay below each other."""
    starts = range(0, len(rows[0].pixels), columns)
    return [Row(r.pixels[i : i + columns], r.name, r.captions[i : i + columns]) for i in starts for r in rows]


def images_figure(rows: Sequence[Row], title: str = "", *, side: float = 0.8) -> Figure:
    """Draw rows of images. They share one Axes, because one Axes per image is ten times slower."""
    names = [shorten(row.name, 24) for row in rows]
    title = shorten(title, 100)
    left = _GAP + (max(map(width, names)) * _LETTER + 0.15 if any(names) else 0)
    heads = [_LINE * max(map(len, row.captions), default=0) for row in rows]
    top = 0.36 if title else _GAP
    across = max(left + max(len(row.pixels) for row in rows) * (side + _GAP), width(title) * 0.09 + 0.2)
    height = top + sum(heads) + len(rows) * (side + _GAP)
    figure = new_figure(across, height)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    axes.text(_GAP, 0.18, title, va="center", size=10, weight="bold", **LITERAL)
    letters = int((side + _GAP) / 0.058)
    for row, name, head in zip(rows, names, heads, strict=True):
        top += head
        axes.text(left - 0.1, top + side / 2, name, ha="right", va="center", size=9, **LITERAL)
        for column, image in enumerate(row.pixels):
            x, y = left + column * (side + _GAP) + side / 2, top + side / 2
            dy, dx = (side / 2 * length / max(image.shape[:2]) for length in image.shape[:2])
            extent = (x - dx, x + dx, y + dy, y - dy)
            blur = "nearest" if max(image.shape[:2]) <= 128 else "antialiased"
            axes.imshow(image, cmap="gray", vmin=0, vmax=1, extent=extent, origin="upper", interpolation=blur)
            if row.captions:
                caption = "\n".join(shorten(line, letters) for line in row.captions[column])
                axes.text(x, top - 0.03, caption, ha="center", va="bottom", size=8, **LITERAL)
        top += side + _GAP
    axes.set(xlim=(0, across), ylim=(height, 0), aspect="auto")
    return figure


def show_images(
    images: Any,
    labels: Any = None,
    *,
    class_names: Sequence[str] | None = None,
    target: str | None = None,
    title: str = "",
    limit: int = 10,
    columns: int = 10,
    path: str | os.PathLike[str] | None = None,
) -> None:
    """Show the first images of a batch, or compare several batches row by row.

    Outside a notebook, a line of text is printed in place of the figure.

    Args:
        images: A batch as an array or tensor of shape (N, H, W), (N, H, W, C) or (N, C, H, W), or a list of
            images. Normalised images are rescaled for display. A dict of batches gives one named row per
            batch.
        labels: A class, a row of 0 and 1, or a row of numbers to show above each image, or a mask to show
            below it. An empty array counts as no labels.
        class_names: The names to show in place of integer labels, or the names of the columns.
        target: The kind of the labels, as in `ImageData.target`. By default, their shape and values tell.
        title: The title of the figure.
        limit: The number of images to show from each batch. A figure holds at most 400 images.
        columns: The number of images per row. It has no effect on a dict of batches.
        path: An image file to save the figure to.

    Raises:
        TypeError: `images` is not an array, tensor or list of numbers.
        ValueError: The images have an unsupported shape, there are too few labels, a label has no class name,
            or `limit` or `columns` is out of range.

    Example:
        >>> import kit
        >>> data = kit.data.load("mnist", sample=True)
        >>> kit.display.show_images(data.x_train, data.y_train, title="Digits", path="digits.png")
        [picture] Digits: saved as digits.png
    """
    from kit.display.arrays import first_images, to_numpy
    from kit.display.targets import describe, overlay, target_of

    batches = images if isinstance(images, Mapping) else {"": images}
    if not batches:
        raise ValueError("There are no images to show. Pass a batch, or a dict of names and batches.")
    if columns < 1 or not 1 <= limit * len(batches) <= MAX_IMAGES:
        raise ValueError(
            f"A figure holds 1 to {MAX_IMAGES} images in 1 or more columns. Change limit or columns."
        )
    pixels = {str(name): first_images(batch, limit) for name, batch in batches.items()}
    first = next(iter(pixels.values()))
    captions, masks = [], []
    if labels is not None and len(labels):
        shown = to_numpy(labels[: len(first)])
        if len(shown) < len(first):
            raise ValueError(f"There are {len(shown)} labels for {len(first)} images. Pass one for each.")
        if (target := target_of(shown, class_names, target)) == "mask":
            masks = [overlay(first, shown)]
        else:
            captions = [describe(label, class_names, target) for label in shown]
    rows = [Row(batch, name, captions if batch is first else ()) for name, batch in pixels.items()]
    rows[1:1] = [Row(batch, "mask") for batch in masks]
    if not isinstance(images, Mapping):
        rows = wrap_rows(rows, columns)
    show_figure(lambda: images_figure(rows, title), title or ", ".join(pixels) or "images", path)
