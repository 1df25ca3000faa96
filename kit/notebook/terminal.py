"""Show a running notebook's outputs in a terminal."""

from __future__ import annotations

import io
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import IO, TextIO

from nbformat import NotebookNode

from kit.notebook.outputs import without_colour, without_log_noise


def echo(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    text = without_log_noise(text if stream.isatty() else without_colour(text))
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "replace").decode(encoding))
    stream.flush()


def echo_output(output: NotebookNode) -> None:
    """Errors are left to the caller, which knows whether they end the run."""
    if output.output_type == "stream":
        echo(output.text, sys.stderr if output.name == "stderr" else sys.stdout)
    elif data := output.get("data"):
        echo(data.get("text/markdown", data.get("text/plain", f"[{min(data)}]")) + "\n")


class Relay:
    """Copies a child process's pipe to one of our streams as it fills, and remembers the end."""

    def __init__(self, pipe: IO[bytes], stream: TextIO, listener: Callable[[str], None] | None = None):
        self._last_lines: deque[str] = deque(maxlen=200)
        self._thread = threading.Thread(target=self._copy, args=(pipe, stream, listener), daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _copy(self, pipe: IO[bytes], stream: TextIO, listener: Callable[[str], None] | None) -> None:
        # With newline="" a progress bar's carriage return ends a line too, and is kept.
        with io.TextIOWrapper(pipe, encoding="utf-8", errors="replace", newline="") as lines:
            for line in lines:
                self._last_lines.append(line)
                if listener:
                    listener(line)
                echo(line, stream)

    def tail(self) -> str:
        """The last lines, once the child has ended."""
        # A process that the child left running may hold the pipe open.
        if self._thread.is_alive():
            self._thread.join(timeout=5)
        return "".join(self._last_lines.copy())
