"""Show a running notebook's outputs in a terminal."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TextIO

from kit.notebook.outputs import without_colour, without_log_noise

if TYPE_CHECKING:
    from nbformat import NotebookNode


def echo(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    text = without_log_noise(text if stream.isatty() else without_colour(text))
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "replace").decode(encoding))
    stream.flush()


def echo_output(output: NotebookNode) -> None:
    """Print one output of a cell. Errors are left to the caller, which knows whether they end the run."""
    if output.output_type == "stream":
        echo(output.text, sys.stderr if output.name == "stderr" else sys.stdout)
    elif data := output.get("data"):
        echo(data.get("text/markdown", data.get("text/plain", f"[{min(data)}]")) + "\n")
