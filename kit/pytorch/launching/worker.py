"""The program that each worker of `launch` runs: `python -m kit.pytorch.launching.worker FOLDER`."""

from __future__ import annotations

import contextlib
import linecache
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from kit import rehearsal
from kit._atomic import write_text
from kit.errors import KitError
from kit.pytorch.launching import messages, outputs, replicas
from kit.pytorch.launching.group import current_group, join_group
from kit.pytorch.launching.ledger import Ledger


def _end_with_parent(folder: Path) -> None:
    """Kill this worker when its parent exits.

    The parent holds the other end of the worker's standard input, and that pipe closes even if the parent is
    killed.
    """
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        shutil.rmtree(folder, ignore_errors=True)
        # Kill the whole process group, so that DataLoader workers exit too.
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def _discarding(descriptor: int) -> Iterator[None]:
    """Discard what native code prints in the block."""
    output = os.dup(descriptor)
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        yield
    finally:
        os.dup2(output, descriptor)


def _train(folder: Path, rank: int) -> None:
    device, cells, has_notebook = messages.read(folder / messages.SETTINGS)
    if has_notebook and rank == 0:
        outputs.send_to_notebook(folder)
    linecache.cache.update(cells)
    if device not in ("cpu", "tpu"):  # TorchTPU binds a process to its chip by itself.
        torch.accelerator.set_device_index(rank)
    train = messages.read(folder / messages.FUNCTION, device)
    size = int(os.environ["WORLD_SIZE"])
    ledger = Ledger(folder / "ledger", rank, size)
    # Gloo reports every connection. JAX's users see that too: https://github.com/jax-ml/jax/issues/32673
    with _discarding(1):
        join_group(device, rank, size, str(folder / "rendezvous"), ledger)
    with _discarding(2):
        replicas.spend_warning(device)
    result = train()
    ledger.leave()
    rehearsal.print_profile()
    if rank == 0:
        try:
            messages.write(folder / messages.RESULT, result)
        except Exception as error:
            raise KitError(
                f"The function's result cannot be sent back from the worker ({error}). Return values that "
                "can be pickled, such as numbers, tensors or a model."
            ) from error


def main(folder: Path) -> int:
    _end_with_parent(folder)
    # A parent that was started in the background ignores SIGINT, and the worker inherits that setting.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank = int(os.environ["RANK"])
    try:
        _train(folder, rank)
    except BaseException as error:
        with contextlib.suppress(Exception):
            messages.write(messages.exception_file(folder, rank), error)
        write_text(messages.traceback_file(folder, rank), traceback.format_exc())
        # A normal exit could block on the other workers, which may be waiting for this one.
        sys.stdout.flush()
        os._exit(1)
    current_group().close()
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
