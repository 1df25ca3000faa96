"""Work out what a sample submission asks for, and turn a model's predictions into those cells."""

from __future__ import annotations

import numpy as np
from PIL import Image

from kit.data.arrays import ImageData
from kit.data.names import as_number, class_name, listed

_PROBABILITY_OF = "probability of "


def class_columns(header: list[str], data: ImageData) -> list[int]:
    """Return the column of each class, or no columns. The titles may share a prefix, as in "class_7"."""
    names = _predicted(data)
    for spell in (str, str.casefold):
        titles, wanted = [spell(class_name(title)) for title in header], list(map(spell, names))
        prefixes = {title.removesuffix(wanted[0]) for title in titles if title.endswith(wanted[0])}
        for prefix in sorted(prefixes, key=len) if len(names) > 1 else [""]:
            columns = [titles.index(prefix + name) for name in wanted if prefix + name in titles]
            if len(set(columns)) == len(names):
                return columns
    return []


def choose(titles: list[str], cells: set[str], data: ImageData, submit: str, where: str) -> str:
    """Return the value of `submit` that the sample asks for, given the `titles` and `cells` to fill in."""
    names, by_class = _predicted(data), bool(class_columns(titles, data))
    if not by_class and (len(titles) > 1 or (data.target in ("regression", "mask") and len(names) > 1)):
        raise ValueError(
            f"{where} has the columns {listed(titles)} to fill in, but the model predicts {listed(names)}. "
            "Load the data so that they match, or leave out `data` and pass the cells themselves."
        )
    numbers = [as_number(cell if data.target == "multilabel" else cell.replace(",", ".")) for cell in cells]
    has_fraction = any(number is not None and number % 1 for number in numbers)
    has_words = any(number is None and cell.strip() for cell, number in zip(cells, numbers, strict=True))
    if data.target == "regression":
        possible = likely = ["number"]
    elif data.target == "mask":
        possible = likely = ["rle by column", "rle by row"]
    elif by_class:
        possible = ["probability", "class"]
        likely = possible[:1] if has_fraction or data.target == "class" else possible
    elif data.target == "multilabel":
        possible = ["class"]
        likely = [] if has_fraction else possible
    else:
        chances = [_PROBABILITY_OF + name for name in names]
        possible = ["class", "class number", *chances]
        positive = [name for name in names if name.casefold() == titles[0].casefold()]
        positive = positive or (list(names[1:]) if names in (("0", "1"), ("False", "True")) else [])
        likely = [_PROBABILITY_OF + name for name in positive] or (chances if len(names) == 2 else [])
        if submit == "probability" and positive:
            return likely[0]
        if (has_words and not has_fraction) or not cells or (has_fraction and cells <= set(names)):
            likely = ["class"]
        elif not has_fraction:
            are_numbers = all(as_number(name) is not None for name in names)
            likely = ["class", *([] if are_numbers else ["class number"]), *likely]
    if submit in possible:
        return submit
    if submit == "auto" and len(likely) == 1:
        return likely[0]
    fault = "does not settle what to write" if submit == "auto" else f"cannot be filled in with {submit!r}"
    options = " or ".join(f'submit="{each}"' for each in ((submit == "auto" and likely) or possible)[:6])
    held = listed(sorted(cells), 3) or "nothing"
    raise ValueError(
        f"{where} holds {held} under {listed(titles)}, which {fault} for the classes "
        f"{listed(names)}. See how the competition is scored, and pass {options}."
    )


def answers(predictions: np.ndarray, data: ImageData, submit: str, by_class: bool) -> np.ndarray:
    """Return the cells for the predictions. With `by_class`, there is a column for each class."""
    if data.target == "mask":
        return _encoded(_masks(predictions, data), data, by_column=submit == "rle by column")
    names = np.array(data.class_names, object)
    if predictions.shape[1:] != names.shape:
        raise ValueError(
            f"With `data`, the predictions need a column for each of {listed(data.class_names)}, but they "
            f"have the shape {predictions.shape}. Pass the model's probabilities, not its classes."
        )
    if data.target == "regression":
        return predictions
    if data.target == "multilabel" or submit.startswith("probability"):
        _check_probabilities(predictions, add_up=data.target == "class")
    if submit.startswith("probability"):
        return predictions if by_class else predictions[:, names == submit.removeprefix(_PROBABILITY_OF)]
    if data.target == "multilabel":
        chosen = predictions > 0.5
        return (
            chosen.astype(int) if by_class else np.array([[data._separator.join(names[r])] for r in chosen])
        )
    best = predictions.argmax(1)[:, None]
    if by_class:
        return (best == np.arange(len(names))).astype(int)
    return best if submit == "class number" else names[best]


def _predicted(data: ImageData) -> tuple[str, ...]:
    return data.class_names[1:] if data.target == "mask" else data.class_names  # Class 0 is the background.


def _check_probabilities(values: np.ndarray, add_up: bool) -> None:
    # The tolerance allows for bf16 rounding.
    if values.min() < 0 or values.max() > 1 or (add_up and not np.allclose(values.sum(1), 1, atol=0.02)):
        function = "softmax" if add_up else "sigmoid"
        raise ValueError(f"The predictions are not probabilities. Apply {function} to the model's outputs.")


def _masks(predictions: np.ndarray, data: ImageData) -> np.ndarray:
    """Return a class number for each pixel."""
    size, count = data.x_test.shape[1:3], len(data.class_names)
    axes = [axis for axis, rest in ((1, slice(2, 4)), (3, slice(1, 3))) if predictions.shape[rest] == size]
    if predictions.ndim == 4 and len(axes) == 1 and predictions.shape[axes[0]] in (1, count):
        if predictions.shape[axes[0]] > 1:
            return np.asarray(predictions.argmax(axes[0]))
        predictions = predictions.squeeze(axes[0])
    if predictions.shape[1:] == size:
        if predictions.dtype.kind == "f" and count == 2:
            _check_probabilities(predictions, add_up=False)
            return predictions > 0.5
        if np.isin(predictions, range(count)).all():
            return predictions
    raise ValueError(
        f"The predictions of shape {predictions.shape} are not masks of {size[0]}×{size[1]}. Give each pixel "
        f"a class number from 0 to {count - 1}, or a score for each class."
    )


def _encoded(masks: np.ndarray, data: ImageData, by_column: bool) -> np.ndarray:
    """Run-length encode each class at its image's original size, as pairs of a start from 1 and a length."""
    cells = np.empty((len(masks), len(data.class_names) - 1), object)
    for row, mask in enumerate(masks):
        height, width = mask.shape if data.test_sizes is None else data.test_sizes[row]
        image = Image.fromarray(mask.astype(np.uint8)).resize((width, height), Image.Resampling.NEAREST)
        pixels = np.asarray(image).T.ravel() if by_column else np.asarray(image).ravel()
        for column in range(cells.shape[1]):
            runs = np.flatnonzero(np.diff(pixels == column + 1, prepend=False, append=False)) + 1
            runs[1::2] -= runs[::2]
            cells[row, column] = " ".join(map(str, runs.tolist()))
    return cells
