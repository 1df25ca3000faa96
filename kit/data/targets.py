"""The four kinds of target: their arrays, the names of their columns, and how they are stratified."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from kit.errors import KitError

TARGETS = ("class", "multilabel", "regression", "mask")
MAX_LABEL = 999_999
IGNORED = 255  # Beside other class numbers, this value marks the pixels of a mask that have no class.
_BINS = 10
_FORMS = {
    "class": f"one label for each image, as class numbers from 0 to {MAX_LABEL:,}",
    "multilabel": "a row of 0 and 1 for each image",
    "regression": "a finite number, or a row of them, for each image",
    "mask": "a mask for each image, with class numbers from 0 to 255",
}


def is_whole(array: np.ndarray, largest: int) -> bool:
    if array.dtype.kind not in "buif":
        return False
    in_range = array.min(initial=0) >= 0 and array.max(initial=0) <= largest
    return bool(in_range and (array.dtype.kind != "f" or (array == np.rint(array)).all()))


def as_labels(array: np.ndarray, where: str, target: str) -> np.ndarray:
    """Return `array` in the shape and type that `ImageData` has for the target."""
    if array.ndim in (2, 4) and 1 in array.shape[1::2]:
        array = array.squeeze(-1 if array.shape[-1] == 1 else 1)
    fits = {
        "class": array.ndim == 1 and is_whole(array, MAX_LABEL),
        "multilabel": array.ndim in (1, 2) and is_whole(array, 1),
        "regression": array.ndim in (1, 2) and array.dtype.kind in "buif" and np.isfinite(array).all(),
        "mask": array.ndim == 3 and is_whole(array, 255),
    }
    if not fits[target]:
        advice = next(
            (f' If it holds {_FORMS[each]}, pass target="{each}".' for each in fits if fits[each]), ""
        )
        raise KitError(f"{where} should hold {_FORMS[target]}. Its shape is {array.shape}.{advice}")
    if target in ("class", "mask"):
        return array.astype(np.int64 if target == "class" else np.uint8)
    return (array[:, None] if array.ndim == 1 else array).astype(np.float32)


def is_binary(values: Collection[Collection[int]]) -> bool:
    """Return whether masks have only a foreground and a background, given the values in each mask."""
    return all(set(each) <= {0, 1} or set(each) <= {0, 255} for each in values)


def mask_classes(values: Collection[Collection[int]], where: object) -> tuple[str, ...]:
    """Name the classes of masks, given the values in each mask."""
    if is_binary(values):
        return "0", "1"
    used = {value for each in values for value in each} - {IGNORED}
    if len(used) > 32 and max(used) >= 240:
        raise KitError(
            f"The masks in {where} have {len(used)} shades of grey, so their edges seem to be blended. Save "
            "them with one value for each class, for example by comparing them with a threshold."
        )
    return tuple(map(str, range(max(used) + 1)))


def strata(labels: np.ndarray) -> np.ndarray:
    """Return a group for each row, such that a split is fair if it has its share of every group.

    The group is a row's class, its rarest label, the decile of its first number, or its mask's last class.
    """
    if labels.ndim == 1:
        return labels
    if labels.ndim > 2:
        return np.array([mask[mask != IGNORED].max(initial=0) for mask in labels])
    if is_whole(labels, 1):
        return np.where(labels.any(1), np.where(labels, labels.sum(0), np.inf).argmin(1), -1)
    return np.searchsorted(np.sort(labels[:, 0]), labels[:, 0]) * _BINS // len(labels)
