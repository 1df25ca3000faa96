"""Make, show and save figures without pyplot, so the user's back end and open figures stay as they are."""

from __future__ import annotations

import base64
import io
import os
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kit._atomic import atomic_path
from kit.display import frontend
from kit.display.fonts import fallback_fonts
from kit.display.text import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INK = "#333333"
# Use these options for any text from the user, so that "$5 or $6" is not parsed as a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False, "color": INK}
# Figures are drawn at a higher resolution than they are shown, which keeps text sharp on high-DPI screens.
_DRAWN_DPI, _SHOWN_DPI = 144, 96


def new_figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), facecolor="white")
    figure.set_layout_engine("none")  # This overrides the user's rcParams.
    return figure


def to_png(figure: Figure) -> bytes:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure.set_dpi(_DRAWN_DPI)
    buffer = io.BytesIO()
    with fallback_fonts(figure):
        FigureCanvasAgg(figure).print_png(buffer, metadata={"Software": None})
    return buffer.getvalue()


def shown_width(png: bytes) -> int:
    """Return the width at which to show a PNG, in CSS pixels."""
    (width,) = struct.unpack(">I", png[16:20])
    return int(width) * _SHOWN_DPI // _DRAWN_DPI


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Save a figure atomically. The file extension chooses the format, and the default is PNG."""
    with fallback_fonts(figure), atomic_path(path) as partial:
        figure.savefig(partial, format=partial.suffix[1:] or "png", dpi=_DRAWN_DPI)


def _label(caption: str) -> str:
    return f"[picture] {one_line(caption)}"


def _show_in(slot: frontend.Slot, figure: Figure, caption: str) -> None:
    png = to_png(figure)
    data = {"image/png": base64.b64encode(png).decode(), "text/plain": _label(caption)}
    slot.show(data, {"image/png": {"width": shown_width(png)}})


def show_figure(draw: Callable[[], Figure], caption: str, path: str | os.PathLike[str] | None = None) -> None:
    """Show a figure in a notebook, or print its caption in a terminal. With `path`, also save it."""
    if path is not None:
        figure = draw()
        save_figure(figure, path)
    if frontend.in_kernel():
        _show_in(frontend.Slot(), draw() if path is None else figure, caption)
    else:
        where = "shown only in a notebook" if path is None else f"saved as {path}"
        frontend.print_line(f"{_label(caption)}: {where}")


class LivePicture:
    """A figure that is redrawn in place in an interactive notebook. `close` shows its final state.

    If `preview` is given, its HTML is shown in place of the figure until `close`. The HTML is cheaper to
    make, so it can be updated more often.
    """

    def __init__(
        self, draw: Callable[[], Figure], caption: str, *, preview: Callable[[], str] | None = None
    ) -> None:
        self._draw = draw
        self._caption = caption
        self._preview = preview
        self._slot = frontend.Slot()
        self._stale = False  # The output lacks the latest data.
        self._unfinished = False  # The output is a preview.
        self._live = frontend.is_live()
        if self._live:
            self._slot.show({"text/plain": ""})  # Reserve a place above the loop's printed output.
            # Load matplotlib and a font now. If that time counted as a redraw, the throttle would delay the
            # next redraw by a minute.
            blank = new_figure(0.2, 0.2)
            blank.text(0, 0, "0")
            to_png(blank)
        self._throttle = frontend.Throttle(
            frontend.PICTURE_SHARE, shortest_pause=0.5, first_pause=0 if preview else 4, slows_to=30
        )

    def update(self) -> None:
        """Mark the data as changed, and redraw if the throttle allows it."""
        self._stale = True
        self.refresh()

    def refresh(self) -> None:
        """Draw a pending change if the throttle allows it."""
        if self._live and self._stale:
            self._throttle.run(self._redraw)

    def close(self) -> None:
        if (self._stale or self._unfinished) and frontend.in_kernel():
            self._show_figure()

    def _redraw(self) -> None:
        if self._preview is None:
            self._show_figure()
        else:
            self._stale, self._unfinished = False, True
            self._slot.show({"text/html": self._preview(), "text/plain": _label(self._caption)})

    def _show_figure(self) -> None:
        self._stale = self._unfinished = False
        _show_in(self._slot, self._draw(), self._caption)


def show_explorer(controls: Sequence[Any], draw: Callable[..., Figure]) -> None:
    """Show the controls and a picture. `draw` gets the controls' values, at first and after each change."""
    import ipywidgets as widgets

    picture = widgets.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})

    def redraw(_change: object = None) -> None:
        png = to_png(draw(*(control.value for control in controls)))
        with picture.hold_sync():
            picture.value, picture.width = png, str(shown_width(png))

    redraw()
    for control in controls:
        control.style.description_width = "initial"
        control.layout.margin = "8px 20px 2px 2px"
        control.observe(redraw, "value")
    box = widgets.VBox([widgets.HBox(list(controls), layout={"flex_flow": "row wrap"}), picture])
    frontend.show_widget(box)
