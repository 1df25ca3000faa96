"""Compare and interpret the names of datasets, files, columns and splits."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    # These formats cannot be decoded. They are listed so that the user is told that they were left out.
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".dcm", ".dng", ".cr2", ".nef", ".arw"),
)

# The usual names of a label column.
LABEL_TITLES = (
    *("label", "labels", "class", "target", "digit", "y", "classes", "classname", "labelname", "category"),
    *("breed", "species", "diagnosis", "classid", "labelid", "categoryid", "prediction", "predicted"),
)
_ID_TITLE = re.compile(r"(image|img|file|picture|photo|row|sample|test)?(id|idcode|name|path|file)?s?")

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_WHOLE = re.compile(r"(-?\d+)(?:[.,]0+)?")
# This matches a whole number as pandas, a spreadsheet or `np.savetxt` writes it, but not "1,000" or "1E+1".
_WHOLE_FLOAT = re.compile(r"(-?\d+)[.,](?!000$)0+|(-?\d\.\d+e[-+]\d\d)", re.IGNORECASE)
_MISSING = frozenset(("", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null"))
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)


def to_nfc(name: str) -> str:
    """Normalise a name to NFC, because macOS stores an accent as a separate character."""
    return unicodedata.normalize("NFC", name)


def as_number(cell: str) -> float | None:
    """Return the number in a cell, or None. Unlike `float`, this refuses "nan", "inf" and "1_0"."""
    return float(cell) if _NUMBER.fullmatch(cell.strip()) else None


def class_name(cell: str) -> str:
    """Normalise a label. "1.0" becomes "1", because pandas writes floats if a column has a missing value."""
    name = to_nfc(cell).strip()
    if (whole := _WHOLE_FLOAT.fullmatch(name)) and (whole[1] or float(name).is_integer()):
        return whole[1] or str(int(float(name)))
    return name


def is_missing(cell: str) -> bool:
    return cell.strip() in _MISSING


def sorted_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """Sort the class names. Numbers are sorted by value, so that the class "10" gets the label 10."""
    names = sorted(set(labels))
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names)
    return tuple(sorted(names, key=int) if are_numbers else names)


def similar_classes(classes: Iterable[str], where: object) -> Iterator[str]:
    """Yield a warning for each class that may be another spelling of an earlier one."""
    first: dict[str, str] = {}
    for name in classes:
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".!")
        if len(name) > 1 and (similar := first.setdefault(key, name)) != name:
            yield f"{where}: {similar!r} and {name!r} are two classes. If they are one, spell them alike."


def canonical(name: str) -> str:
    """Normalise a name, so that FashionMNIST, fashion_mnist and fashion-mnist compare equal."""
    return re.sub(r"[\W_]", "", name.lower())


def listed(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(repr(name[:40]) for name in names[:most]) + (", …" if len(names) > most else "")


def path_parts(name: str) -> list[str]:
    return to_nfc(name).strip().lower().replace("\\", "/").split("/")


def name_key(name: str) -> str:
    """Normalise a file name, so that "images/007.JPG", "007" and a spreadsheet's 7 compare equal."""
    name = path_parts(name)[-1]
    stem = name.rpartition(".")[0] if name.endswith(IMAGE_ENDINGS) else name
    whole = _WHOLE.fullmatch(stem)
    return (whole[1].lstrip("0") or "0") if whole else stem


def is_id_title(title: str) -> bool:
    """Return whether a column name is one like id, ImageId or file_name."""
    return len(name := canonical(title)) > 1 and bool(_ID_TITLE.fullmatch(name))


def is_index_title(title: str) -> bool:
    """Return whether a column name is one that pandas gives to a saved index."""
    return bool(re.fullmatch(r"|unnamed\d*|index|level0", canonical(title)))


def _words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_named(name: str) -> str | None:
    """Return the split that a name such as "Training", "seg_test", "val2017" or "trainSet.csv" means."""
    found = {SPLIT_WORDS.get(re.sub(r"(?<=.)(set|data|images)$", "", word)) for word in _words_in(name)}
    found.discard(None)
    return found.pop() if len(found) == 1 else None


def split_of(path: str) -> str | None:
    """Return the split that the last part of a path to name one means."""
    return next(filter(None, map(split_named, reversed(path.split("/")))), None)
