"""Find each image file's split, class and id: from its folders first, and then from any CSV files."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from kit.data.images.listing import ImageFile
from kit.data.names import (
    IMAGE_ENDINGS,
    LABEL_TITLES,
    SPLIT_WORDS,
    canonical,
    is_id_title,
    is_index_title,
    name_key,
    path_parts,
    split_named,
    to_nfc,
)
from kit.data.tables.reader import NoHeader, Table, TableFile, open_table
from kit.errors import KitError

SPLITS = ("train", "val", "test")

MAX_ROWS_WITHOUT_IMAGE = 1_000_000
_SPLIT_TITLES = ("split", "set", "subset", "dataset", "partition", "usage", "phase")
_NO_VALUE = ("", "nan", "NaN", "NA", "N/A", "#N/A", "NULL")
_DECIMAL = re.compile(r"-?(\d*[.,]\d+([eE][-+]?\d+)?|\d+[eE][-+]\d+)")
_SAMPLED_ROWS = 1000

_Rows = list[tuple[int, list[str]]]

_MOST_TABLES = 20  # A folder with more tables than this holds per-image annotations, which are ignored.


@dataclass
class Example:
    file: ImageFile
    split: str | None  # None if no folder or table gives the split.
    label: str | None
    id: str
    is_misplaced: bool = (
        False  # True if the file is next to the split or class folders instead of inside one.
    )


def by_folders(files: list[ImageFile], top: str) -> list[Example]:
    """Return an example for each file. `top` is the name of the folder or archive that contains them all."""
    examples = [Example(file, None, None, file.name) for file in files]
    inside, passed = _descend([(example, example.file.folders) for example in examples])
    groups = _by_split(inside)
    if groups is None:
        # A single folder named test/ is the test split, but my-test-photos/ is not.
        is_test = SPLIT_WORDS.get((passed[-1] if passed else top).lower()) == "test"
        groups = {"test" if is_test else None: inside}
    classes: set[str] = set()
    for split, group in sorted(groups.items(), key=lambda item: SPLITS.index(item[0] or "train")):
        for example, _ in group:
            example.split = split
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


@dataclass
class Manifest:
    """A CSV file that lists image files."""

    file: TableFile
    header: list[str]  # The titles are empty strings if the file has no header.
    rows: _Rows
    names: int  # The index of the column of file names.

    def cells(self, column: int) -> list[str]:
        return [row[column].strip() for _, row in self.rows]

    def splits(self) -> list[str | None] | None:
        for column, title in enumerate(self.header):
            if canonical(title) in _SPLIT_TITLES and all(
                splits := list(map(split_named, self.cells(column)))
            ):
                return splits
        return None

    def other_columns(self) -> list[int]:
        """Return the columns that may contain labels."""
        return [
            column
            for column, title in enumerate(self.header)
            if column != self.names
            and (title or any(self.cells(column)))
            and not (any(self.header) and is_index_title(title))
            and not (canonical(title) in _SPLIT_TITLES and self.splits())
        ]

    def labels(self, column: int) -> list[str | None]:
        labels: list[str | None] = []
        for (number, _), cell in zip(self.rows, self.cells(column), strict=True):
            is_decimal = _DECIMAL.fullmatch(cell)
            if is_decimal and not (value := float(cell.replace(",", "."))).is_integer():
                raise KitError(
                    f"{self.file}, row {number}: the label {cell} is not a class. Choose another column with "
                    "label_column=, or load the folder of images by itself, without labels."
                )
            if is_decimal:
                labels.append(str(int(value)))
            else:
                labels.append(None if cell in _NO_VALUE else to_nfc(cell))
        return labels

    def one_hot_labels(self, columns: list[int]) -> list[str | None] | None:
        """Return each row's class if `columns` are a one-hot encoding, and otherwise None."""
        marks = [list(map(name_key, row)) for row in zip(*map(self.cells, columns), strict=True)]
        expected = ["0"] * (len(columns) - 1) + ["1"]
        if len(columns) < 2 or not any(self.header) or any(sorted(row) != expected for row in marks):
            return None
        return [to_nfc(self.header[columns[row.index("1")]]) for row in marks]


