"""Run a training function on every device, even if the function was defined in a notebook cell."""

from __future__ import annotations

import functools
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
from kit.pytorch import batch_norm
from kit.pytorch.accelerator import Accelerator
from kit.pytorch.devices import count_eager_devices, resolve_device
from kit.pytorch.launching import messages
from kit.pytorch.launching.group import current_group
from kit.pytorch.launching.supervisor import run_workers
from kit.pytorch.nested import to_cpu
from kit.pytorch.randomness import automatic_seed
from kit.runtime.tpu import find_tpu

T = TypeVar("T")

MAX_CPU_PROCESSES = 64


def launch(
    train: Callable[[Accelerator], T],
    processes: int | Literal["auto"] | None = None,
    *,
    device: str | torch.device | Accelerator = "auto",
    sync_batch_norm: bool = True,
    **options: Any,
) -> T:
    """Run a training function on all devices and return its result.

    With one device, or with torch_xla on any number of cores, the function runs in the current process. With
    several GPUs or TorchTPU chips, it runs in one new worker process per device. The function can be defined
    in a notebook cell. The variables that it uses are copied to the workers, so changes to them are not
    visible afterwards.

    Every process must make the same calls of `acc` in the same order. What the workers print appears in the
    calling process, and an exception in a worker is raised again there.

    Args:
        train: A function that takes an `Accelerator`. It should create and prepare the model and the
            optimizer.
        processes: The number of processes. None or "auto" means one for each device. On a CPU the default is
            one, and up to 64 are allowed, which is useful for testing. It has no effect on XLA.
        device: The device's name, as for `Accelerator`, or an existing Accelerator. A single process uses
            that Accelerator itself. Several processes copy its kind of device and its options.
        sync_batch_norm: Whether BatchNorm layers use the statistics of the whole batch, as on one device.
            With False, each process uses those of its own examples, which is faster.
        **options: The Accelerator's `precision`, `seed` and `channels_last`.

    Returns:
        What `train` returned in the main process, with its tensors and models copied to the CPU.

    Raises:
        TypeError: `train` is not callable, an option is unknown, or options were combined with an existing
            Accelerator.
        ValueError: `processes` is not a positive integer or exceeds the number of devices, or the device or
            precision is invalid.
        KitError: The device is missing, `launch` was called inside a worker, or the function or its result
            cannot be pickled. It is also raised if a worker is killed, or if the processes make different
            calls of `acc` and would wait for each other forever.

    Example:
        >>> import torch
        >>> from kit.pytorch import launch
        >>> def train(acc):
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     model, optimizer = acc.prepare(model, torch.optim.SGD(model.parameters(), lr=0.25))
        ...     for x in acc.batches(torch.ones(80, 1), 4):
        ...         optimizer.zero_grad()
        ...         acc.backward((model(x) - 3 * x).square().mean())
        ...         acc.step(optimizer)
        ...     return model.state_dict()
        >>> launch(train)["weight"].round(decimals=2)
        tensor([[3.]])
    """
    if not callable(train):
        raise TypeError(
            "`launch` takes a function. Pass the function itself, as in `launch(train)`, without calling it."
        )
    if current_group().size > 1:
        raise KitError(
            "`launch` was called inside a function that `launch` is already running. Remove the inner "
            "call, and use the `acc` that the function received."
        )
    given = device if isinstance(device, Accelerator) else None
    name = device.device.type if isinstance(device, Accelerator) else resolve_device(device)
    count = count_processes(given or name, processes)
    if given:
        if options:
            raise TypeError(
                "The Accelerator that you passed as `device` already has its options. Remove the argument "
                f"{min(options)}, or pass it to the Accelerator."
            )
        strategy = given._strategy
        options = {"precision": strategy.asked["precision"], "channels_last": strategy.channels_last}
        options["seed"] = strategy.randomness.shuffler.initial_seed() % 2**62
    if count == 1:
        acc = given or Accelerator(name, **options)
        result = train(acc)
        acc.wait()
        return to_cpu(result)
    # Check the options here, so that a typo is reported before any worker starts.
    unknown = set(options) - {"precision", "seed", "channels_last"}
    if unknown:
        raise TypeError(
            f"The Accelerator has no option {min(unknown)!r}. Its options are precision, seed and "
            "channels_last."
        )
    if options.get("seed", "auto") == "auto":
        options["seed"] = automatic_seed()
    try:
        with tempfile.TemporaryDirectory(prefix="kit-launch-") as name_of_folder:
            folder = Path(name_of_folder)
            asked = given._strategy.asked if given else {}
            _send(folder, name, functools.partial(_in_worker, train, name, options, asked, sync_batch_norm))
            run_workers(folder, count, _worker_environment(name, count))
            return messages.read(folder / messages.RESULT)
    except Terminated:
        pass_on(signal.SIGTERM)
        raise KitError("`launch` was stopped by SIGTERM.") from None


