"""Clean up a cell's outputs before they are stored or compared."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbformat import NotebookNode

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

# kit.display prints these lines on a timer, so their number differs from run to run.
_PROGRESS_LINE = re.compile(r"^\[progress\] .*\n?", re.MULTILINE)
_LOG_LINE = re.compile(
    r"^(?:[IWE]\d{4} \d\d:\d\d:[\d.]+ +\d+ \S+:\d+\]"  # absl and glog
    r"|\d{4}-\d\d-\d\d \d\d:\d\d:[\d.]+: [IWE] \S+:\d+\]"  # TensorFlow and XLA
    r"|WARNING: All log messages before absl::InitializeLog"
    r"|To enable the following instructions: "
    r"|WARNING:root:(?:Defaulting to PJRT_DEVICE|PJRT is now the default runtime)"
    r"|INFO:tensorflow:"
    r"|\[Gloo\] Rank \d+ is connected"
    r"|Matplotlib is building the font cache"
    r").*\n?",
    re.MULTILINE,
)
_OVERWRITTEN = re.compile(r"^.*\r(?!\n)", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def without_log_noise(text: str) -> str:
    return _LOG_LINE.sub("", text)


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def tidy(outputs: Iterable[NotebookNode], folder: Path | None = None) -> list[NotebookNode]:
    """Copies of `outputs` without progress lines, library logs or widget views.

    Paths inside `folder`, where the notebook ran, become relative.
    """

    def relative(text: str) -> str:
        return text.replace(f"{folder}/", "").replace(str(folder), ".") if folder else text

    kept = []
    for output in _join_streams(outputs):
        if output.output_type == "stream":
            text = _OVERWRITTEN.sub("", output.text)
            output.text = relative(_PROGRESS_LINE.sub("", without_log_noise(text)))
            if not output.text.strip():
                continue
        elif "data" in output:
            # Without a kernel, a widget shows only an error. See
            # https://github.com/jupyter-widgets/ipywidgets/issues/3773
            output.data.pop(WIDGET_VIEW, None)
            for kind in [kind for kind in output.data if kind.startswith("text/")]:
                output.data[kind] = relative(output.data[kind])
        kept.append(output)
    return _join_streams(kept)


def _join_streams(outputs: Iterable[NotebookNode]) -> list[NotebookNode]:
    from nbformat import NotebookNode

    joined: list[NotebookNode] = []
    for stream, run in itertools.groupby(outputs, lambda out: out.output_type == "stream" and out.name):
        if stream:
            text = "".join(output.text for output in run)
            joined.append(NotebookNode(output_type="stream", name=stream, text=text))
        else:
            joined += map(copy.deepcopy, run)
    return joined
