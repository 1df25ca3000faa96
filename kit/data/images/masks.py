"""Pair images with their mask files by name, and load the masks."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from kit.data.images.cache import Pixels, load_pixels
from kit.data.images.decode import ShapeRequest
from kit.data.images.listing import ImageFile
from kit.data.names import split_of
from kit.data.targets import is_binary, mask_classes
from kit.errors import KitError

_MASK_WORD = re.compile(r"(mask|label|annotation|ann|seg|segmentation|trimap|gt|groundtruth|truth)s?")
_FILLER = re.compile(r"(image|img|photo|input|frame)s?|class|ground|png|jpe?g|tiff?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]")


def pair_masks(files: list[ImageFile]) -> tuple[dict[str, list[ImageFile]], list[ImageFile]]:
    """Return the masks that fit each image's name, and all the files that are masks.

    Two files belong together if their paths differ only in words such as "images" and "mask", or else if
    their names do within one split. The mask is the one with more words such as "mask".
    """
    if not _MASK_WORD.search("/".join(file.name for file in files).lower()):
        return {}, []
    scores, keys = {}, {}
    for file in files:
        *folders, name = file.name.split("/")
        parts = [[word.lower() for word in _WORD.findall(part)] for part in (*folders, Path(name).stem)]
        scores[file] = sum(bool(_MASK_WORD.fullmatch(word)) for part in parts for word in part)
        plain = [
            tuple(w for w in part if not (_MASK_WORD.fullmatch(w) or _FILLER.fullmatch(w))) for part in parts
        ]
        keys[file] = (*sorted(filter(None, plain[:-1])), plain[-1]), (split_of("/".join(folders)), plain[-1])
    pairs: dict[str, list[ImageFile]] = {}
    for stage in (0, 1):
        groups: dict[object, list[ImageFile]] = {}
        for file in files:
            groups.setdefault(keys[file][stage], []).append(file)
        files = []
        for group in groups.values():
            image, *others = sorted(group, key=scores.__getitem__)
            if others and scores[others[0]] > scores[image]:
                pairs[image.name] = others
            else:
                files += group
    masks = [mask for found in pairs.values() for mask in found]
    lowest = min(map(scores.__getitem__, masks), default=math.inf)
    return pairs, masks + [file for file in files if scores[file] >= lowest]


def load_masks(files: list[ImageFile], images: Pixels, source: Path) -> tuple[Pixels, tuple[str, ...]]:
    """Return the masks at the size of the images, and the names of their classes."""
    request = ShapeRequest((images.array.shape[1], images.array.shape[2]), 1, mask_white=255)
    masks = load_pixels(files, request, source)
    for name, original in masks.originals.items():
        if max(original.values) > 255:
            raise KitError(
                f"The mask {name} has colours, or values that are no class numbers from 0 to 255. Save it as "
                "a greyscale or palette PNG file, in which each pixel is the number of its class."
            )
    values = [original.values for original in masks.originals.values()]
    if is_binary(values) and any(255 in each for each in values):
        masks = load_pixels(files, replace(request, mask_white=1), source)
    return masks._replace(array=masks.array[..., 0]), mask_classes(values, source)


def check_shapes(pairs: dict[str, str], images: Pixels, masks: Pixels) -> None:
    """Refuse a mask that cannot be laid over its image. It may have another resolution."""
    for image, mask in pairs.items():
        first, second = images.originals[image], masks.originals[mask]
        if not np.isclose(first.height / first.width, second.height / second.width, rtol=0.05):
            raise KitError(
                f"{image} is {first.height}×{first.width}, but its mask {mask} is {second.height}×"
                f"{second.width}. Save both with the same size and rotation."
            )
