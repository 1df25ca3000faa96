"""Carry the main worker's dashboards and pictures to the notebook that called `launch`.

Each output is a numbered file. One character in the worker's standard output announces it, which keeps it in
its place among the printed lines.
"""

from __future__ import annotations

import itertools
import json
import os
import sys
from collections import defaultdict
from pathlib import Path

from kit.display import frontend

# Unicode reserves it for a program's own use.
MARK = "\ufdd0"


def _file(folder: Path, number: int) -> Path:
    return folder / f"output-{number}"


def send_to_notebook(folder: Path) -> None:
    # Its own descriptor, since the program may redirect standard output.
    numbers, pipe = itertools.count(), os.dup(1)

    def send(slot: int, data: frontend.Bundle, metadata: frontend.Bundle | None) -> None:
        path = _file(folder, next(numbers))
        path.with_suffix(".partial").write_text(json.dumps([slot, data, metadata]))
        path.with_suffix(".partial").replace(path)
        sys.stdout.flush()
        os.write(pipe, MARK.encode())

    frontend.forward_outputs(send)


class Receiver:
    def __init__(self, folder: Path) -> None:
        self._folder, self._number = folder, 0
        self._slots: defaultdict[int, frontend.Slot] = defaultdict(frontend.Slot)

    def show(self, text: str) -> None:
        """Print a piece of the worker's standard output, and show the outputs that it announces."""
        for place, piece in enumerate(text.split(MARK)):
            if place:
                self._show_next()
            print(piece, end="", flush=True)

    def _show_next(self) -> None:
        path = _file(self._folder, self._number)
        if path.exists():
            slot, data, metadata = json.loads(path.read_text())
            self._slots[slot].show(data, metadata)
            self._number += 1
            path.unlink()
