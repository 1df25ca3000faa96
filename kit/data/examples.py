"""Small example files, for trying a notebook before you have data of your own. They need no download."""

from __future__ import annotations

import csv
import importlib
import inspect
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kit._atomic import atomic_path
from kit.data.loading import load

# The `decimal` module itself is written in C, and has few docstrings.
_MODULES = {"arithmetic": "_pydecimal", "logging": "logging", "mail": "mailbox"}
_MOST_TEXTS = 80


def _write_table(path: Path, header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def _docstrings(module: str) -> Iterator[str]:
    for _, kind in inspect.getmembers(importlib.import_module(module), inspect.isclass):
        if kind.__module__.startswith(("decimal", module)):
            methods = filter(inspect.isfunction, vars(kind).values())
            yield from (" ".join(method.__doc__.split()) for method in methods if method.__doc__)


def write_example_texts(path: str | os.PathLike[str]) -> Path:
    """Write docstrings from Python's standard library, each labelled with the topic of its module.

    Args:
        path: The CSV file to write, for `load_texts`.

    Returns:
        The file's path.
    """
    texts = {label: sorted(set(_docstrings(module)))[:_MOST_TEXTS] for label, module in _MODULES.items()}
    _write_table(Path(path), ["text", "label"], ((text, label) for label in texts for text in texts[label]))
    return Path(path)


def write_example_competition(folder: str | os.PathLike[str]) -> Path:
    """Write the kit's sample of MNIST in the format of Kaggle's Digit Recognizer competition.

    Args:
        folder: The folder for `train.csv`, `test.csv` and `sample_submission.csv`.

    Returns:
        The folder's path.
    """
    folder, sample = Path(folder), load("mnist", sample=True)
    pixels = [f"pixel{number}" for number in range(784)]
    train, test = (images.reshape(-1, len(pixels)) for images in (sample.x_train, sample.x_test))
    _write_table(folder / "train.csv", ["label", *pixels], np.column_stack([sample.y_train, train]).tolist())
    _write_table(folder / "test.csv", pixels, test.tolist())
    _write_table(
        folder / "sample_submission.csv", ["ImageId", "Label"], ((n + 1, 0) for n in range(len(test)))
    )
    return folder
