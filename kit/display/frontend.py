"""Find out who is watching, and send them lines or notebook outputs."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any, TextIO

from kit.display.text import one_line

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def in_kernel() -> bool:
    """Whether this is a notebook's kernel, which can show pictures."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


def is_live() -> bool:
    """Whether someone can watch an output change and use a widget. Asked at each use, never at import."""
    return (
        in_kernel()
        and os.environ.get("KIT_PLAIN", "") in ("", "0")
        and os.environ.get("KAGGLE_KERNEL_RUN_TYPE") != "Batch"
        and importlib.util.find_spec("ipywidgets") is not None
    )


def print_line(text: str, out: TextIO | None = None) -> None:
    """Print one line at once, also to a log that cannot encode all of it."""
    stream = out or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(one_line(text).encode(encoding, "replace").decode(encoding) + "\n")
    stream.flush()


class Slot:
    """One output of a cell. Showing again replaces it, and a saved notebook keeps the last content."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, data: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(data, metadata=metadata, raw=True, display_id=True)
        else:
            self._handle.update(data, metadata=metadata, raw=True)

    def show_widget(self, widget: Any, fallback: str) -> None:
        """Readers without widgets, such as GitHub, get `fallback` in place of the widget's repr."""
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        self.show({_WIDGET_VIEW: view, "text/plain": fallback})


def close_widget(widget: Any) -> None:
    """Free a widget with its parts: ipywidgets holds on to each until it is closed."""
    for part in (*getattr(widget, "children", ()), *(getattr(widget, n, None) for n in ("layout", "style"))):
        if part is not None:
            close_widget(part)
    widget.close()
