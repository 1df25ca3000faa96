"""Learning curves, with one panel per metric that shows both its training and its validation values."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kit.display.pictures import INK, LITERAL, new_figure, show_figure
from kit.display.text import shorten

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]
Rows = Iterable[Mapping[str, Any]]

MAX_PANELS = 9
_AXIS_NAMES = ("epoch", "step", "iteration")
_SPLIT = re.compile(r"^(?:train|training|val|valid|validation|test)[_ ]")
COLOURS = ("#1f6fd0", "#e8710a", "#188050", "#a347ba", "#c5283d", "#128c9e", "#7a6a53", "#666666")
MOST_MARKERS = 40


def is_drawable(x: float, y: float) -> bool:
    """Return whether a point is not NaN, and is small enough not to overflow when the axes are scaled."""
    return abs(x) < 1e300 and abs(y) < 1e300


def split_into_panels(curves: Curves) -> Mapping[str, Curves]:
    """'loss', 'val_loss' and 'validation/main/loss' all go under 'loss'."""
    panels: dict[str, dict[str, Any]] = {}
    for name, curve in curves.items():
        panels.setdefault(_SPLIT.sub("", name.rpartition("/")[2]) or name, {})[name] = curve
    return panels


def panel_heading(metric: str, curves: Curves) -> str:
    heading = shorten(metric if len(curves) > 1 else next(iter(curves)), 32)
    is_finite = all(all(map(is_drawable, xs, ys)) for xs, ys in curves.values())
    return heading if is_finite else f"{heading} (has NaN or inf)"


def curves_figure(
    curves: Curves, x_label: str, *, title: str = "", marker: str | None = "o", grid: bool = True
) -> Figure:
    panels = split_into_panels(curves)
    shown = list(panels)[:MAX_PANELS]
    if len(panels) > MAX_PANELS:
        title = f"{title} (the first {MAX_PANELS} of {len(panels)} metrics)".strip()
    columns = 2 if len(shown) == 4 else max(1, min(3, len(shown)))
    rows = max(1, math.ceil(len(shown) / columns))
    panel_width, panel_height = (5.6, 4.2, 3.2)[columns - 1], 2.7
    width, height = columns * panel_width, rows * panel_height + (0.3 if title else 0)
    figure = new_figure(width, height)
    if title:
        figure.text(0.1 / width, 1 - 0.2 / height, shorten(title, 60), size=11, weight="bold", **LITERAL)
    # The margins are fixed. A layout engine would draw everything twice, and would shift the panels between
    # updates.
    for index, metric in enumerate(shown):
        row, column = divmod(index, columns)
        left, bottom = column * panel_width + 0.65, (rows - 1 - row) * panel_height + 0.48
        size = ((panel_width - 0.85) / width, (panel_height - 0.8) / height)
        axes = figure.add_axes((left / width, bottom / height, *size), facecolor="white")
        _draw_panel(axes, metric, panels[metric], marker)
        _style_panel(axes, x_label, grid)
    return figure


def _draw_panel(axes: Axes, metric: str, curves: Curves, marker: str | None) -> None:
    for index, (xs, ys) in enumerate(curves.values()):
        ys = [y if is_drawable(x, y) else math.nan for x, y in zip(xs, ys, strict=True)]
        dot = marker if len(xs) <= MOST_MARKERS else None
        axes.plot(xs, ys, color=COLOURS[index % len(COLOURS)], linewidth=1.6, marker=dot, markersize=3.5)
    axes.set_title(panel_heading(metric, curves), loc="left", y=1.0, fontsize=10, **LITERAL)
    if len(curves) > 1:
        # The labels are set afterwards, because matplotlib leaves labels that begin with an underscore out of
        # a legend. See `_get_legend_handles_labels` in
        # https://github.com/matplotlib/matplotlib/blob/v3.11.2/lib/matplotlib/legend.py
        legend = axes.legend(axes.lines, ["-"] * len(curves), frameon=False, fontsize=8.5)
        for text, name in zip(legend.get_texts(), curves, strict=True):
            text.set(text=shorten(name, 32), **LITERAL)


def _style_panel(axes: Axes, x_label: str, grid: bool) -> None:
    from matplotlib.ticker import MaxNLocator

    low, high = axes.get_xlim()
    whole = high - low > 1 or all(float(x).is_integer() for x in axes.dataLim.intervalx)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=whole, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter("{x:.6g}")
    axes.set_xlabel(shorten(x_label, 36), fontsize=9, **LITERAL)
    axes.tick_params(length=0, labelsize=8.5, labelcolor=INK)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color("#bbbbbb")
    if grid:
        axes.grid(color="#e8e8e8", linewidth=0.8)


def curves_from_rows(rows: Rows, keys: Iterable[str], x: str) -> Curves:
    """Return a curve for each key that has values. A row without `x` uses its position, counted from 1."""
    curves: dict[str, tuple[list[float], list[float]]] = {key: ([], []) for key in keys}
    for position, row in enumerate(rows, 1):
        for key, (xs, ys) in curves.items():
            if row.get(key) is not None:
                xs.append(plain_number(x, row.get(x, position)))
                ys.append(plain_number(key, row[key]))
    return {str(key): curve for key, curve in curves.items() if curve[0]}


def _as_rows(history: Any) -> list[Mapping[str, Any]]:
    history = getattr(history, "history", history)  # Unwrap a Keras History.
    if hasattr(history, "keys"):  # Columns: a dict of lists, or a data frame.
        columns = {key: history[key] for key in history}
        if all(hasattr(column, "__iter__") for column in columns.values()):
            lists = {key: list(column) for key, column in columns.items()}
            length = max(map(len, lists.values()), default=0)
            return [{key: c[i] for key, c in lists.items() if i < len(c)} for i in range(length)]
    elif isinstance(history, Iterable):
        rows = list(history)
        if all(isinstance(row, Mapping) for row in rows):
            return rows
    raise TypeError(
        "plot_curves needs a list of dicts, a dict of lists such as {'loss': [...]}, or a History."
    )


def plot_curves(
    history: Any,
    keys: str | Sequence[str] | None = None,
    *,
    x: str | None = None,
    title: str = "",
    path: str | os.PathLike[str] | None = None,
) -> None:
    """Plot learning curves, with one panel per metric.

    Training and validation values of a metric, such as `loss` and `val_loss`, share a panel. At most nine
    panels are drawn. Outside a notebook, a line of text is printed in place of the figure.

    Args:
        history: A list of dicts, a dict of lists, a pandas DataFrame or a Keras `History`.
        keys: The name or names of the metrics to plot. The default is every numeric metric.
        x: The key to use for the x-axis. The default is the first of "epoch", "step" and "iteration" that the
            history has. If it has none, the entries are numbered from 1.
        title: The title of the figure.
        path: An image file to save the figure to.

    Raises:
        TypeError: `history` is none of the above, or a value is not a single number.
        ValueError: The history has no numbers, or lacks a key that you asked for.

    Example:
        >>> from kit.display import plot_curves
        >>> plot_curves({"loss": [0.9, 0.5, 0.3], "val_loss": [1.0, 0.6, 0.5]}, path="curves.png")
        [picture] loss, val_loss: saved as curves.png
    """
    rows = _as_rows(history)
    present = list(dict.fromkeys(key for row in rows for key in row))
    wanted = [keys] if isinstance(keys, str) else list(keys or ())
    for key in wanted + ([] if x is None else [x]):
        if key not in present:
            raise ValueError(f"The history has no {key!r}. It has: {', '.join(map(str, present))}.")
    x = x or next((name for name in _AXIS_NAMES if name in present), "epoch")
    if not wanted:
        words = {key for row in rows for key, value in row.items() if isinstance(value, str)}
        wanted = [key for key in present if key not in {x, *_AXIS_NAMES, "elapsed_time", *words}]
    curves = curves_from_rows(rows, wanted, x)
    if not curves:
        raise ValueError("The history holds no numbers to plot. Train for at least one epoch first.")
    show_figure(lambda: curves_figure(curves, x, title=title), title or ", ".join(curves), path)


def plain_number(name: str, value: Any) -> float:
    """Convert `value` to an int or float. Reading a one-element tensor waits for its device."""
    if type(value) in (float, int):
        return value
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    elif hasattr(value, "numpy") and tuple(value.shape) == ():
        value = value.numpy().item()
    if not isinstance(value, numbers.Real):
        kind = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise TypeError(f"{name!r} must be one number, not {kind}. Pass a float, such as a mean.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)
