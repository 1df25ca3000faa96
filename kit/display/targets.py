"""Show each kind of target, and compare it with a model's predictions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Names = Sequence[str] | None

_MOST_LINES = 4
_IGNORED = 255


class Comparison(NamedTuple):
    is_wrong: np.ndarray
    severity: np.ndarray | None  # The rows with the highest values are shown first.
    classes: list[list[Any]]  # The classes under which each row is listed.
    caption: Callable[[int], list[str]]
    summary: str = ""  # This is set where nearly every row is a little wrong.
    masks: tuple[np.ndarray, ...] = ()  # The true and the predicted masks.


def target_of(labels: np.ndarray, names: Names, target: str | None) -> str:
    if target not in (None, *_COMPARE):
        raise ValueError(f'target is {target!r}. Give "class", "multilabel", "regression" or "mask".')
    if target or labels.ndim > 2:
        return target or "mask"
    if labels.ndim == 2 and labels.shape[1] > 1:
        return "multilabel" if np.isin(labels, (0, 1)).all() else "regression"
    is_number = labels.dtype.kind == "f" and ((labels % 1).any() or (names is not None and len(names) == 1))
    return "regression" if is_number else "class"


def class_name(label: Any, class_names: Sequence[str] | None) -> str:
    if class_names is None:
        return str(label)
    if isinstance(label, str) or label != int(label) or not 0 <= label < len(class_names):
        raise ValueError(f"Label {label!r} has no name: class_names covers 0 to {len(class_names) - 1}.")
    return str(class_names[int(label)])


def describe(label: np.ndarray, names: Names, target: str) -> list[str]:
    """Return the lines of a caption for one image's label."""
    values = np.ravel(label)
    if target == "class":
        return [class_name(values.argmax() if len(values) > 1 else values.tolist()[0], names)]
    if target == "multilabel":
        return _cut([class_name(at, names) for at in np.flatnonzero(values > 0.5)] or ["(none)"])
    titles = [f"{class_name(at, names)[:6]} " if names is not None else "" for at in range(len(values))]
    return _cut([f"{title}{value:.5g}" for title, value in zip(titles, values, strict=True)])


