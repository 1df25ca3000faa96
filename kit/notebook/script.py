"""Run a Python script as `python SCRIPT` would, and record it as a notebook of one cell."""

from __future__ import annotations

import base64
import signal
import subprocess
import sys
import tempfile
import threading
import tokenize
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TextIO

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_notebook, new_output

from kit._relay import Relay, keep
from kit._signals import Terminated
from kit.notebook.endings import GRACE_SECONDS, INTERRUPTED, Failure
from kit.notebook.terminal import echo
from kit.rehearsal import max_steps


def read_script(path: Path) -> NotebookNode:
    try:
        with tokenize.open(path) as source:
            notebook: NotebookNode = new_notebook(cells=[new_code_cell(source.read())])
    except (SyntaxError, UnicodeDecodeError):
        raise ValueError(f"{path} is not text that Python can read. Save it as UTF-8.") from None
    return notebook


def execute_script(
    path: Path,
    arguments: Sequence[str],
    *,
    record: NotebookNode,
    environment: Mapping[str, str],
    in_place_of: Path | None = None,
) -> Failure | None:
    """Run the script in the current folder. Its text and figures become the outputs of the cell `record`.

    A rehearsal can run it `in_place_of` another script, whose `__file__` and sibling modules it then has.
    """
    pieces: list[str] = []
    lock = threading.Lock()

    def show(stream: TextIO, text: str) -> None:
        with lock:
            keep(pieces, text)
        echo(text, stream)

    with tempfile.TemporaryDirectory(prefix="kit-") as figures:
        variables = dict(
            environment,
            MPLBACKEND="module://kit.notebook.figures",
            KIT_FIGURES=figures,
            PYTHONIOENCODING="utf-8",
        )
        start = [str(path.absolute())]
        if max_steps(environment):
            start = ["-m", "kit.rehearsal.startup", *start, str((in_place_of or path).absolute())]
        command = [sys.executable, *start, *arguments]
        process = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        assert process.stdout
        assert process.stderr
        printed, errors = (Relay(partial(show, stream), ends="\r\n") for stream in (sys.stdout, sys.stderr))
        status = _wait(process, {printed: process.stdout, errors: process.stderr})
        printed.tail()
        details = errors.tail()
        record.outputs = [new_output("stream", name="stdout", text="".join(pieces))]
        for figure in sorted(Path(figures).iterdir()):
            picture = base64.b64encode(figure.read_bytes()).decode()
            record.outputs.append(new_output("display_data", {"image/png": picture}))
    if status is None:
        return INTERRUPTED
    if status < 0:
        summary = f"The script was killed ({signal.strsignal(-status)}): a library crashed, or memory ran out"
        return Failure(summary, details=details, shown=True, exit_status=128 - status)
    if status:
        return Failure(
            f"The script ended with status {status}", details=details, shown=True, exit_status=status
        )
    return None


def _wait(process: subprocess.Popen[bytes], pipes: Mapping[Relay, IO[bytes]]) -> int | None:
    """Return the exit status, or None after an interrupt."""
    try:
        # The relays start inside `try`, because an interrupt can come as soon as the first line shows.
        for relay, pipe in pipes.items():
            relay.copy_in_background(pipe)
        return process.wait()
    except KeyboardInterrupt as stop:
        # Ctrl-C in a terminal reaches the script by itself.
        if isinstance(stop, Terminated):
            process.terminate()
        try:
            process.wait(timeout=GRACE_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            process.kill()
            process.wait()
        return None
