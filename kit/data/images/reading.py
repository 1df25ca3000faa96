"""Build a dataset from the image files in a folder or a zip archive."""

from __future__ import annotations

import hashlib
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kit.data.arrays import ImageData, hold_out_rows, stratified_order, with_rows
from kit.data.images.cache import Pixels, load_pixels
from kit.data.images.decode import ShapeRequest
from kit.data.images.folders import SPLITS, Example, by_folders
from kit.data.images.listing import Listing
from kit.data.images.manifests import Labelling
from kit.data.images.masks import check_shapes, load_masks, pair_masks
from kit.data.names import listed, similar_classes, sorted_classes
from kit.data.targets import strata
from kit.errors import KitError

_MOST_LISTED = 10

_Splits = dict[str, list[Example]]


def read_image_files(
    path: Path,
    listing: Listing,
    request: ShapeRequest,
    hold_out: float,
    target: str | None,
    label_column: str | Sequence[str] | None,
) -> ImageData:
    examples = _examples(path, listing, target)
    labelling = Labelling(examples, target, label_column)
    labelling.apply(listing.tables)
    target, skipped = target or "class", {**listing.skipped, **labelling.missing}
    splits = _group_by_split(examples, skipped, "mask" if target == "mask" else "label")
    labels = [each.label for each in _labelled(*splits.values())]
    if target == "class" or labelling.separator:
        class_names = sorted_classes(labels if target == "class" else frozenset().union(*labels))
    else:
        class_names = tuple(labelling.titles)
    for name, part in splits.items():
        # If labelled test images are the only images, they may be split later, so they get a stratified order
        # like training images.
        if name == "test" and ((labelling.test_order and splits["train"]) or not _labelled(part)):
            part.sort(
                key=lambda each: (labelling.test_order.get(each.file.name, np.inf), _natural_key(each.id))
            )
        else:
            splits[name] = _stratified(part, target, class_names)
    images = _load_images(splits, request, path, skipped)
    if target == "mask":
        masks, class_names = load_masks([each.label for each in _labelled(*splits.values())], images, path)
        if masks.broken:
            skipped.update(masks.broken)
            for part in splits.values():
                part[:] = [each for each in part if not each.label or each.label.name not in masks.broken]
            images = _load_images(splits, replace(request, size=masks.array.shape[1:3]), path, skipped)
        check_shapes({each.file.name: each.label.name for each in _labelled(*splits.values())}, images, masks)
        x, y = images.array, masks.array
        sizes = [images.originals[each.file.name][:2] for each in splits["test"]]
    else:
        x, y, sizes = images.array, _encoded(_labelled(*splits.values()), target, class_names), []
    data = ImageData(
        *(x[:0], y[:0], x[:0], y[:0], str(path), class_names),
        target=target,
        test_sizes=np.array(sizes) if sizes else None,
        sample_submission=next((file.path for file in listing.tables.values() if file.is_sample), None),
        skipped=skipped,
        _separator=labelling.separator or " ",
        _is_stratified=True,
    )
    for name, part in splits.items():
        count, ids = len(_labelled(part)), np.array([each.id for each in part], object)
        data, x, y = with_rows(data, name, x[: len(part)], y[:count], ids), x[len(part) :], y[count:]
    for message in (*labelling.warnings, *_dataset_warnings(data)):
        warnings.warn(message, stacklevel=3)
    if len(data.x_test) or not (count := round(hold_out * len(data.x_train))):
        return data
    return hold_out_rows(data, "test", count)