def read_manifest(file: TableFile, keys: Collection[str], images: int) -> Manifest | None:
    """Read a table that lists images, given the `name_key` of each image in `keys`.

    Raise NoHeader if no row near the top names one of the images.
    """
    with open_table(
        file, lambda cells: any(name_key(cell) in keys for cell in cells), "", has_text=True
    ) as table:
        most = images + MAX_ROWS_WITHOUT_IMAGE
        rows = [(table.header_line, table.header), *itertools.islice(table.rows, most)]
    if len(rows) > most:
        raise KitError(
            f"{file} is over the limit of {MAX_ROWS_WITHOUT_IMAGE:,} rows without an image. Remove the rows "
            "of images that are not in the folder."
        )
    header, rows = _find_header(table, rows)
    width = max((column + 1 for column, title in enumerate(header) if title), default=len(table.header))
    header = header[:width] or [""] * width
    for number, row in rows:
        if any(map(str.strip, row[width:])):
            raise KitError(
                f"{file}, row {number}: {len(row)} cells under a header of {width}. Remove the extra cells, "
                "or put quotes around a cell that contains the separator."
            )
        row[:] = (row + [""] * width)[:width]
    # Concatenated files repeat their header.
    rows = [(number, row) for number, row in rows if [cell.strip() for cell in row] != header]

    def score(column: int) -> tuple[bool, bool, int]:
        found = sum(key in keys for key in {name_key(row[column]) for _, row in rows[:_SAMPLED_ROWS]})
        # If the file names are numbers, a row index or a label column can match them by accident.
        title = header[column]
        is_other = canonical(title) in LABEL_TITLES or (any(header) and is_index_title(title))
        return found > 0, not is_other, found + 1 if is_id_title(title) else found

    column = max(range(width), key=score)
    return Manifest(file, header, rows, column) if score(column)[0] else None


def _find_header(table: Table, rows: _Rows) -> tuple[list[str], _Rows]:
    """Find the header, and return it with all the data rows.

    `rows` starts at the first row that names an existing image. The lines above it may be captions, the
    header, or rows of missing images.
    """
    above = [
        (number, cells) for number, cells in table.above if sum(map(bool, cells)) >= min(2, len(rows[0][1]))
    ]
    for at, (_, cells) in reversed(list(enumerate(above))):
        if any(canonical(cell) in LABEL_TITLES or is_id_title(cell) for cell in cells) and not _has_file(
            cells
        ):
            return cells, above[at + 1 :] + rows
    values = {(column, cell.strip()) for _, row in rows for column, cell in enumerate(row) if cell.strip()}
    while above and (_has_file(above[-1][1]) or values.intersection(enumerate(above[-1][1]))):
        rows.insert(0, above.pop())
    return (above[-1][1] if above else []), rows


def _has_file(cells: list[str]) -> bool:
    return any(cell.lower().endswith(IMAGE_ENDINGS) for cell in cells)


