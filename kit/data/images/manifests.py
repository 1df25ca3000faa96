"""Apply the CSV files that list images: their labels, splits and ids override the names of folders."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from kit.data import names
from kit.data.images.folders import Example
from kit.data.names import (
    IMAGE_ENDINGS,
    LABEL_TITLES,
    canonical,
    is_id_title,
    is_index_title,
    listed,
    name_key,
)
from kit.data.tables.labels import (
    are_marks,
    candidates,
    check_are_classes,
    columns_named,
    names_in,
    read_labels,
    separator_in,
)
from kit.data.tables.reader import NoHeader, Rows, TableFile, fitted, open_table
from kit.errors import KitError

MAX_ROWS_WITHOUT_IMAGE = 1_000_000
_SPLIT_TITLES = ("split", "set", "subset", "dataset", "partition", "usage", "phase")
_SAMPLED_ROWS = 1000
_MOST_TABLES = 20  # A folder with more tables than this holds per-image annotations, which are ignored.
_PROSE = re.compile(r"(readme|licen[cs]e|copying|citation).*\.txt")


def _read(file: TableFile, keys: Collection[str], images: int) -> tuple[list[str], Rows, int]:
    """Return a table's header, its rows, and the column that names images, whose `name_key` is in `keys`.

    The titles are empty strings if the file has no header.
    """
    with open_table(file, lambda cells: any(name_key(cell) in keys for cell in cells), "") as table:
        most = images + MAX_ROWS_WITHOUT_IMAGE
        rows = [(table.header_line, table.header), *itertools.islice(table.rows, most)]
    if len(rows) > most:
        raise KitError(
            f"{file} is over the limit of {MAX_ROWS_WITHOUT_IMAGE:,} rows without an image. Remove the rows "
            "of images that are not in the folder."
        )
    header, rows = _find_header(table.above, rows)
    width = max((column + 1 for column, title in enumerate(header) if title), default=len(table.header))
    header = header[:width] or [""] * width
    rows = list(fitted(rows, header, file))

    def score(column: int) -> tuple[bool, bool, int]:
        found = sum(key in keys for key in {name_key(row[column]) for _, row in rows[:_SAMPLED_ROWS]})
        # If the file names are numbers, a row index or a label column can match them by accident.
        title = header[column]
        is_other = canonical(title) in LABEL_TITLES or (any(header) and is_index_title(title))
        return found > 0, not is_other, found + 1 if is_id_title(title) else found

    if not score(column := max(range(width), key=score))[0]:
        raise NoHeader
    return header, rows, column


def _find_header(above: Rows, rows: Rows) -> tuple[list[str], Rows]:
    """Find the header, and return it with all the data rows.

    `rows` starts at the first row that names an existing image. The lines above it may be captions, the
    header, or rows of missing images.
    """
    above = [(number, cells) for number, cells in above if sum(map(bool, cells)) >= min(2, len(rows[0][1]))]
    if not above and is_id_title(rows[0][1][0]):  # The header id,0,1,2 seems to name the image 1.png.
        above.append(rows.pop(0))
    for at, (_, cells) in reversed(list(enumerate(above))):
        if any(canonical(c) in LABEL_TITLES or is_id_title(c) for c in cells) and not _has_file(cells):
            return cells, above[at + 1 :] + rows
    values = {(column, cell.strip()) for _, row in rows for column, cell in enumerate(row) if cell.strip()}
    while above and (_has_file(above[-1][1]) or values.intersection(enumerate(above[-1][1]))):
        rows.insert(0, above.pop())
    return (above[-1][1] if above else []), rows


def _has_file(cells: list[str]) -> bool:
    return any(cell.lower().endswith(IMAGE_ENDINGS) for cell in cells)


class _Index:
    """Finds the image that a cell names, by the longest end that their paths share."""

    def __init__(self, examples: list[Example]) -> None:
        self._has_test = any(example.split == "test" for example in examples)
        self._ends: dict[tuple[Any, ...], list[tuple[Example, str | None]]] = {}
        self._folders: set[str] = set()
        for example in examples:
            folders, key = names.path_parts(example.file.name)[:-1], name_key(example.file.name)
            self._folders.update(folders)
            for start, is_test in itertools.product(range(len(folders) + 1), (None, example.split == "test")):
                self._ends.setdefault((is_test, *folders[start:], key), []).append((example, example.split))
        self.keys = {end[-1] for end in self._ends}

    def find(self, cell: str, split: str | None, label: Any, where: str) -> Example | None:
        # Never match a missing train/1.png to test/1.png.
        is_test = split == "test" if split and self._has_test else None
        extra, end = names.path_parts(cell)[:-1], [name_key(cell)]
        while extra and (is_test, extra[-1], *end) in self._ends:
            end.insert(0, extra.pop())
        found = self._ends.get((is_test, *end), [])
        # The rest of the cell's path may be from another machine, unless it tells the dataset's files apart.
        is_deeper = extra and found and len(found[0][0].file.folders) >= len(end)
        if is_deeper and (extra[-1] in self._folders or (len(found) > 1 and len(end) > 1)):
            return None
        written = "/" + names.to_nfc(cell).strip().replace("\\", "/")
        for fits in (
            lambda name, *_: name.endswith(written) or written.endswith(name),
            lambda name, *_: name.rpartition(".")[0].endswith(written),
            lambda name, *_: name.lower().endswith("/" + written.lower().rpartition("/")[2]),
            lambda _, in_split, __: in_split == (split or "train"),
            lambda _, __, in_class: label and in_class == label,
        ):
            if len(found) > 1:
                found = [(e, at) for e, at in found if fits(f"/{e.file.name}", at, e.label)] or found
        if len(found) > 1:
            raise KitError(
                f"{where}: {cell!r} may be {found[0][0].file.name} or {found[1][0].file.name}. Write the "
                "path with its folder and extension, or remove one of the files."
            )
        return found[0][0] if found else None


class Labelling:
    """Reads the tables, and updates the examples in place."""

    def __init__(
        self, examples: list[Example], target: str | None, wanted: str | Sequence[str] | None
    ) -> None:
        self.missing: dict[str, str] = {}
        self.warnings: list[str] = []
        self.test_order: dict[str, int] = {}
        self.titles: list[str] = []  # The columns that the labels came from.
        self.separator: str | None = None  # This is set if one column holds several names.
        self._examples, self._target, self._wanted = examples, target, wanted
        self._has_class_folders = len({example.label for example in examples} - {None}) > 1
        # Each file's labels, and the rows that gave them.
        self._labels: dict[str, list[tuple[Any, str]]] = {}
        self._doubts: list[str] = []

    def apply(self, tables: dict[str, TableFile]) -> None:
        per_folder = Counter(name.rpartition("/")[0] for name in tables)
        usable = [
            ("test" if file.is_sample else names.split_of(name), file)
            for name, file in tables.items()
            if per_folder[name.rpartition("/")[0]] <= _MOST_TABLES and not _PROSE.fullmatch(file.name)
        ]
        index = _Index(self._examples if usable else [])
        # The sample submission is applied last, so that its ids and their order take precedence.
        for split, file in sorted(usable, key=lambda item: (item[0] == "test", item[1].is_sample)):
            try:
                self._apply(file, split, index)
            except NoHeader:
                if not (self._has_class_folders or file.is_sample or ".txt" in file.name):
                    self.warnings.append(
                        f"{file} is not used, because its first rows name none of the images."
                    )
        if self._labels:
            self.warnings.clear()
            self._relabel()
        elif self._doubts and (self._wanted or not self._has_class_folders):
            raise KitError(self._doubts[0])
        elif self._wanted or self._target in ("multilabel", "regression"):
            raise KitError(
                "The labels must be in a CSV file that names the images, but none has any. Add them."
            )
        self.warnings += [] if self._labels else self._doubts

    def _apply(self, file: TableFile, split: str | None, index: _Index) -> None:
        header, rows, column = _read(file, index.keys, len(self._examples))
        splits, others = [split] * len(rows), []
        for at, title in enumerate(header):
            cells = [row[at].strip() for _, row in rows]
            stated = list(map(names.split_named, cells)) if canonical(title) in _SPLIT_TITLES else []
            if 2 * stated.count(None) < len(stated):
                if None in (splits := stated):
                    (number, _), cell = rows[stated.index(None)], cells[stated.index(None)]
                    raise KitError(f"{file}, row {number}: {cell!r} is no split. Write train, val or test.")
            elif at != column and (title or any(cells)) and not (any(header) and is_index_title(title)):
                others.append((names.class_name(title), cells))
        has_labels = not file.is_sample and self._target != "mask"
        labels = self._labels_in(file, others, rows, split) if has_labels else []
        if split == "test" and len(labels) > 1 and len(set(labels)) == 1:
            labels = []  # Identical test labels are placeholders.
        for (number, row), in_split, label in zip(rows, splits, labels or [None] * len(rows), strict=True):
            cell, where = row[column], f"{file}, row {number}"
            if (example := index.find(cell, in_split, label, where)) is None:
                fault = f"row {number} of {file.name} names it, but there is no such image"
                self.missing[cell.strip() or where] = fault
                continue
            example.id, example.is_misplaced = cell, False
            if label is not None:
                self._labels.setdefault(example.file.name, []).append((label, where))
            # train.csv may list all labelled images, and val.csv may then move some to validation.
            if example.split in (None, "train"):
                example.split = in_split or example.split
            if example.split == "test":
                self.test_order[example.file.name] = number

    def _labels_in(
        self, file: TableFile, others: list[tuple[str, list[str]]], rows: Rows, split: str | None
    ) -> list[Any]:
        titles = [title for title, _ in others]
        columns = {title: cells for title, cells in others if are_marks(cells) or not is_id_title(title)}
        usual = [title for title in titles if canonical(title) in LABEL_TITLES]
        if wanted := self._wanted:
            if isinstance(wanted, str):  # A form's field can name several columns.
                wanted = [wanted] if columns_named(titles, wanted) else wanted.split(",")
            found = [columns_named(titles, title) for title in wanted]
            chosen = [titles[each[0]] for each in found] if all(found) else []
        elif self.titles and set(self.titles) <= set(titles):
            chosen = self.titles
        elif usual or split != "test":
            chosen = candidates(columns, self._target)
            # A table of sizes or ages beside class folders does not replace the classes.
            if self._has_class_folders and not usual and (len(chosen) == 1 or self._target == "class"):
                chosen = []
        else:
            return []
        if any(titles.count(title) > 1 for title in chosen):
            raise KitError(f"{file} has the columns {listed(titles)}. Give each a title of its own.")
        picked = {title: dict(others)[title] for title in chosen}
        labels = read_labels(picked, [number for number, _ in rows], self._target, file) if chosen else []
        if any(label not in (None, "") for label in labels):
            if self.titles not in ([], chosen) and len(self.titles + chosen) > 2:
                raise KitError(
                    f"{file} has the labels {listed(chosen)}, not {listed(self.titles)}. Correct it."
                )
            self.titles = chosen
            return labels
        if self._wanted or (columns and (usual or split != "test")):
            lack = f"the column {self._wanted!r}" if self._wanted else "a column that plainly is the label"
            self._doubts.append(
                f"{file} lacks {lack}. Its columns are {listed(titles)}. Name the right ones with "
                "label_column=, or load the folder of images by itself."
            )
            if len(usual) > 1 and not self._wanted:
                raise KitError(self._doubts[-1])
        return []

    def _relabel(self) -> None:
        given = [label for found in self._labels.values() for label, _ in found]
        if self._target is None and len(self.titles) == 1:
            check_are_classes(
                given, self.titles[0], next(iter(self._labels.values()))[0][1].rpartition(",")[0]
            )
        if self._target == "multilabel" and isinstance(given[0], str):
            self.separator = separator_in(set(given))
        stated = {example.split or "train" for example in self._examples if example.file.name in self._labels}
        classes = set(given)
        for example in self._examples:
            if found := self._labels.get(example.file.name):
                example.label = self._merged(example.file.name, found)
            elif (example.split or "train") in stated or ("train" in stated and example.label not in classes):
                example.label = None  # Its folder has a name like images_part_2, which is not a class.

    def _merged(self, name: str, found: list[tuple[Any, str]]) -> Any:
        if self.separator:  # An image may have a row for each of its classes.
            return frozenset().union(*(names_in(cell, self.separator) for cell, _ in found))
        (first, earlier), *others = found
        for label, where in others:
            if label != first:
                raise KitError(
                    f"{where} gives {name} the label {label!r}, but {earlier} gives it {first!r}. Keep one "
                    'row for each image, or pass target="multilabel" if each row names one of its classes.'
                )
        return first
