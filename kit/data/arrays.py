"""`ImageData`, which every image reader returns, and the checks and splits of its arrays."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kit.data.targets import as_labels, is_binary, is_whole, mask_classes, strata
from kit.errors import KitError

Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class ImageData:
    """An image dataset as NumPy arrays, as `load` returns it.

    Images are uint8 arrays of shape (examples, height, width, channels). Anything that the source lacks,
    such as test labels, is an array of length 0. Images and masks that come from image files are read-only
    and mapped from a cache on disk, so they can be larger than memory. The labels depend on `target`:

    - "class": int64 indices into `class_names`, of shape (examples,).
    - "multilabel": float32 rows of 0 and 1, of shape (examples, classes).
    - "regression": float32 rows of shape (examples, columns).
    - "mask": uint8 class numbers, of shape (examples, height, width). The value 255 marks pixels to ignore.

    Attributes:
        x_train, y_train: The training images and their labels.
        x_test, y_test: The test images and their labels.
        source: A description of where the data came from.
        class_names: The name of each class, or the title of each column of numbers.
        target: The kind of the labels: "class", "multilabel", "regression" or "mask".
        x_val, y_val: The validation images and their labels. They are empty unless the source has a
            validation split, or you have called `split`. If image files have a validation split but no test
            split, it becomes the test split.
        train_ids, val_ids, test_ids: The id of each image, if the data came from image files, and otherwise
            None. An id is the image's name as written in the CSV file, or else its path inside the dataset.
        test_sizes: The height and width of each test image's file if the target is "mask", and otherwise
            None.
        sample_submission: The path of the sample submission that was found with the data, or None.
        skipped: A dict with the name of each file that was left out, and the reason.

    Example:
        >>> import kit
        >>> data = kit.data.load("mnist", sample=True)
        >>> data.x_train.shape, data.x_train.dtype, data.y_train.shape
        ((5000, 28, 28, 1), dtype('uint8'), (5000,))
        >>> data = data.split(0.1)
        >>> len(data.x_train), len(data.x_val), len(data.x_test)
        (4500, 500, 1000)
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    source: str
    class_names: tuple[str, ...]
    _: KW_ONLY
    target: str = "class"
    x_val: np.ndarray = field(default_factory=lambda: np.empty((0, 0, 0, 0), np.uint8))
    y_val: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    train_ids: np.ndarray | None = None
    val_ids: np.ndarray | None = None
    test_ids: np.ndarray | None = None
    test_sizes: np.ndarray | None = None
    sample_submission: Path | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    _separator: str = " "  # This stood between an image's labels in the CSV file.
    _encoding: str | None = None  # The CSV files were read with this.
    _is_stratified: bool = False  # True if the training images are already in `stratified_order`.

    def __repr__(self) -> str:
        size = "×".join(map(str, self.x_train.shape[1:]))
        validation = f", {len(self.x_val):,} validation" if len(self.x_val) else ""
        counts = f"{len(self.x_train):,} training{validation} and {len(self.x_test):,} test images"
        skipped = f" ({len(self.skipped):,} left out: see .skipped)" if self.skipped else ""
        names = ", ".join(self.class_names[:8]) + (", …" if len(self.class_names) > 8 else "")
        target = "" if self.target == "class" else f", with {self.target} targets ({names})"
        return f"{self.source}: {counts} of {size}{target}{skipped}"

    def split(self, share: float = 0.1, *, labelled_test: bool = False) -> ImageData:
        """Fill a missing validation or test split with images from the training split.

        The same images are chosen every time, and each class keeps its proportion. Test images are kept even
        if they have no labels, as in a competition.

        Args:
            share: The fraction of the training images to move to each missing split.
            labelled_test: If True, test images without labels are replaced by training images, so that the
                test split can be scored.

        Returns:
            A new `ImageData` with training, validation and test images.

        Raises:
            ValueError: `share` is not between 0 and 0.5.
            KitError: There are too few training images to split.
        """
        if not 0 < share < 0.5:
            raise ValueError(f"share is {share!r}. Give a fraction between 0 and 0.5, such as 0.1.")
        data = self
        if not len(data.x_train):
            data = with_rows(data, "train", data.x_test, data.y_test, data.test_ids)
            data = with_rows(data, "test", data.x_test[:0], data.y_test[:0], None)
        count = max(1, round(share * len(data.x_train)))
        for name in ("test", "val"):
            needs_labels = len(data.y_train) and (labelled_test or name == "val")
            if not len(getattr(data, f"y_{name}" if needs_labels else f"x_{name}")):
                data = hold_out_rows(data, name, count)
        return data if len(data.y_train) else replace(data, y_val=data.y_train, y_test=data.y_train)


def with_rows(data: ImageData, split: str, x: np.ndarray, y: np.ndarray, ids: np.ndarray | None) -> ImageData:
    fields: dict[str, Any] = {f"x_{split}": x, f"y_{split}": y, f"{split}_ids": ids}
    return replace(data, **fields)