def overlay(pixels: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Paint each class but 0 in its colour over a grey copy of the image. Ignored pixels are white."""
    from matplotlib import colormaps

    masks = _as_masks(masks, pixels.shape[1:3])
    colours = np.array(colormaps["tab10"](np.arange(10)))[:, :3]
    paint = np.where((masks == _IGNORED)[..., None], 1, colours[masks % len(colours)])
    grey = pixels[..., :3].mean(3, keepdims=True)
    return np.asarray(np.where((masks > 0)[..., None], 0.7 * paint + 0.3 * grey, 0.6 * grey).clip(0, 1))


def compare(labels: np.ndarray, predictions: np.ndarray, names: Names, target: str | None) -> Comparison:
    if predictions.dtype.kind == "f" and np.isnan(predictions).any():
        raise ValueError("The predictions hold NaN, so training has diverged. Try a lower learning rate.")
    kind = target_of(labels, names, target)
    is_one_hot = not target and kind == "multilabel" and (labels.sum(1) == 1).all()
    return _COMPARE["class" if is_one_hot else kind](labels, predictions, names)


def _cut(lines: list[str]) -> list[str]:
    extra = len(lines) - _MOST_LINES + 1
    return lines if extra < 2 else [*lines[:-extra], f"and {extra} more"]


def _classes(truth: np.ndarray, predictions: np.ndarray, names: Names) -> Comparison:
    if truth.ndim == 2:  # The labels are one-hot rows or a single column.
        truth = truth.argmax(1) if truth.shape[1] > 1 else truth[:, 0]
    if truth.ndim != 1:
        raise ValueError(f"labels must hold a class for each image, not have the shape {truth.shape}.")
    guesses, confidence = _guesses(predictions)
    if (truth.dtype.kind in "OSU") != (guesses.dtype.kind in "OSU"):
        raise ValueError(
            "Labels and predictions must both be numbers or both be names. To show names for class "
            "numbers, pass class_names."
        )
    if truth.dtype.kind not in "OSU":
        truth, guesses = truth.astype(int), guesses.astype(int)
    named = {label: class_name(label, names) for label in {*truth.tolist(), *guesses.tolist()}}

    def caption(row: int) -> list[str]:
        sure = [] if confidence is None else [f"{confidence[row]:.0%} sure"]
        return [f"true: {named[truth[row]]}", f"said: {named[guesses[row]]}", *sure]

    return Comparison(truth != guesses, confidence, truth[:, None].tolist(), caption)


def _guesses(predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The predicted classes, and the probability of each if scores were given."""
    if predictions.ndim == 2 and predictions.shape[1] == 1:
        predictions = predictions[:, 0]
    if predictions.ndim == 1 and not (predictions.dtype.kind == "f" and (predictions % 1).any()):
        return predictions, None
    if predictions.ndim != 2:
        raise ValueError(
            "predictions must be classes of shape (N,) or scores of shape (N, classes). If you have one "
            "score per image, compare it with a threshold first, as in scores > 0.5."
        )
    scores = np.nan_to_num(predictions.astype(np.float32)).astype(np.float64)
    # Scores that are not probabilities are logits. The tolerance allows for bf16 rounding.
    if scores.min() < 0 or not np.allclose(scores.sum(1), 1, atol=0.02):
        scores = np.exp(scores - scores.max(1, keepdims=True))
    return scores.argmax(1), scores.max(1) / scores.sum(1)


def _columns(truth: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first, second = (array.reshape(len(array), -1).astype(np.float64) for array in (truth, predictions))
    if first.shape != second.shape:
        raise ValueError(f"The labels have the shape {truth.shape}, so the predictions need that shape too.")
    return first, second


def _labels(truth: np.ndarray, predictions: np.ndarray, names: Names) -> Comparison:
    truth, scores = _columns(truth, predictions)
    if scores.min() < 0 or scores.max() > 1:
        scores = (1 + np.tanh(scores / 2)) / 2  # This is the sigmoid, without overflow.
    is_wrong = (scores > 0.5) != truth

    def caption(row: int) -> list[str]:
        wrong = np.flatnonzero(is_wrong[row])
        return _cut([f"{'missed' if truth[row, at] else 'extra'}: {class_name(at, names)}" for at in wrong])

    classes = [np.flatnonzero(row).tolist() for row in truth]
    return Comparison(is_wrong.any(1), np.abs(scores - truth).max(1), classes, caption)


def _numbers(truth: np.ndarray, predictions: np.ndarray, names: Names) -> Comparison:
    truth, guesses = _columns(truth, predictions)
    errors = np.abs(guesses - truth)
    relative = errors / np.where(truth.std(0) > 0, truth.std(0), 1)  # The columns may have different units.

    def caption(row: int) -> list[str]:
        at = int(relative[row].argmax())
        title = [class_name(at, names)] if truth.shape[1] > 1 else []
        return [*title, f"true: {truth[row, at]:.5g}", f"said: {guesses[row, at]:.5g}"]

    summary = "mean absolute error " + ", ".join(_cut([f"{error:.3g}" for error in errors.mean(0)]))
    return Comparison(errors.any(1), relative.max(1), [[]] * len(truth), caption, summary)


def _as_masks(masks: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return a class number for each pixel, given those, scores for each class, or one score."""
    if masks.ndim == 4:
        axis = 3 if masks.shape[1:3] == size else 1
        masks = masks.argmax(axis) if masks.shape[axis] > 1 else masks.squeeze(axis)
    if masks.shape[1:] != size:
        raise ValueError(f"Each mask must be {size[0]}×{size[1]}, but they have the shape {masks.shape}.")
    if masks.dtype.kind == "f" and (masks.min() < 0 or (masks % 1).any()):
        masks = masks > (0.5 if masks.min() >= 0 and masks.max() <= 1 else 0)
    return masks if masks.dtype.kind in "iu" else masks.astype(np.uint8)


def _masks(truth: np.ndarray, predictions: np.ndarray, names: Names) -> Comparison:
    size = truth.shape[2:] if truth.ndim == 4 and truth.shape[1] < truth.shape[3] else truth.shape[1:3]
    masks = _as_masks(truth, size), _as_masks(predictions, size)
    # As in mask files, 255 is the foreground where there is no other class.
    truth, guesses = (each // 255 if ((each == 0) | (each == 255)).all() else each for each in masks)
    is_counted = truth != _IGNORED
    shares = ((truth != guesses) & is_counted).sum((1, 2)) / is_counted.sum((1, 2)).clip(1)
    classes = [[label for label in np.unique(mask).tolist() if 0 < label < _IGNORED] for mask in truth]
    summary = f"{shares.mean():.1%} of the pixels are wrong"
    return Comparison(
        shares > 0, shares, classes, lambda row: [f"{shares[row]:.1%} wrong"], summary, (truth, guesses)
    )


_COMPARE = {"class": _classes, "multilabel": _labels, "regression": _numbers, "mask": _masks}
