"""The places on this machine where a dataset may be stored."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from kit.data.names import canonical
from kit.runtime.platforms import kaggle_inputs

_DEPTH_INSIDE = 2  # This is deep enough for torchvision's MNIST/raw inside an attached dataset.


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kit"


def kit_data_folder() -> Path | None:
    """The folder that KIT_DATA names."""
    value = os.environ.get("KIT_DATA")
    return Path(value).expanduser() if value else None


def candidates(name: str) -> Iterator[Path]:
    """Yield the files and folders that may contain the dataset `name`, KIT_DATA before Kaggle's inputs.

    Only folders whose names contain `name` are searched, because an input can have millions of files.
    """
    own = kit_data_folder()

    def mentioning(paths: list[Path]) -> Iterator[Path]:
        matches = [path for path in paths if canonical(name) in canonical(path.name)]
        for match in sorted(matches, key=lambda path: len(path.name)):
            yield from _walk(match, _DEPTH_INSIDE)

    if own and own.is_dir():
        yield from mentioning(_children(own))
        yield own
    inputs = kaggle_inputs()
    yield from mentioning(inputs)
    # A notebook's output is named after the notebook, not after the data that it holds.
    for output in (path for path in inputs if path.parent.parent.name == "notebooks"):
        yield from mentioning(_children(output))


def find_attached(slug: str) -> Path | None:
    """Find the folder of a Kaggle competition or dataset that is attached to the notebook.

    The function first looks in the folder that the environment variable `KIT_DATA` names, so the same code
    can run on your own machine. It then looks in each place where Kaggle mounts inputs, and last in the
    working folder, where it also finds the zip archive that Kaggle's command line downloads.

    Args:
        slug: The last part of the competition's or dataset's address, such as "digit-recognizer".

    Returns:
        The path of the folder or archive, or None if there is none.
    """
    own = kit_data_folder()
    places = [*([own, *_children(own)] if own else []), *kaggle_inputs(), Path(slug)]
    found = next((path for path in places if slug and path.name == slug and path.is_dir()), None)
    return found or (archive if (archive := Path(f"{slug}.zip")).is_file() else None)


def _walk(path: Path, depth: int) -> Iterator[Path]:
    yield path
    if depth:
        for child in _children(path):
            yield from _walk(child, depth - 1)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []
