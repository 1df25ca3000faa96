"""Run a function that was defined in a cell on every device."""

from __future__ import annotations

import linecache
import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from kit._signals import Terminated, pass_on
from kit.display import frontend
from kit.errors import KitError
from kit.pytorch.accelerator import Accelerator
from kit.pytorch.backends.devices import count_eager_devices, resolve_device
from kit.pytorch.launching import messages
from kit.pytorch.launching.group import current_group
from kit.pytorch.launching.supervisor import run_workers
from kit.pytorch.nested import to_cpu
from kit.runtime.tpu import find_tpu

T = TypeVar("T")

MAX_CPU_PROCESSES = 64


def launch(
    train: Callable[[Accelerator], T],
    processes: int | Literal["auto"] | None = None,
    *,
    device: str | torch.device | Accelerator = "auto",
    **options: Any,
) -> T:
    """Call `train(acc)` on all devices and return the main process's result, on the CPU.

    `device` and `options` are the Accelerator's. One device, and all cores of XLA, run in this process;
    several other devices, or `processes` on a CPU, each get a fresh interpreter. An Accelerator as `device`
    is used as it is in this process, and otherwise gives the workers its kind of device and its options.
    """
    if not callable(train):
        raise TypeError("Pass the function itself, as in `launch(train)`, not its result.")
    if current_group().size > 1:
        raise KitError("`launch` was called inside a launched function. Use the `acc` that it was given.")
    given = device if isinstance(device, Accelerator) else None
    name = device.device.type if isinstance(device, Accelerator) else resolve_device(device)
    count = _count_processes(name, None if processes == "auto" else processes)
    if given:
        if options:
            raise TypeError(f"The Accelerator has its options already. Leave out {min(options)}.")
        options = {"precision": given.precision, "channels_last": given._channels_last}
        options["seed"] = given._randomness.shuffler.initial_seed() % 2**32
        if name == "tpu" and count > 1:
            print(f"This process holds the TPU, so training uses 1 of its {count} chips.")
            count = 1
    if count == 1:
        acc = given or Accelerator(name, **options)
        result = train(acc)
        acc.sync()
        return to_cpu(result)
    # Mistakes in the options should not take a start of all workers to show.
    unknown = set(options) - {"precision", "seed", "channels_last"}
    if unknown:
        raise TypeError(f"The Accelerator has no option {min(unknown)!r}.")
    try:
        with tempfile.TemporaryDirectory(prefix="kit-launch-") as name_of_folder:
            folder = Path(name_of_folder)
            _send(folder, train, name, options)
            run_workers(folder, count, _worker_environment(name, count))
            return messages.read(folder / messages.RESULT)
    except Terminated:
        pass_on(signal.SIGTERM)
        raise KitError("`launch` was stopped by SIGTERM.") from None


def _count_processes(name: str, asked: int | None) -> int:
    if asked is not None and (not isinstance(asked, int) or asked < 1):
        raise ValueError(f"processes must be a whole number of at least 1, or None, not {asked!r}.")
    if name == "xla":
        if asked is not None:
            print(f"XLA uses all its cores from this one process, so processes={asked} has no effect.")
        return 1
    present = count_eager_devices(name)
    most = MAX_CPU_PROCESSES if name == "cpu" else present
    if asked is not None and asked > most:
        raise ValueError(
            f"processes={asked} is too many: {name} allows {most} here. Leave it out to use all."
        )
    return asked or present


def _send(folder: Path, train: Callable[..., Any], device: str, options: dict[str, Any]) -> None:
    # Cells exist only in this process's memory, and the workers' tracebacks need their text.
    # Without a time stamp, which IPython 7 sets, Python does not look for the file.
    loaded = [(file, entry) for file, entry in linecache.cache.copy().items() if len(entry) == 4]
    cells = {
        file: (size, None, lines, name) for file, (size, _, lines, name) in loaded if not Path(name).exists()
    }
    messages.write(folder / messages.SETTINGS, (device, options, cells, frontend.in_kernel()))
    try:
        messages.write(folder / messages.FUNCTION, train, refers_to_files=True)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise KitError(
            f"The function cannot be sent to the workers ({error}). It uses a variable from outside that "
            "cannot be copied, such as an open file or a widget. Create it inside the function."
        ) from error


def _worker_environment(device: str, count: int) -> dict[str, str]:
    environment = {}
    if device == "tpu":
        torch.tpu.distributed.set_tpu_launch_env(nproc_per_node=count)  # type: ignore[attr-defined]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            environment = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(probe.getsockname()[1])}
    defaults = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    paths = os.pathsep.join(str(Path(path).resolve()) for path in sys.path)
    # pyplot has no notebook to draw in there.
    return {**defaults, **os.environ, **environment, "PYTHONPATH": paths, "MPLBACKEND": "agg"}


def launch_per_core(function: Callable[..., object], args: tuple[Any, ...] = ()) -> None:
    """Call `function(index, *args)` in one process per XLA core, for code written for `torch_xla.launch`."""
    resolve_device("xla")
    tpu = find_tpu()
    if tpu is None or tpu.devices == 1:
        # Colab's variables describe four chips although it has one, which `torch_xla.launch` believes.
        function(0, *args)
        return
    from kit.pytorch.backends.xla import fork_per_core

    fork_per_core(function, args)
