"""The one form that every reader produces."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kit.errors import KitError

Split = tuple[np.ndarray, np.ndarray]
MAX_LABEL = 999_999


@dataclass(frozen=True, eq=False, repr=False)
class ImageData:
    """uint8 NHWC images and int64 labels. What the source lacks, such as test labels, has no rows."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    source: str
    class_names: tuple[str, ...]

    def __repr__(self) -> str:
        size = "×".join(map(str, self.x_train.shape[1:]))
        return f"{self.source}: {len(self.x_train):,} training and {len(self.x_test):,} test images of {size}"


def as_images(array: np.ndarray, where: str) -> np.ndarray:
    """Return `array` as uint8 NHWC, refusing values that the conversion would change."""
    if array.ndim not in (3, 4):
        raise KitError(f"{where} should hold images (rows × height × width), but its shape is {array.shape}.")
    if array.dtype != np.uint8:
        if not _is_whole(array, 255):
            raise KitError(f"{where} should hold whole pixel values from 0 to 255. Save it as uint8.")
        array = array.astype(np.uint8)
    if array.ndim == 3:
        array = array[..., None]
    elif array.shape[1] in (1, 3) and array.shape[3] > 4:
        array = array.transpose(0, 2, 3, 1)
    return np.require(array, requirements=["C", "W"])


def as_labels(array: np.ndarray, where: str) -> np.ndarray:
    """Return `array` as one int64 class number a row."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise KitError(f"{where} should hold one label for each image, but its shape is {array.shape}.")
    if not _is_whole(array, MAX_LABEL):
        raise KitError(f"{where} should hold class numbers: whole numbers from 0 to {MAX_LABEL:,}.")
    return array.astype(np.int64)


def labelled(images: np.ndarray, images_in: str, labels: np.ndarray, labels_in: str) -> Split:
    """Pair images with their labels. The two strings name their origins in errors."""
    images, labels = as_images(images, images_in), as_labels(labels, labels_in)
    if len(images) != len(labels):
        raise KitError(
            f"{images_in} has {len(images):,} images but {labels_in} has {len(labels):,} labels. "
            "They do not belong together: fetch both again."
        )
    return images, labels


def unlabelled(images: np.ndarray) -> Split:
    return images, np.empty(0, np.int64)


def from_splits(train: Split | None, test: Split | None, source: str) -> ImageData:
    """Join two splits, either of which may be absent. Classes are named by their numbers."""
    present = train or test
    if present is None:
        raise KitError(f"{source} holds no images.")
    absent = unlabelled(present[0][:0])
    (x_train, y_train), (x_test, y_test) = train or absent, test or absent
    if x_train.shape[1:] != x_test.shape[1:]:
        raise KitError(
            f"{source} has training images of shape {x_train.shape[1:]} but test images of shape "
            f"{x_test.shape[1:]}. They do not belong together."
        )
    classes = max(y_train.max(initial=-1), y_test.max(initial=-1)) + 1
    return ImageData(x_train, y_train, x_test, y_test, source, tuple(map(str, range(classes))))


def _is_whole(array: np.ndarray, largest: int) -> bool:
    if array.dtype.kind not in "buif":
        return False
    in_range = array.min(initial=0) >= 0 and array.max(initial=0) <= largest
    return bool(in_range and (array.dtype.kind != "f" or (array == np.rint(array)).all()))
