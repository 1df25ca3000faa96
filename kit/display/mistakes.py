"""What a model gets wrong, class by class."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kit.display import frontend
from kit.display.images import Row, images_figure, wrap_rows
from kit.display.pictures import new_figure, show_explorer, show_figure
from kit.display.text import shorten

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE = 16
_COLUMNS = 8
_WORST = 10 * PAGE  # Nearly every number or mask is a little wrong, so only this many are kept.


class Mistakes:
    """The wrongly predicted images, the worst first."""

    def __init__(
        self,
        images: Any,
        labels: Any,
        predictions: Any,
        class_names: Sequence[str] | None,
        target: str | None = None,
    ) -> None:
        from kit.display.arrays import to_numpy
        from kit.display.targets import class_name, compare

        labels, predictions = to_numpy(labels), to_numpy(predictions)
        if not len(images) == len(labels) == len(predictions) > 0:
            raise ValueError(
                f"There are {len(images)} images, {len(labels)} labels and {len(predictions)} predictions. "
                "Pass the same number of each, and at least one."
            )
        found = compare(labels, predictions, class_names, target)
        wrong = found.is_wrong.nonzero()[0]
        if found.severity is not None:
            wrong = wrong[(-found.severity[wrong]).argsort(kind="stable")]
        self.rows: list[int] = wrong[: _WORST if found.summary else None].tolist()
        self._classes, self._summary = found.classes, found.summary
        self._is_ranked = found.severity is not None
        self._names = {label: class_name(label, class_names) for each in found.classes for label in each}
        self._captions = {row: found.caption(row) for row in self.rows}
        # Copy only the wrong images, so that the widgets neither keep the dataset in memory nor access a
        # device.
        arrays = (to_numpy(images), *found.masks)
        self._images, *self._masks = (dict(zip(self.rows, each[self.rows], strict=True)) for each in arrays)

    def of_class(self, label: Any) -> list[int]:
        return self.rows if label is None else [row for row in self.rows if label in self._classes[row]]

    def choices(self) -> list[tuple[str, Any]]:
        def counts(wrong: int, size: int) -> str:
            return f"(the worst {wrong:,} of {size:,})" if self._summary else f"({wrong:,} of {size:,} wrong)"

        sizes = Counter(label for each in self._classes for label in each)
        wrong = Counter(label for row in self.rows for label in self._classes[row])
        return [(f"all {counts(len(self.rows), len(self._classes))}", None)] + [
            (f"{shorten(self._names[label], 40)} {counts(wrong[label], sizes[label])}", label)
            for label in sorted(wrong)
        ]

    def page_figure(self, label: Any, page: int) -> Figure:
        rows = self.of_class(label)[(page - 1) * PAGE : page * PAGE]
        return self._figure(rows, "") if rows else new_figure(1, 1)

    def overview_figure(self) -> Figure:
        """Draw one page of mistakes, taking each class's most confident mistake before any second one."""
        count = len(self._classes)
        if self._summary:
            shown = self.rows[: _COLUMNS if self._masks else PAGE]
            return self._figure(shown, f"The worst of {count:,} images: {self._summary}")
        seen: Counter[Any] = Counter()
        rank = {}
        for row in self.rows:
            rank[row] = seen[key := tuple(self._classes[row])]
            seen[key] += 1
        rows = sorted(sorted(self.rows, key=rank.__getitem__)[:PAGE], key=self._classes.__getitem__)
        which = "the most confident" if self._is_ranked else "some"
        title = f"{len(self.rows):,} of {count:,} wrong ({len(self.rows) / count:.1%}): {which} by class"
        return self._figure(rows, title)

    def _figure(self, rows: list[int], title: str) -> Figure:
        from kit.display.arrays import to_numpy, to_pixels
        from kit.display.targets import overlay

        pixels = to_pixels([self._images[row] for row in rows])
        lines = [Row(pixels, "", [self._captions[row] for row in rows])]
        for name, masks in zip(("true", "said"), self._masks, strict=False):
            lines.append(Row(overlay(pixels, to_numpy([masks[row] for row in rows])), name))
        return images_figure(wrap_rows(lines, _COLUMNS), title, side=1.0)


def browse_mistakes(
    images: Any,
    labels: Any,
    predictions: Any,
    *,
    class_names: Sequence[str] | None = None,
    target: str | None = None,
    path: str | os.PathLike[str] | None = None,
) -> None:
    """Show the images that a model gets wrong, with their true and predicted labels.

    The figure shows up to 16 mistakes, spread over the classes. An interactive notebook also gets controls to
    page through all the mistakes of each true class. For numbers and masks, these are the 160 largest errors.

    Args:
        images: The images, as an array or tensor of shape (N, H, W), (N, H, W, C) or (N, C, H, W).
        labels: The true class of each image, or one-hot rows. They may also be rows of 0 and 1 for several
            classes, numbers, or masks.
        predictions: The predicted class of each image, or a row of logits or probabilities for each. With
            logits or probabilities, the most confident mistakes come first. For numbers, pass predictions in
            the labels' units. For masks, pass a class or scores for each pixel.
        class_names: The names to show in place of class numbers.
        target: The kind of the labels, as in `ImageData.target`. By default, their shape and values tell.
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
    mistakes = Mistakes(images, labels, predictions, class_names, target)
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
    true_class.layout.display = "none" if len(true_class.options) == 1 else None
    show_explorer([true_class, page], mistakes.page_figure)