def count_processes(device: str | Accelerator, processes: int | Literal["auto"] | None) -> int:
    name = device if isinstance(device, str) else device._name
    asked = None if processes == "auto" else processes
    if asked is not None and (not isinstance(asked, int) or asked < 1):
        raise ValueError(f"processes must be a whole number of at least 1, or None, not {asked!r}.")
    if name == "xla":
        if asked not in (None, 1):
            print(f"XLA uses all its cores from this one process, so processes={asked} has no effect.")
        return 1
    present = count_eager_devices(name)
    most = MAX_CPU_PROCESSES if name == "cpu" else present
    if asked is not None and asked > most:
        raise ValueError(
            f"processes={asked} is too many, because this machine allows at most {most} on {name}. Leave "
            "the argument out to use one process for each device."
        )
    count = asked or present
    if name == "tpu" and count > 1 and isinstance(device, Accelerator):
        print(
            f"This process has already opened the TPU, so training uses only 1 of its {count} chips. To "
            "use them all, restart the kernel and call `launch` before you create an Accelerator."
        )
        return 1
    return count


def _in_worker(
    train: Callable[[Accelerator], T],
    device: str,
    options: dict[str, Any],
    asked: dict[str, Any],
    sync_batch_norm: bool,
) -> T:
    if sync_batch_norm:
        batch_norm.synchronise()
    acc = Accelerator(device, **options)
    acc._strategy.asked |= asked  # A run is the same experiment in one process and in several.
    return train(acc)


def _send(folder: Path, device: str, train: Callable[[], Any]) -> None:
    # The source of notebook cells exists only in this process's memory, but the workers need it for their
    # tracebacks. Remove the time stamp that IPython 7 sets, so that linecache does not look for a file.
    loaded = [(file, entry) for file, entry in linecache.cache.copy().items() if len(entry) == 4]
    cells = {
        file: (size, None, lines, name) for file, (size, _, lines, name) in loaded if not Path(name).exists()
    }
    messages.write(folder / messages.SETTINGS, (device, cells, frontend.in_kernel()))
    try:
        messages.write(folder / messages.FUNCTION, train, refers_to_files=True)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise KitError(
            f"The function cannot be sent to the workers ({error}). It uses an outer variable that cannot "
            "be pickled, such as an open file or a widget. Create it inside the function instead."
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
    # The workers have no notebook to draw in, so give matplotlib a back end that needs no display.
    return {**defaults, **os.environ, **environment, "PYTHONPATH": paths, "MPLBACKEND": "agg"}


def launch_per_core(function: Callable[..., object], args: tuple[Any, ...] = ()) -> None:
    """Run a function in one process per XLA core, for code that was written for `torch_xla.launch`.

    Unlike a plain `torch_xla.launch`, this is set up for notebooks on Colab and Kaggle. On a machine with one
    TPU chip or none, it calls the function once in the current process. The function must use torch_xla
    directly, because an Accelerator cannot run in several XLA processes. For new code, use `launch`.

    Args:
        function: The function to call as `function(index, *args)`, where `index` numbers the processes from
            0. Its result is discarded.
        args: Further arguments for the function.

    Raises:
        KitError: torch_xla is not installed, or the machine has several TPU chips and this process has
            already used XLA.

    Example:
        >>> from importlib.util import find_spec
        >>> from kit.pytorch import launch_per_core
        >>> def train(index, epochs):
        ...     print(f"Process {index} trains for {epochs} epochs.")
        >>> if find_spec("torch_xla"):
        ...     launch_per_core(train, args=(3,))
        ... else:  # For example on a Mac, for which there is no torch_xla.
        ...     train(0, 3)
        Process 0 trains for 3 epochs.
    """
    resolve_device("xla")
    tpu = find_tpu()
    if tpu is None or tpu.devices == 1:
        # On Colab, TPU_CHIPS_PER_HOST_BOUNDS describes four chips although there is only one, and
        # `torch_xla.launch` would configure itself for four. See `configure_topology` in
        # https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/_internal/tpu.py
        function(0, *args)
        return
    from kit.pytorch.xla.backend import fork_per_core

    fork_per_core(function, args)
