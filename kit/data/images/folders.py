"""Find each image file's split and class from its folders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from kit.data.images.listing import ImageFile
from kit.data.names import SPLIT_WORDS, split_named

SPLITS = ("train", "val", "test")


@dataclass
class Example:
    file: ImageFile
    split: str | None  # None if no folder or table gives the split.
    label: Any  # A class name, a set of them, a tuple of numbers, a mask's file, or None.
    id: str
    is_misplaced: bool = False  # True if the file is beside the split or class folders, not inside one.


def by_folders(files: list[ImageFile], top: str, has_classes: bool) -> list[Example]:
    """Return an example for each file. `top` is the name of the folder or archive that contains them all."""
    examples = [Example(file, None, None, file.name) for file in files]
    inside, passed = _descend([(example, example.file.folders) for example in examples])
    groups = _by_split(inside)
    if groups is None:
        # A single folder named test/ is the test split, but my-test-photos/ is not.
        is_test = SPLIT_WORDS.get((passed[-1] if passed else top).lower()) == "test"
        groups = {"test" if is_test else None: inside}
        for example in () if has_classes else examples:
            example.is_misplaced = False
    classes: set[str] = set()
    for split, group in sorted(groups.items(), key=lambda item: SPLITS.index(item[0] or "train")):
        for example, _ in group:
            example.split = split
        if has_classes:
            _label_by_folder(group, classes)
    return examples


# Each example is paired with the part of its folder path that is not yet interpreted.
_Placed = list[tuple[Example, list[str]]]


def _descend(placed: _Placed, classes: Collection[str] = ()) -> tuple[_Placed, list[str]]:
    """Skip the outer folders that only wrap the data. Return the remaining paths and the skipped names."""
    passed = []
    while len(counts := Counter(folders[0] for _, folders in placed if folders)) == 1:
        ((name, count),) = counts.items()
        if 2 * count <= len(placed) or name.casefold() in classes:
            break
        passed.append(name)
        for example, folders in placed:
            example.is_misplaced = not folders
        placed = [(example, folders[1:]) for example, folders in placed if folders]
    return placed, passed


def _by_split(placed: _Placed) -> dict[str | None, _Placed] | None:
    """Group the examples by split folder. Return None if the folders are classes, even if one is "train"."""
    for depth in (0, 1):  # The layout is either train/cat or cat/train.
        names = {folders[depth] for _, folders in placed if len(folders) > depth}
        splits = {name: split_named(name) for name in names}
        kinds = set(splits.values())
        if depth:
            is_split = len(kinds) > 1 and None not in kinds
        else:
            is_split = _are_splits(splits, {folders[0] for _, folders in placed if len(folders) > 1})
        if is_split:
            groups: dict[str | None, _Placed] = {}
            for example, folders in placed:
                if len(folders) > depth and (split := splits[folders[depth]]):
                    groups.setdefault(split, []).append((example, folders[:depth] + folders[depth + 1 :]))
                else:
                    example.is_misplaced = True
            return groups
    return None


def _are_splits(splits: dict[str, str | None], with_subfolders: set[str]) -> bool:
    named = {name for name, split in splits.items() if split}
    others = len(splits) - len(named)
    if len({splits[name] for name in named}) > 1:
        # Among many class folders, "bullet train" and "test tube" are classes, not splits.
        return others <= len(named) or all(name.lower() in SPLIT_WORDS for name in named)
    return bool(with_subfolders) and with_subfolders <= named and others <= 1


def _label_by_folder(group: _Placed, classes: set[str]) -> None:
    """Label one split's examples by folder, and add the new classes to `classes`.

    A folder that differs from an earlier split's class only in case gets that class.
    """
    spelling = {name.casefold(): name for name in sorted(classes)}
    group, _ = _descend(group, spelling)
    in_folders = [(example, folders[0]) for example, folders in group if folders]
    if 2 * len(in_folders) <= len(group):
        return
    for example, folders in group:
        example.is_misplaced = not folders
    for example, name in in_folders:
        example.label = name if name in classes else spelling.get(name.casefold(), name)
        classes.add(example.label)