class Labelling:
    """Applies the labels, splits and ids from CSV files to the examples. They override the folder names."""

    def __init__(self, examples: list[Example], label_column: str | None) -> None:
        self.missing: dict[str, str] = {}
        self.warnings: list[str] = []
        self.test_order: dict[str, int] = {}
        self._examples, self._label_column = examples, label_column
        self._has_class_folders = len({example.label for example in examples} - {None}) > 1
        self._folder_split = {example.file.name: example.split for example in examples}
        self._has_test_folder = "test" in self._folder_split.values()
        self._labels: dict[str, tuple[str, str]] = {}  # Maps each file to its label and the row that gave it.
        self._label_titles: set[str] = set()
        self._by_key: dict[str, list[Example]] = {}
        self._by_folder: dict[str, dict[str, list[Example]]] = {}

    def apply(self, tables: dict[str, TableFile]) -> None:
        """Read the tables, and update the examples in place."""
        per_folder = Counter(name.rpartition("/")[0] for name in tables)
        tables = {
            name: file for name, file in tables.items() if per_folder[name.rpartition("/")[0]] <= _MOST_TABLES
        }
        for example in self._examples if tables else ():
            key, folder = name_key(example.file.name), path_parts(f"/{example.file.name}")[-2]
            self._by_key.setdefault(key, []).append(example)
            self._by_folder.setdefault(folder, {}).setdefault(key, []).append(example)
        splits = {name: "test" if file.is_sample else _split_of(name) for name, file in tables.items()}
        # The sample submission is applied last, so that its ids and their order take precedence.
        for name in sorted(tables, key=lambda name: (splits[name] == "test", tables[name].is_sample)):
            try:
                if manifest := read_manifest(tables[name], self._by_key, len(self._examples)):
                    self._apply(manifest, splits[name])
            except NoHeader:
                if not (self._has_class_folders or tables[name].is_sample or ".txt" in tables[name].name):
                    self.warnings.append(
                        f"{tables[name]} is not used, because its first rows name none of the images."
                    )
        if self._labels:
            self.warnings.clear()
            self._relabel()
        elif self._label_column:
            raise KitError(
                f"No CSV file that names the images has the column {self._label_column!r}. Check the "
                "spelling of label_column."
            )

    def _relabel(self) -> None:
        stated = {example.split or "train" for example in self._examples if example.file.name in self._labels}
        classes = {label for label, _ in self._labels.values()}
        for example in self._examples:
            if example.file.name in self._labels:
                example.label = self._labels[example.file.name][0]
            elif (example.split or "train") in stated or ("train" in stated and example.label not in classes):
                example.label = None  # Its folder has a name like images_part_2, which is not a class.

    def _apply(self, manifest: Manifest, split: str | None) -> None:
        file, count = manifest.file, len(manifest.rows)
        labels = None if file.is_sample else self._labels_in(manifest, split)
        if split == "test" and labels and count > 1 and len(set(labels)) == 1:
            labels = None  # Identical test labels are placeholders.
        rows = zip(manifest.rows, manifest.splits() or [split] * count, labels or [None] * count, strict=True)
        for (number, row), stated, label in rows:
            cell, where = row[manifest.names], f"{file}, row {number}"
            example = self._find(cell, stated, label, where)
            if example is None:
                fault = f"row {number} of {file.name} names it, but there is no such image"
                self.missing[cell.strip() or where] = fault
                continue
            name, example.id, example.is_misplaced = example.file.name, cell, False
            if label and (earlier := self._labels.setdefault(name, (label, where)))[0] != label:
                raise KitError(
                    f"{where} gives {name} the label {label!r}, but {earlier[1]} gives it {earlier[0]!r}. "
                    "Keep one row for each image, or load the folder of images by itself, without labels."
                )
            # train.csv may list all labelled images, and val.csv may then move some to validation.
            if example.split in (None, "train"):
                example.split = stated or example.split
            if example.split == "test":
                self.test_order[name] = number

    def _find(self, cell: str, split: str | None, label: str | None, where: str) -> Example | None:
        parts = path_parts(cell)
        index = self._by_folder.get(parts[-2], self._by_key) if len(parts) > 1 else self._by_key
        found = index.get(name_key(cell), [])
        if split and self._has_test_folder:  # Never match a missing train/1.png to test/1.png.
            found = [
                each for each in found if (self._folder_split[each.file.name] == "test") == (split == "test")
            ]
        for fits in (
            lambda example: _end_alike(path_parts(example.file.name), parts),
            lambda example: _end_alike(path_parts(example.file.name.rpartition(".")[0]), parts),
            lambda example: self._folder_split[example.file.name] == (split or "train"),
            lambda example: label and example.label == label,
        ):
            if len(found) > 1:
                found = list(filter(fits, found)) or found
        if len(found) > 1:
            raise KitError(
                f"{where}: {cell!r} may be {found[0].file.name} or {found[1].file.name}. Write the path "
                "with its folder and extension, or remove one of the files."
            )
        return found[0] if found else None

    def _labels_in(self, manifest: Manifest, split: str | None) -> list[str | None] | None:
        header, others = manifest.header, manifest.other_columns()
        if self._label_column:
            named = [at for at in others if header[at].casefold() == self._label_column.strip().casefold()]
            return manifest.labels(named[0]) if named else None
        named = [at for title in LABEL_TITLES for at in others if canonical(header[at]) == title]
        others = [at for at in others if not is_id_title(header[at])]
        if not named and (labels := manifest.one_hot_labels(others)):
            return labels
        if not named and len(others) == 1 and not self._has_class_folders:
            named = others if split != "test" or header[others[0]] in self._label_titles else []
        if named and any(labels := manifest.labels(named[0])):
            self._label_titles.add(header[named[0]])
            return labels
        if others and split != "test":
            titles = ", ".join(repr(header[at]) for at in others[:10])
            self.warnings.append(
                f"{manifest.file} is not used for labels. If one of its columns ({titles}) holds them, "
                "name it with label_column=."
            )
        return None


def _split_of(name: str) -> str | None:
    return next(filter(None, map(split_named, reversed(name.split("/")))), None)


def _end_alike(first: list[str], second: list[str]) -> bool:
    return all(a == b for a, b in zip(reversed(first), reversed(second), strict=False))