def _examples(path: Path, listing: Listing, target: str | None) -> list[Example]:
    """Return an example for each image, labelled with its class folder or its mask."""
    pairs, masks = pair_masks(listing.images) if target in (None, "mask") else ({}, [])
    if target != "mask":
        if pairs and 2 * len(pairs) >= len(masks):
            image = min(pairs)
            raise KitError(
                f'In {path}, {pairs[image][0].name} seems to be the mask of {image}. Pass target="mask" to '
                'load it as one, or target="class" if it is an image like the others.'
            )
        return by_folders(listing.images, path.resolve().stem, has_classes=target in (None, "class"))
    if not pairs:
        raise KitError(
            f"No image in {path} has a mask. Name each mask after its image, as in images/1.jpg and "
            "masks/1.png, or 1.jpg and 1_mask.png."
        )
    examples = by_folders(sorted(set(listing.images) - set(masks)), path.resolve().stem, has_classes=False)
    for example in examples:
        found = pairs.get(example.file.name, [])
        example.label = found[0] if found else None
        if len(found) > 1:
            raise KitError(
                f"{example.file.name} has several masks: {found[0].name} and {found[1].name}. Keep "
                "one, in which each pixel is the number of its class."
            )
    used = {example.label for example in examples}
    listing.skipped.update((mask.name, "it is a mask without an image") for mask in masks if mask not in used)
    return examples


def _labelled(*parts: list[Example]) -> list[Example]:
    return [each for part in parts for each in part if each.label is not None]


def _group_by_split(examples: list[Example], skipped: dict[str, str], label: str) -> _Splits:
    """Group the examples by split, so that in each split either all images have labels or none has.

    Examples that do not fit are added to `skipped`.
    """
    splits: _Splits = {name: [] for name in SPLITS}
    for example in examples:
        if example.is_misplaced:
            skipped[example.file.name] = "it is beside the folders of the splits or classes, not inside one"
        else:
            splits[example.split or "train"].append(example)
    if not splits["test"]:
        splits["val"], splits["test"] = [], splits["val"]
    for name, part in splits.items():
        labelled = _labelled(part)
        if name == "test" and 2 * len(labelled) <= len(part):
            for example in labelled:
                example.label = None
        elif labelled:
            skipped.update((each.file.name, f"it has no {label}") for each in part if each.label is None)
            splits[name] = labelled
    return splits


def _load_images(splits: _Splits, request: ShapeRequest, path: Path, skipped: dict[str, str]) -> Pixels:
    """Load the pixels of every split, and move the unreadable files from `splits` to `skipped`."""
    images = load_pixels([each.file for part in splits.values() for each in part], request, path)
    request.check_depth(images.originals)
    skipped.update(images.broken)
    for part in splits.values():
        part[:] = [each for each in part if each.file.name not in images.broken]
    return images


def _encoded(examples: list[Example], target: str, class_names: tuple[str, ...]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(class_names)}
    if target == "class":
        return np.array([numbers[each.label] for each in examples], np.int64)
    rows = np.zeros((len(examples), len(class_names)), np.float32)
    for row, each in zip(rows, examples, strict=True):
        if target == "regression":
            row[:] = each.label
        else:
            row[[numbers[name] for name in each.label]] = 1
    return rows


def _natural_key(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _stratified(examples: list[Example], target: str, class_names: tuple[str, ...]) -> list[Example]:
    # The random keys are hashes of the file names, so adding a file or moving the folder barely changes the
    # splits. An image and its mask may be told from the others only by their folder.
    names = (each.file.name if target == "mask" else each.file.name.rpartition("/")[2] for each in examples)
    keys = np.array([hashlib.sha256(name.encode(errors="replace")).digest()[:8] for name in names], "S8")
    has_labels = target != "mask" and examples and examples[0].label is not None
    groups = strata(_encoded(examples, target, class_names)) if has_labels else np.zeros(len(examples))
    return [examples[row] for row in stratified_order(groups, keys)]


def _dataset_warnings(data: ImageData) -> Iterator[str]:
    if data.skipped:
        lines = [f"\n  {name}: {fault}" for name, fault in list(data.skipped.items())[:_MOST_LISTED]]
        yield (
            f"{data.source}: {len(data.skipped):,} left out. `.skipped` lists each file and the "
            f"reason.{''.join(lines)}"
        )
    if data.target == "class" and len(data.y_train):
        unseen = np.setdiff1d(np.arange(len(data.class_names)), data.y_train)
        if names := [data.class_names[number] for number in unseen]:
            yield f"{data.source} has no training image of {listed(names)}. Check their spelling."
    yield from similar_classes(data.class_names, data.source)