def stratified_order(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return a shuffled order in which each class is spread evenly, so that any slice is stratified.

    `keys` holds a random sort key for each row, which decides the order within its class.
    """
    by_class = np.lexsort((keys, labels))
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    places = (np.arange(len(labels)) - starts.repeat(counts) + 0.5) / counts.repeat(counts)
    # Break ties randomly. Otherwise, classes of equal size would alternate in a fixed order, and a strided
    # slice could contain only one class.
    return by_class[np.lexsort((fixed_permutation(len(labels)), places))]


def fixed_permutation(count: int) -> np.ndarray:
    # NumPy guarantees that RandomState's output never changes, so a split stays the same after an upgrade.
    return np.random.RandomState(0).permutation(count)


def hold_out_rows(data: ImageData, split: str, count: int) -> ImageData:
    """Move `count` training images to another split.

    Images that are already in `stratified_order` are sliced, so a memory-mapped array stays on disk.
    """
    rows = len(data.x_train)
    if count >= rows:
        raise KitError(
            f"{data.source} has too few images to hold out a validation or test split. Add more images."
        )
    parts: list[Any] = [slice(rows - count), slice(rows - count, rows)]
    if not data._is_stratified:
        order = stratified_order(
            strata(data.y_train) if len(data.y_train) else np.zeros(rows), fixed_permutation(rows)
        )
        parts = [order[part] for part in parts]
    x, y, ids = data.x_train, data.y_train, data.train_ids
    for name, part in zip(("train", split), parts, strict=True):
        data = with_rows(data, name, x[part], y[part] if len(y) else y, None if ids is None else ids[part])
    return replace(data, _is_stratified=True, test_sizes=None if split == "test" else data.test_sizes)


def as_images(array: np.ndarray, where: str) -> np.ndarray:
    """Return `array` as uint8 NHWC. Booleans, and floats from 0 to 1, are scaled to 0–255."""
    if array.ndim not in (3, 4):
        raise KitError(f"{where} should hold images (rows × height × width), but its shape is {array.shape}.")
    if array.dtype.kind in "bf" and 0 <= array.min(initial=0) <= array.max(initial=0) <= 1:
        array = np.rint(np.multiply(array, 255, dtype=np.float32)).astype(np.uint8)
    elif array.dtype != np.uint8:
        if not is_whole(array, 255):
            raise KitError(
                f"{where} should hold whole pixel values from 0 to 255, or floats from 0 to 1. "
                "Save it before it is normalised."
            )
        array = array.astype(np.uint8)
    if array.ndim == 3:
        array = array[..., None]
    elif array.shape[1] in (1, 3) and array.shape[3] > 4:
        array = array.transpose(0, 2, 3, 1)
    return np.require(array, requirements=["C", "W"])


def labelled(
    images: np.ndarray, images_in: str, labels: np.ndarray, labels_in: str, target: str = "class"
) -> Split:
    """Check that images and labels match, and pair them. The two strings name their sources in errors."""
    images, labels = as_images(images, images_in), as_labels(labels, labels_in, target)
    if len(images) != len(labels):
        raise KitError(
            f"{images_in} has {len(images):,} images but {labels_in} has {len(labels):,} labels. Each image "
            "needs one label. Check that both come from the same dataset, or fetch them again."
        )
    if target == "mask" and labels.shape[1:] != images.shape[1:3]:
        raise KitError(f"{labels_in} has the shape {labels.shape}. Give each mask the size of its image.")
    return images, labels


def unlabelled(images: np.ndarray) -> Split:
    return images, np.empty(0, np.int64)


def from_splits(
    train: Split | None, test: Split | None, source: str, val: Split | None = None, target: str = "class"
) -> ImageData:
    """Join the splits, any of which may be absent. Classes are named by their numbers."""
    present = train or test
    if present is None:
        raise KitError(f"{source} holds no images.")
    absent = unlabelled(present[0][:0])
    (x_train, y_train), (x_test, y_test), (x_val, y_val) = train or absent, test or absent, val or absent
    for name, images in (("test", x_test), ("validation", x_val)):
        if x_train.shape[1:] != images.shape[1:]:
            raise KitError(
                f"{source} has training images of shape {x_train.shape[1:]} but {name} images of shape "
                f"{images.shape[1:]}. Save both splits with the same image shape."
            )
    if present[0][:1000].max(initial=0) == 1 == present[0].max():
        raise KitError(
            f"{source} has only the pixel values 0 and 1, which are both black on the scale from 0 to 255. "
            "If 1 means white, multiply them by 255."
        )
    labels = [y_train, y_val, y_test]
    if target == "mask":
        values = [np.unique(mask).tolist() for y in labels for mask in y]
        classes = mask_classes(values, source)
        y_train, y_val, y_test = (y.clip(0, 1) if is_binary(values) else y for y in labels)
    elif target == "class":
        classes = tuple(map(str, range(max(y.max(initial=-1) for y in labels) + 1)))
    elif len(widths := {y.shape[1] for y in labels if len(y)}) == 1:
        classes = tuple(map(str, range(widths.pop())))
    else:
        raise KitError(
            f"{source} needs labels with the same number of columns in every split. Save it again."
        )
    return ImageData(
        x_train, y_train, x_test, y_test, source, classes, target=target, x_val=x_val, y_val=y_val
    )
