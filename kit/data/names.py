"""Compare and interpret the names of datasets, files, columns and splits."""

from __future__ import annotations

import re
import unicodedata

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    # These formats cannot be decoded. They are listed so that the user is told that they were left out.
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".dcm", ".dng", ".cr2", ".nef", ".arw"),
)

# The usual names of a label column, in order of preference.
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


def to_nfc(name: str) -> str:
    """Normalise a name to NFC, because macOS stores an accent as a separate character."""
    return unicodedata.normalize("NFC", name)


def canonical(name: str) -> str:
    """Normalise a name, so that FashionMNIST, fashion_mnist and fashion-mnist compare equal."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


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
    return title.isascii() and bool(re.fullmatch(r"|unnamed\d*|index|level0", canonical(title)))


def _words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_named(name: str) -> str | None:
    """Return the split that a name such as "Training", "seg_test", "val2017" or "trainSet.csv" means."""
    found = {SPLIT_WORDS.get(re.sub(r"(?<=.)(set|data|images)$", "", word)) for word in _words_in(name)}
    found.discard(None)
    return found.pop() if len(found) == 1 else None
