"""`kit.data.load`: find a dataset by name or path, and choose the reader for its format."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kit.data import search
from kit.data.arrays import ImageData
from kit.data.datasets.catalogue import DATASETS, MNIST, SAMPLE, NamedDataset, cut_sample, download, recognise
from kit.data.datasets.formats import CIFAR_BATCHES, idx_files, read_cifar, read_idx_folder, read_npz
from kit.data.images.decode import ShapeRequest, resize_array
from kit.data.images.listing import list_files
from kit.data.images.reading import read_image_files
from kit.data.names import canonical
from kit.data.tables.pixels import has_tables, holds_pixels, read_pixel_tables
from kit.data.tables.reader import TABLE_ENDINGS
from kit.data.tables.submission import find_sample
from kit.data.targets import TARGETS
from kit.errors import KitError

_FORMATS = (
    "a folder or zip of image files, a folder of IDX files, an .npz file, a CSV file of pixels, "
    "or CIFAR-10's Python batches"
)


def load(
    source: str | os.PathLike[str],
    *,
    target: str | None = None,
    sample: bool = False,
    image_size: int | tuple[int, int] | str | None = None,
    channels: int | None = None,
    hold_out: float = 0.1,
    label_column: str | Sequence[str] | None = None,
    encoding: str | None = None,
    max_value: float | None = None,
) -> ImageData:
    """Load an image dataset by name, or from a file or folder.

    A named dataset is searched for in the folder that the environment variable `KIT_DATA` names, among
    Kaggle's attached inputs, and in the cache. If it is not found, it is downloaded, unless `KIT_OFFLINE` is
    set.

    A path can point to any of these:

    - A folder or zip archive of image files. The labels come from one subfolder per class, from a CSV file
    that lists the images, or from mask files. A file that cannot be read is left out with a warning.
    - An `.npz` file with the arrays `x_train` and `y_train`, and optionally `x_val`, `y_val`, `x_test` and
    `y_test`.
    - A CSV file with one column per pixel, or a folder with such a `train.csv` and `test.csv`.
    - A folder of IDX files (the format of MNIST), or CIFAR-10's Python batches.

    Args:
        source: "mnist", "fashion-mnist", "cifar10", or a path.
        target: What to predict: "class", "multilabel" for any number of classes, "regression" for numbers, or
            "mask" for a class at each pixel. The last three need image files or an `.npz` file. With None or
            "auto", the target is a class, and files that plainly hold another target raise an error.
        sample: If True, load a sample of 5,000 training and 1,000 test images of "mnist". The sample comes
            with the kit and needs no network. A notebook made by `kit bundle` has no room for it, so there
            the sample is taken from the full dataset.
        image_size: The size to resize the images to, as one number or as `(height, width)`. The value "auto"
            keeps the images' size if they all have the same one and it is at most 64×64, and otherwise uses
            64×64. With None, the images are not resized and must all have the same size.
        channels: 1 for greyscale or 3 for colour. The default is 1 if all images are greyscale.
        hold_out: The fraction of the image files to use as the test split, if the source has no test or
            validation split. It has no effect on the other formats.
        label_column: The column of a CSV file that has the labels, or a list of columns. It is needed only if
            the header does not settle it.
        encoding: The encoding of the CSV files, such as "cp1252" or "cp932". The default is UTF-8. A
            byte-order mark takes precedence.
        max_value: The value that stands for white in image files of more than 8 bits, such as 4095 for 12
            bits. Larger values are clipped. The default is 65535, or 1 for floats.

    Returns:
        An `ImageData`.

    Raises:
        ValueError: An argument is invalid, or `sample=True` is given for a dataset other than "mnist".
        FileNotFoundError: `source` is neither a known name nor an existing path.
        KitError: The data cannot be downloaded, is damaged, is in an unsupported format, or does not fit in
            memory or on disk. It is also raised if the files need one of the arguments above, which the
            message names.

    Example:
        >>> import kit
        >>> kit.data.load("mnist", sample=True)
        the bundled MNIST sample: 5,000 training and 1,000 test images of 28×28×1
        >>> import numpy as np
        >>> np.savez("own.npz", x_train=np.zeros((4, 32, 32, 3), np.uint8), y_train=[0, 1, 0, 1])
        >>> kit.data.load("own.npz", image_size=16, channels=1).x_train.shape
        (4, 16, 16, 1)
    """
    request = ShapeRequest.of(image_size, channels, max_value)
    if (target := None if target == "auto" else target) not in (None, *TARGETS):
        raise ValueError(f'target is {target!r}. Give "class", "multilabel", "regression" or "mask".')
    if target == "mask" and label_column:
        raise ValueError("Masks are paired with their images by name. Leave out label_column.")
    if not 0 <= hold_out < 1:
        raise ValueError(f"hold_out is {hold_out!r}. Give a fraction from 0 to below 1, such as 0.1.")
    if source == "":
        raise ValueError('The source is empty. Give a name such as "mnist", or a path.')
    is_name = isinstance(source, str) and not any(mark in source for mark in "/\\.")
    known = DATASETS.get(canonical(str(source))) if is_name else None
    if sample and known is not MNIST:
        raise ValueError(f'Only "mnist" has a bundled sample. Load "{source}" without sample=True.')
    path = Path(source).expanduser()
    try:
        if known:
            data = _load_sample() if sample else _load_named(known)
        elif _may_hold_image_files(path, encoding) and (listing := list_files(path, encoding)).images:
            data = read_image_files(path, listing, request, hold_out, target, label_column)
            return replace(data, _encoding=encoding)
        else:
            data = _load_path(path, target or "class", label_column, encoding)
        if target not in (None, data.target):
            raise ValueError(f'{source} has one class for each image. Load it without target="{target}".')
        x_train, x_val, x_test = (
            resize_array(images, request, data.source) for images in (data.x_train, data.x_val, data.x_test)
        )
    except MemoryError:
        raise KitError(
            f"{source} is too large for the memory that is free. Load a part of it, or save the images as "
            "files in folders, which the kit reads from disk as needed."
        ) from None
    if target == "mask" and x_train.shape != data.x_train.shape:
        data = _with_masks_at(data, *x_train.shape[1:3])
    return replace(data, x_train=x_train, x_val=x_val, x_test=x_test)


def _with_masks_at(data: ImageData, height: int, width: int) -> ImageData:
    """Resize the masks of a dataset of arrays, by taking the nearest pixel."""
    size = data.x_train.shape[1:3]
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for new, old in ((height, size[0]), (width, size[1]))
    )
    train, val, test = (
        y[:, rows][:, :, columns] if len(y) else y for y in (data.y_train, data.y_val, data.y_test)
    )
    return replace(
        data,
        y_train=train,
        y_val=val,
        y_test=test,
        test_sizes=np.tile(size, (len(data.x_test), 1)) if len(data.x_test) else None,
    )


def _may_hold_image_files(path: Path, encoding: str | None) -> bool:
    if not path.is_dir() and not (path.is_file() and path.suffix.lower() == ".zip"):
        return False
    reader = _reader_for(path)
    return reader is None or (reader is read_pixel_tables and not holds_pixels(path, encoding))


def _load_sample() -> ImageData:
    if SAMPLE.is_file():
        return replace(read_npz(SAMPLE), source="the bundled MNIST sample")
    try:
        return cut_sample(_load_named(MNIST))
    except KitError as error:
        raise KitError(f"This copy of the kit has no MNIST sample, so it needs MNIST.\n{error}") from None


def _load_path(
    path: Path,
    target: str = "class",
    label_column: str | Sequence[str] | None = None,
    encoding: str | None = None,
) -> ImageData:
    if not path.exists():
        names = ", ".join(f'"{known.name}"' for known in DATASETS.values())
        raise FileNotFoundError(f'"{path}" is neither a file or folder, nor one of {names}.')
    reader = _reader_for(path)
    if reader is None:
        raise KitError(f"{path} holds no data that the kit reads. Give {_FORMATS}.")
    if reader is read_pixel_tables:
        title = (
            label_column if label_column is None or isinstance(label_column, str) else ",".join(label_column)
        )
        data = read_pixel_tables(path, title, encoding)
        if sample := find_sample(path):
            # Keep the numeric class names, because a submission must use the labels of the competition's
            # files.
            return replace(data, sample_submission=sample.path, _encoding=encoding)
    else:
        data = read_npz(path, target) if reader is read_npz else reader(path)
    known = recognise(data) if data.target == "class" else None
    return replace(data, class_names=known.class_names) if known else data


def _reader_for(path: Path, with_tables: bool = True) -> Callable[[Path], ImageData] | None:
    if path.is_dir():
        if idx_files(path):
            return read_idx_folder
        if any((path / name).is_file() for name in CIFAR_BATCHES):
            return read_cifar
        return read_pixel_tables if with_tables and has_tables(path) else None
    name = path.name.lower()
    if name.endswith(".npz"):
        return read_npz
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return read_cifar
    return read_pixel_tables if with_tables and name.endswith((*TABLE_ENDINGS, ".zip")) else None


def _load_named(known: NamedDataset) -> ImageData:
    data = _find(known) or _load_cached(known)
    return replace(data, source=f"{known.title} from {data.source}", class_names=known.class_names)


def _find(known: NamedDataset) -> ImageData | None:
    for path in search.candidates(known.name):
        # A file or folder with exactly the dataset's name is trusted. Any other candidate is used only if it
        # contains the complete dataset.
        is_named = canonical(known.name) in (
            canonical(path.name.partition(".")[0]),
            canonical(path.parent.name),
        )
        try:
            reader = _reader_for(path, with_tables=False)
            if reader is None:
                continue
            data = reader(path)
        except KitError:
            if is_named or path == search.kit_data_folder():
                raise
            continue
        if is_named:
            return _checked(data, known)
        if known.is_whole(data):
            return data
    return None


def _checked(data: ImageData, known: NamedDataset) -> ImageData:
    if (other := recognise(data)) and other is not known:
        raise KitError(f"{data.source} holds {other.title}, not {known.title}. Rename it to {other.name}.")
    if not len(data.y_train) or not len(data.y_test):
        raise KitError(f"{data.source} lacks {known.title}'s training or test files. Copy them there.")
    if (label := max(data.y_train.max(), data.y_test.max())) >= len(known.class_names):
        raise KitError(
            f"{data.source} has the label {label}, which is not a class of {known.title}. Fetch it again."
        )
    return data


def _load_cached(known: NamedDataset) -> ImageData:
    folder = search.cache_folder() / known.name
    for remote in known.files:
        if not (folder / remote.name).is_file():
            try:
                download(remote, folder)
            except KitError as error:
                raise KitError(_unreachable(known, str(error))) from None
    return _checked(_load_path(folder if len(known.files) > 1 else folder / known.files[0].name), known)


def _unreachable(known: NamedDataset, reason: str) -> str:
    lines = [f"{known.title} is not on this machine and could not be downloaded ({reason})."]
    if (own := search.kit_data_folder()) and not own.is_dir():
        lines.append(f"KIT_DATA names {own}, which is not a folder.")
    lines.append(f"On Kaggle, turn the internet on (Settings) or attach {known.title} (Add Input).")
    lines.append(f'Elsewhere, go online, or set KIT_DATA to a folder with the files in "{known.name}/".')
    if known is MNIST and SAMPLE.is_file():
        lines.append('For a trial run, kit.data.load("mnist", sample=True) needs no network.')
    return "\n".join(lines)
