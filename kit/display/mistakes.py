"""What a classifier gets wrong, class by class."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kit.display import frontend
from kit.display.images import class_name, images_figure, wrap_rows
from kit.display.pictures import new_figure, show_explorer, show_figure
from kit.display.text import shorten

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.figure import Figure

PAGE = 16
_COLUMNS = 8


def _true_classes(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2:  # The labels are one-hot rows or a single column.
        return labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"labels must hold a class for each image, not have the shape {labels.shape}.")
    return labels


def _guesses(predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The predicted classes, and the probability of each if scores were given."""
    import numpy as np

    if predictions.ndim == 2 and predictions.shape[1] == 1:
        predictions = predictions[:, 0]
    if predictions.dtype.kind == "f" and np.isnan(predictions).any():
        raise ValueError("The predictions hold NaN, so training has diverged. Try a lower learning rate.")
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


class Mistakes:
    """The wrongly classified images, the most confident first."""

    def __init__(self, images: Any, labels: Any, predictions: Any, class_names: Sequence[str] | None) -> None:
        from kit.display.arrays import to_numpy

        truth, predictions = _true_classes(to_numpy(labels)), to_numpy(predictions)
        if not len(images) == len(truth) == len(predictions) > 0:
            raise ValueError(
                f"There are {len(images)} images, {len(truth)} labels and {len(predictions)} predictions. "
                "Pass the same number of each, and at least one."
            )
        guesses, self._confidence = _guesses(predictions)
        if (truth.dtype.kind in "OSU") != (guesses.dtype.kind in "OSU"):
            raise ValueError(
                "Labels and predictions must both be numbers or both be names. To show names for class "
                "numbers, pass class_names."
            )
        if truth.dtype.kind not in "OSU":
            truth, guesses = truth.astype(int), guesses.astype(int)
        self._truth, self._guesses = truth.tolist(), guesses.tolist()
        self._names = {label: class_name(label, class_names) for label in {*self._truth, *self._guesses}}
        wrong = (truth != guesses).nonzero()[0]
        if self._confidence is not None:
            wrong = wrong[(-self._confidence[wrong]).argsort(kind="stable")]
        self.rows: list[int] = wrong.tolist()
        # Copy only the misclassified images, so that the widgets neither keep the dataset in memory nor
        # access a device.
        self._images = dict(zip(self.rows, to_numpy(images)[wrong], strict=True))

    def of_class(self, label: Any) -> list[int]:
        return self.rows if label is None else [row for row in self.rows if self._truth[row] == label]

    def choices(self) -> list[tuple[str, Any]]:
        sizes, wrong = Counter(self._truth), Counter(self._truth[row] for row in self.rows)
        return [(f"all ({len(self.rows):,} of {len(self._truth):,} wrong)", None)] + [
            (f"{shorten(self._names[label], 40)} ({wrong[label]:,} of {sizes[label]:,} wrong)", label)
            for label in sorted(wrong)
        ]

    def page_figure(self, label: Any, page: int) -> Figure:
        rows = self.of_class(label)[(page - 1) * PAGE : page * PAGE]
        return self._figure(rows, "") if rows else new_figure(1, 1)

    def overview_figure(self) -> Figure:
        """Draw one page of mistakes, taking each class's most confident mistake before any second one."""
        seen: Counter[Any] = Counter()
        rank = {}
        for row in self.rows:
            rank[row] = seen[self._truth[row]]
            seen[self._truth[row]] += 1
        rows = sorted(sorted(self.rows, key=rank.__getitem__)[:PAGE], key=self._truth.__getitem__)
        share = len(self.rows) / len(self._truth)
        which = "some" if self._confidence is None else "the most confident"
        title = f"{len(self.rows):,} of {len(self._truth):,} wrong ({share:.1%}): {which} by class"
        return self._figure(rows, title)

    def _figure(self, rows: list[int], title: str) -> Figure:
        from kit.display.arrays import to_pixels

        captions = []
        for row in rows:
            truth, guess = self._names[self._truth[row]], self._names[self._guesses[row]]
            sure = [] if self._confidence is None else [f"{self._confidence[row]:.0%} sure"]
            captions.append([f"true: {truth}", f"said: {guess}", *sure])
        pixels = to_pixels([self._images[row] for row in rows])
        return images_figure(wrap_rows(pixels, captions, _COLUMNS), title, side=1.0)


def browse_mistakes(
    images: Any,
    labels: Any,
    predictions: Any,
    *,
    class_names: Sequence[str] | None = None,
    path: str | os.PathLike[str] | None = None,
) -> None:
    """Show the images that a classifier gets wrong, with their true and predicted classes.

    The figure shows up to 16 mistakes, spread over the classes. An interactive notebook also gets controls to
    page through all the mistakes of each true class.

    Args:
        images: The images, as an array or tensor of shape (N, H, W), (N, H, W, C) or (N, C, H, W).
        labels: The true class of each image, or one-hot rows.
        predictions: The predicted class of each image, or a row of logits or probabilities for each. With
            logits or probabilities, the most confident mistakes come first.
        class_names: The names to show in place of class numbers.
        path: An image file to save the figure to. Nothing is saved if there are no mistakes.

    Raises:
        ValueError: The three inputs differ in length or have unsupported shapes, the predictions contain NaN,
            or a class has no name in `class_names`.

    Example:
        >>> import kit
        >>> data = kit.data.load("mnist", sample=True)
        >>> images, labels = data.x_test[:4], data.y_test[:4]
        >>> kit.display.browse_mistakes(images, labels, [7, 7, 7, 7], path="mistakes.png")
        [picture] mistakes among 4 images: saved as mistakes.png
        >>> kit.display.browse_mistakes(images, labels, labels)
        No mistakes among 4 images.
    """
    mistakes = Mistakes(images, labels, predictions, class_names)
    if not mistakes.rows:
        frontend.print_line(f"No mistakes among {len(images):,} images.")
        return
    show_figure(mistakes.overview_figure, f"mistakes among {len(images):,} images", path)
    if not frontend.has_controls():
        return
    import ipywidgets as widgets

    true_class = widgets.Dropdown(options=mistakes.choices(), description="True class")
    page = widgets.IntSlider(1, min=1, description="Page", continuous_update=False)

    def count_pages(_change: object = None) -> None:
        page.value, page.max = 1, math.ceil(len(mistakes.of_class(true_class.value)) / PAGE)
        page.disabled = page.max == 1

    count_pages()
    true_class.observe(count_pages, "value")
    show_explorer([true_class, page], mistakes.page_figure)
