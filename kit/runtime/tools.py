"""Ask a command-line tool for its output without ever waiting long for it."""

from __future__ import annotations

import shutil
import subprocess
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
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env
            )
            try:
                code = process.wait(timeout)
            except subprocess.TimeoutExpired:
                return ToolOutput("timeout")
            finally:
                process.kill()
                with suppress(subprocess.TimeoutExpired):  # a process stuck in a driver cannot be killed
                    process.wait(0.1)
            output.seek(0)
            text = output.read(_MAX_OUTPUT_BYTES).decode(errors="replace")
    except OSError as error:
        return ToolOutput("failed", str(error))
    return ToolOutput("ok" if code == 0 else "failed", text)
