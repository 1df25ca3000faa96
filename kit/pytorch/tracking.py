"""Send metrics to TensorBoard and other trackers."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kit.errors import KitError
from kit.pytorch.launching.group import current_group
from kit.pytorch.nested import to_cpu


class Tracker:
    """Each destination is a folder for TensorBoard, a `SummaryWriter`, or has a `log(dict)` as W&B does.

    Values on a device are read together once `every` rows have come, so that logging seldom waits for it.
    Under `launch` only the main process writes. Use it in a `with` block, or call `close`.
    """

    def __init__(self, *destinations: Any, every: int = 50) -> None:
        for each in destinations or [None]:
            if not (
                isinstance(each, str | os.PathLike) or hasattr(each, "add_scalar") or hasattr(each, "log")
            ):
                raise TypeError(
                    "Metrics go to a folder for TensorBoard, a SummaryWriter or an object with `log(dict)`, "
                    f"such as the result of `wandb.init()`. {each!r} is none of these."
                )
        self._destinations, self._every = list(destinations), every
        self._writers: dict[int, Any] = {}
        self._rows: list[tuple[int, dict[str, Any]]] = []

    def log(self, values: Mapping[str, Any], step: int) -> None:
        """`values` are numbers or tensors of one number. A `log(dict)` gets the step under "step"."""
        row = {name: _held(name, value) for name, value in values.items()}
        if current_group().rank:
            return
        self._rows.append((int(step), row))
        if len(self._rows) >= self._every or not any(map(torch.is_tensor, row.values())):
            self.flush()

    def flush(self) -> None:
        rows, self._rows = to_cpu(self._rows), []
        for step, row in rows:
            numbers = {name: float(value) for name, value in row.items()}
            for at in range(len(self._destinations)):
                self._sender(at, step)(numbers)

    def _sender(self, at: int, step: int) -> Callable[[dict[str, float]], Any]:
        destination = self._destinations[at]
        if isinstance(destination, str | os.PathLike):
            if at not in self._writers:
                self._writers[at] = _open_tensorboard(destination, step)
            destination = self._writers[at]
        if hasattr(destination, "add_scalar"):
            return lambda numbers: [destination.add_scalar(*pair, step) for pair in numbers.items()]
        return lambda numbers: destination.log({**numbers, "step": step})

    def close(self) -> None:
        """Trackers and writers that you passed in stay open."""
        self.flush()
        while self._writers:
            self._writers.popitem()[1].close()

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _held(name: str, value: Any) -> Any:
    if torch.is_tensor(value) and value.numel() == 1 and not value.is_cpu:
        return value.detach().clone()  # A running total may change in place before it is read.
    try:
        return float(value.detach() if torch.is_tensor(value) else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"The metric {name!r} must be one number. Log a mean, not {value!r:.60}.") from None


def _open_tensorboard(folder: str | os.PathLike[str], first_step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise KitError("Logging to a folder needs TensorBoard: `pip install tensorboard`.") from error
    # A resumed run repeats the steps since its checkpoint, and TensorBoard then hides their first values.
    return SummaryWriter(os.fspath(folder), purge_step=first_step, flush_secs=10)
