"""Find out who is watching, and send them lines or notebook outputs."""

from __future__ import annotations

import importlib.util
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO

from kit.display.text import one_line

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
# A saved notebook keeps a widget's place but not the widget, and JupyterLab then writes an error there. No
# message from a kernel can prevent that, so this rule, in the output before the widget, rewords it.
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


def forward_outputs(send: Forward) -> None:
    """For a kernel's child process: `send` takes each slot's number and content to that kernel."""
    global _forward
    _forward = send


def in_kernel() -> bool:
    """Whether this is a notebook's kernel, or speaks through one, and so can show pictures."""
    ipython = sys.modules.get("IPython")
    has_kernel = ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None
    return has_kernel or _forward is not None


def is_live() -> bool:
    """Whether someone can watch an output change. Asked at each use, never at import."""
    return (
        in_kernel()
        and os.environ.get("KIT_PLAIN", "") in ("", "0")
        and os.environ.get("KAGGLE_KERNEL_RUN_TYPE") != "Batch"
    )


def has_controls() -> bool:
    """Whether someone can use a widget."""
    return is_live() and _forward is None and importlib.util.find_spec("ipywidgets") is not None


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
    """Readers without a kernel get a line that says how to bring it back."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    Slot().show({"text/html": _WITHOUT_KERNEL, "text/plain": ""})
    Slot().show({_WIDGET_VIEW: view, "text/plain": "Run this cell to get its controls."})
