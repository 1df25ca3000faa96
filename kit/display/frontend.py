"""Detect whether output goes to an interactive notebook, a batch run or a terminal, and write to it."""

from __future__ import annotations

import importlib.util
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TextIO

from kit.display.text import one_line

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
# A saved notebook keeps a widget's output but not its state, so JupyterLab shows an error there when the
# notebook is reopened. A kernel cannot prevent that, so this CSS, in the output before the widget, replaces
# the error's text. See https://github.com/jupyter-widgets/ipywidgets/issues/3773
_MARK = ".jp-OutputArea-child:has(.kit-controls)"
_EMPTY = f"{_MARK} + .jp-OutputArea-child .jp-OutputArea-output:not(pre):not(:has(*))"
_WITHOUT_KERNEL = (
    f'<style class="kit-controls">{_MARK} {{display: none}} {_EMPTY} {{visibility: hidden}} {_EMPTY}::before '
    '{visibility: visible; font-size: 13px; opacity: 0.7; content: "Run this cell to get its controls."}'
    "</style>"
)

Bundle = dict[str, Any]
Forward = Callable[[int, Bundle, Bundle | None], None]
_forward: Forward | None = None
_slot_numbers = itertools.count()

# These add up to under 2%, even when a bar, a table and curves are all shown.
TEXT_SHARE = 0.003
PICTURE_SHARE = 0.012


def forward_outputs(send: Forward) -> None:
    """In a worker process, pass each slot's number and content to `send`, which takes them to the kernel."""
    global _forward
    _forward = send


def in_kernel() -> bool:
    """Return whether pictures can be shown: this process is a kernel, or forwards its outputs to one."""
    ipython = sys.modules.get("IPython")
    has_kernel = ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None
    return has_kernel or _forward is not None


def is_live() -> bool:
    """Return whether outputs can be updated in an interactive notebook. Call it on use, not at import."""
    return (
        in_kernel()
        and os.environ.get("KIT_PLAIN", "") in ("", "0")
        and os.environ.get("KAGGLE_KERNEL_RUN_TYPE") != "Batch"
    )


def has_controls() -> bool:
    """Return whether widgets can be shown and used."""
    return is_live() and _forward is None and importlib.util.find_spec("ipywidgets") is not None


def print_line(text: str, out: TextIO | None = None) -> None:
    """Print one line and flush it. Characters that the stream cannot encode are replaced."""
    stream = out or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(one_line(text).encode(encoding, "replace").decode(encoding) + "\n")
    stream.flush()


class Slot:
    """One output of a cell. Showing again replaces it, and a saved notebook keeps the last content."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._number = next(_slot_numbers)

    def show(self, data: Bundle, metadata: Bundle | None = None) -> None:
        if _forward:
            _forward(self._number, data, metadata)
        elif self._handle is None:
            from IPython.display import display

            self._handle = display(data, metadata=metadata, raw=True, display_id=True)
        else:
            self._handle.update(data, metadata=metadata, raw=True)


def show_widget(widget: Any) -> None:
    """Show a widget. Without a running kernel, a line in its place tells the reader to run the cell."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    Slot().show({"text/html": _WITHOUT_KERNEL, "text/plain": ""})
    Slot().show({_WIDGET_VIEW: view, "text/plain": "Run this cell to get its controls."})


class Throttle:
    """Pauses after each redraw, so that redrawing takes at most the fraction `share` of the time.

    With `slows_to`, the pause also grows by one second every ten minutes, up to that many seconds. This saves
    the browser from replacing an output a hundred thousand times in a long run.
    """

    def __init__(
        self, share: float, *, shortest_pause: float, first_pause: float = 0.0, slows_to: float = 0.0
    ) -> None:
        self._share = share
        self._shortest_pause = shortest_pause
        self._slows_to = slows_to
        self._made = time.monotonic()
        self.due = self._made + first_pause

    def run(self, redraw: Callable[[], None]) -> None:
        """Call `redraw` if the pause has ended."""
        start = time.monotonic()
        if start >= self.due:
            redraw()
            end = time.monotonic()
            with_age = min(self._slows_to, (end - self._made) / 600)
            self.due = end + max(self._shortest_pause, with_age, (end - start) / self._share)
