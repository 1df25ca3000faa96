"""Ask a command-line tool for its output without ever waiting long for it."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

_MAX_OUTPUT_BYTES = 65_536


@dataclass(frozen=True)
class ToolOutput:
    status: Literal["ok", "missing", "failed", "timeout"] = "missing"
    text: str = ""


def run_tool(command: Sequence[str], timeout: float, env: Mapping[str, str] | None = None) -> ToolOutput:
    if shutil.which(command[0]) is None:
        return ToolOutput("missing")
    # A file, not a pipe: a pipe stays open, and blocks its reader, for as long as any grandchild lives.
    try:
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,
            )
            try:
                code = process.wait(timeout)
            except subprocess.TimeoutExpired:
                return ToolOutput("timeout")
            finally:
                _end(process)
            output.seek(0)
            text = output.read(_MAX_OUTPUT_BYTES).decode(errors="replace")
    except OSError as error:
        return ToolOutput("failed", str(error))
    return ToolOutput("ok" if code == 0 else "failed", text)


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    # A process stuck in a driver outlives any signal, and is not waited for.
    with suppress(OSError, subprocess.TimeoutExpired):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)  # the tool may be a script with children
        process.wait(0.1)
