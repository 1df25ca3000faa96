"""Execute a notebook in a fresh kernel of this interpreter, showing its outputs as they happen."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from jupyter_client.asynchronous import AsyncKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from kit._relay import Relay, keep
from kit._signals import first_stop_noted
from kit.notebook.endings import GRACE_SECONDS, INTERRUPTED, Failure
from kit.notebook.files import code_cells
from kit.notebook.outputs import without_colour
from kit.notebook.terminal import echo, echo_output
from kit.rehearsal import max_steps

_FINISH_REHEARSAL = """\
# Added by --max-steps: if the notebook took fewer steps than that, its profile is printed here.
__import__("kit.rehearsal").rehearsal.print_profile()"""
_EXIT_ADVICE = "To exit: use 'exit', 'quit', or Ctrl-D."


class _StoppableClient(AsyncKernelClient):
    """Stops a running cell by reporting the kernel as dead, which nbclient asks about every second.

    A KeyboardInterrupt inside nbclient's event loop would leave tasks behind, and they can abort the kernel's
    shutdown. See `_async_poll_kernel_alive` in https://github.com/jupyter/nbclient/blob/v0.10.0/nbclient/client.py.
    """

    stop: threading.Event | None = None

    async def is_alive(self) -> bool:
        return not (self.stop and self.stop.is_set()) and await super().is_alive()


class _StreamingClient(NotebookClient):
    def output(
        self, outs: list[NotebookNode], msg: dict[str, Any], display_id: str | None, cell_index: int
    ) -> NotebookNode | None:
        if _EXIT_ADVICE in msg["content"].get("text", ""):
            return None
        output = super().output(outs, msg, display_id, cell_index)
        if output:
            echo_output(output)
            if output.output_type == "stream":
                _forget_overdrawn(outs)
        return output


def _forget_overdrawn(outputs: list[NotebookNode]) -> None:
    """Keep only the last state of a progress bar, which sends an output for every update."""
    new = outputs.pop()
    pieces = [outputs.pop().text] if outputs and outputs[-1].get("name") == new.name else []
    keep(pieces, new.text)
    outputs += [NotebookNode(new, text=piece) for piece in pieces]


def execute(notebook: NotebookNode, *, environment: Mapping[str, str], folder: Path) -> Failure | None:
    """Replace the notebook's outputs with those of a run in `folder`, which stops at the first error."""
    for cell in code_cells(notebook):
        cell.outputs, cell.execution_count = [], None
    reader, writer = os.pipe()
    native_errors = Relay(lambda text: echo(text, sys.stderr), ends="\r\n")
    native_errors.copy_in_background(os.fdopen(reader, "rb"))
    cell, where = new_code_cell(), "Starting the kernel"
    stop = threading.Event()
    try:
        with os.fdopen(writer, "wb") as pipe, _kernel(notebook, environment, folder, pipe, stop) as client:
            number, total = 0, len(code_cells(notebook))
            for index, cell in enumerate(notebook.cells):
                if cell.cell_type == "markdown":
                    _echo_heading(cell.source)
                elif cell.cell_type == "code":
                    number += 1
                    where = f"Code cell {number} of {total}"
                    client.execute_cell(cell, index, execution_count=number)
                if stop.is_set():
                    return INTERRUPTED
            if max_steps(environment):
                cell, where = new_code_cell(_FINISH_REHEARSAL), "Printing the profile"
                notebook.cells.append(cell)
                client.execute_cell(cell, len(notebook.cells) - 1)
    except CellExecutionError as error:
        if error.ename == "RehearsalOver" or (error.ename == "SystemExit" and error.evalue in ("", "0")):
            cell.outputs = [output for output in cell.outputs if output.output_type != "error"]
            return None
        lines = [line for output in cell.outputs for line in output.get("traceback", [])]
        details = without_colour("\n".join(lines)) or f"{error.ename}: {error.evalue}"
        return Failure(f"{where} failed with {error.ename}", cell.source, details)
    except DeadKernelError:
        if stop.is_set():
            return INTERRUPTED
        summary = f"{where} killed the kernel: a library crashed, or memory ran out"
        return Failure(summary, cell.source, native_errors.tail(), shown=True)
    except KeyboardInterrupt:
        return INTERRUPTED
    return None


@contextmanager
def _kernel(
    notebook: NotebookNode,
    environment: Mapping[str, str],
    folder: Path,
    stderr: IO[bytes],
    stop: threading.Event,
) -> Iterator[NotebookClient]:
    # With no folders to search, "python3" is this interpreter, whatever kernels the user has registered.
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    manager.shutdown_wait_time, manager.client_factory = GRACE_SECONDS, _StoppableClient
    with tempfile.TemporaryDirectory(prefix="kit-") as sockets:
        # Socket files cannot collide as ports can, but their paths are limited to about 100 bytes.
        if os.name == "posix" and len(os.fsencode(sockets)) < 90:
            manager.transport, manager.ip = "ipc", f"{sockets}/k"
        # What native libraries write goes to the terminal and stays out of the cells.
        arguments = ["--IPKernelApp.capture_fd_output=False", "--HistoryManager.enabled=False"]
        if max_steps(environment):
            arguments.append("--IPKernelApp.extra_extensions=kit.rehearsal.startup")
        client = _StreamingClient(
            notebook,
            km=manager,
            record_timing=False,
            startup_timeout=180,
            iopub_timeout=60,
            extra_arguments=arguments,
        )
        client.reset_execution_trackers()
        # Without this variable, older kernels print four lines of warnings about their debugger.
        variables = dict(environment, PYDEVD_DISABLE_FILE_VALIDATION="1")
        # With the terminal's matplotlib backend, the figures would not appear in the cells.
        variables.pop("MPLBACKEND", None)
        with (
            client.setup_kernel(cleanup_kc=True, env=variables, cwd=str(folder), stderr=stderr),
            first_stop_noted(stop),
        ):
            cast(_StoppableClient, client.kc).stop = stop
            yield client


def _echo_heading(markdown: str) -> None:
    first_line = markdown.lstrip().partition("\n")[0]
    if first_line.startswith("#"):
        echo(f"\n{first_line}\n")
