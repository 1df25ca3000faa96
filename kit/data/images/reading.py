"""Build a dataset from the image files in a folder or a zip archive."""

from __future__ import annotations

import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kit.data.arrays import ImageData, hold_out_rows, stratified_order, with_rows
from kit.data.images.cache import load_pixels
from kit.data.images.decode import ShapeRequest
from kit.data.images.labels import SPLITS, Example, Labelling, by_folders
from kit.data.images.listing import Listing

_MOST_LISTED = 10


def read_image_files(
    path: Path, listing: Listing, request: ShapeRequest, hold_out: float, label_column: str | None
) -> ImageData:
    examples = by_folders(listing.images, path.resolve().stem)
    labelling = Labelling(examples, label_column)
    labelling.apply(listing.tables)
    skipped = {**listing.skipped, **labelling.missing}
    splits = _group_by_split(examples, skipped)
    class_names = _sorted_classes({each.label for part in splits.values() for each in part if each.label})
    numbers = {name: number for number, name in enumerate(class_names)}
    for name, part in splits.items():
        # If labelled test images are the only images, they may be split later, so they get a stratified order
        # like training images.
        is_listed = labelling.test_order and splits["train"]
        if name == "test" and (is_listed or not any(each.label for each in part)):
            part.sort(
                key=lambda each: (labelling.test_order.get(each.file.name, np.inf), _natural_key(each.id))
            )
        else:
            splits[name] = _stratified(part, numbers)
    files = [each.file for part in splits.values() for each in part]
    pixels, broken = load_pixels(files, request, path)
    skipped = {**broken, **skipped}

    none, no_labels = pixels[:0], np.empty(0, np.int64)
    sample = next((file.path for file in listing.tables.values() if file.is_sample), None)
    data = ImageData(
        *(none, no_labels, none, no_labels, str(path), class_names),
        x_val=none,
        sample_submission=sample,
        skipped=skipped,
        _is_stratified=True,
    )
    for name, part in splits.items():
        part = [each for each in part if each.file.name not in broken]
        labels = np.array([numbers[each.label] for each in part if each.label], np.int64)
        ids = np.array([each.id for each in part], object)
        data, pixels = with_rows(data, name, pixels[: len(part)], labels, ids), pixels[len(part) :]
    for message in (*labelling.warnings, *_dataset_warnings(data)):
        warnings.warn(message, stacklevel=3)
    if len(data.x_test) or not (count := round(hold_out * len(data.x_train))):
        return data
    return hold_out_rows(data, "test", count)


def _group_by_split(examples: list[Example], skipped: dict[str, str]) -> dict[str, list[Example]]:
    """Group the examples by split, so that in each split either all images have labels or none has.

    Examples that do not fit are added to `skipped`.
    """
    splits: dict[str, list[Example]] = {name: [] for name in SPLITS}
    for example in examples:
        if example.is_misplaced:
            skipped[example.file.name] = "it is beside the folders of the splits or classes, not inside one"
        else:
            splits[example.split or "train"].append(example)
    if not splits["test"]:
        splits["val"], splits["test"] = [], splits["val"]
    for name, part in splits.items():
        labelled = [example for example in part if example.label]
        if name == "test" and 2 * len(labelled) <= len(part):
            for example in labelled:
                example.label = None
        elif labelled:
            skipped.update((each.file.name, "it has no label") for each in part if not each.label)
            splits[name] = labelled
    return splits


def _sorted_classes(names: set[str]) -> tuple[str, ...]:
    """Sort the class names. Numbers are sorted by value, so that the class "10" gets the label 10."""
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names)
    return tuple(sorted(sorted(names), key=int) if are_numbers else sorted(names))


def _natural_key(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _stratified(examples: list[Example], numbers: dict[str, int]) -> list[Example]:
    # The random keys are hashes of the file names, so adding a file or moving the folder barely changes the
    # splits.
    names = (each.file.name.rpartition("/")[2].encode(errors="replace") for each in examples)
    keys = np.array([hashlib.sha256(name).digest()[:8] for name in names], "S8")
    labels = np.array([numbers.get(each.label or "", 0) for each in examples], np.int64)
    return [examples[row] for row in stratified_order(labels, keys)]


def _dataset_warnings(data: ImageData) -> Iterator[str]:
    if data.skipped:
        lines = [f"\n  {name}: {fault}" for name, fault in list(data.skipped.items())[:_MOST_LISTED]]
        yield (
            f"{data.source}: {len(data.skipped):,} left out. `.skipped` lists each file and the "
            f"reason.{''.join(lines)}"
        )
    unseen = np.setdiff1d(np.arange(len(data.class_names)), data.y_train)
    if len(unseen) and len(data.y_train):
        names = ", ".join(repr(data.class_names[number]) for number in unseen[:_MOST_LISTED])
        yield (f"{data.source} has no training image of {names}. Check the spelling of the classes.")
    spellings = Counter(name.casefold() for name in data.class_names if len(name) > 1)
    if alike := [name for name in data.class_names if spellings[name.casefold()] > 1]:
        names = ", ".join(map(repr, alike[:_MOST_LISTED]))
        yield (
            f"{data.source} has classes that differ only in case: {names}. They are treated as separate "
            "classes."
        )
