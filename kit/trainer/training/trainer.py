"""The `Trainer`: the training loop, with support for checkpoints and schedulers."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kit.checkpoints import Checkpoints
from kit.checkpoints.identity import Describer
from kit.errors import KitError
from kit.pytorch.resuming.loading import is_scheduler
from kit.runtime.platforms import ipython_shell
from kit.trainer.training._loop import Loop
from kit.trainer.training.extensions._kept import KeptSnapshots
from kit.trainer.training.extensions.schedulers import LRScheduler
from kit.trainer.training.extensions.snapshots import snapshot_for_resuming
from kit.trainer.training.trigger import TriggerLike
from kit.trainer.training.updater import Updater

__all__ = ["Trainer"]


class Trainer(Loop):
    """The training loop. It calls the updater once per iteration, and then the extensions that are due.

    The updater trains the model. Extensions, which you add with `extend`, do everything else, such as
    evaluating, logging and saving snapshots. A snapshot is a checkpoint of the whole trainer.

    Args:
        updater: The object that performs one iteration, usually a `StandardUpdater`.
        stop_trigger: When to stop: a length such as `(10, "epoch")`, or a trigger such as
            `EarlyStoppingTrigger`. None trains until it is interrupted.
        out: The folder for logs, plots and snapshots. Pass a `kit.Checkpoints` instead to save snapshots on
            its schedule, keep to its time budget, and resume automatically when the same code runs again.
        extensions: Extensions to add with their default triggers and priorities.

    Attributes:
        observation: A dict of the values reported in the current iteration.
        reporter: The `Reporter` that fills `observation`.
        accelerator: The updater's `Accelerator`.

    Raises:
        TypeError: If `stop_trigger` is not a trigger or a `(period, unit)` pair.
        ValueError: If the period or unit of `stop_trigger` is invalid.

    Example:
        >>> import torch
        >>> from kit.trainer import iterators, report, training
        >>> class Regression(torch.nn.Linear):
        ...     def forward(self, x, y):
        ...         loss = torch.nn.functional.mse_loss(super().forward(x), y)
        ...         report({"loss": loss}, self)
        ...         return loss
        >>> x = torch.linspace(-1, 1, 20).reshape(-1, 1)
        >>> iterator = iterators.SerialIterator(torch.utils.data.TensorDataset(x, 3 * x), batch_size=5)
        >>> model = Regression(1, 1)
        >>> updater = training.StandardUpdater(iterator, torch.optim.SGD(model.parameters(), 0.3), model)
        >>> trainer = training.Trainer(updater, (10, "epoch"))
        >>> trainer.extend(training.extensions.LogReport())
        >>> trainer.run()
        >>> last = trainer.get_extension("LogReport").log[-1]
        >>> last["epoch"], last["main/loss"] < 0.001, round(model.weight.item(), 1)
        (10, True, 3.0)
    """

    def __init__(
        self,
        updater: Updater,
        stop_trigger: TriggerLike = None,
        out: str | os.PathLike[str] | Checkpoints = "result",
        extensions: Iterable[Any] | None = None,
    ) -> None:
        # For each scheduler: the scheduler, the notebook cell that added it, and its settings at that time.
        self._schedules: list[tuple[Any, Any, dict[str, Any]]] = []
        if isinstance(out, Checkpoints):
            extensions = [KeptSnapshots(out), *(extensions or ())]
            out = out.folder
        super().__init__(updater, stop_trigger, out, extensions)

    def _as_extension(self, given: Any, name: str | None) -> Any:
        if isinstance(given, Checkpoints):
            raise TypeError(
                "kit.Checkpoints is not an extension. Pass it as the output folder: Trainer(updater, "
                "stop_trigger, out=checkpoints)."
            )
        extension = LRScheduler(given) if is_scheduler(given) else given
        if isinstance(extension, LRScheduler):
            self._require_new(extension.scheduler, name)
        return extension

    def _require_new(self, scheduler: Any, name: str | None) -> None:
        """Reject a duplicate scheduler from a cell that ran twice. It would lower the rate twice as fast."""
        cell, settings = getattr(ipython_shell(), "execution_count", None), Describer().describe(scheduler)
        for other, other_cell, other_settings in self._schedules:
            is_like = type(other) is type(scheduler) and other.optimizer is scheduler.optimizer
            if is_like and name is None and (other_cell != cell or other_settings == settings):
                raise KitError(
                    f"This trainer already steps a {type(scheduler).__name__} for that optimizer. If the "
                    "cell was run again, create a new optimizer and Trainer first. To use two schedulers "
                    "on purpose, pass name= to `extend`."
                )
        self._schedules.append((scheduler, cell, settings))

    def save_snapshot(self) -> Path:
        """Save a snapshot now, and wait until it is written.

        It uses the file name and writer of the trainer's `snapshot` extension, or the defaults if there is
        none. Under `launch`, every process must call it.

        Returns:
            The path of the snapshot.

        Raises:
            KitError: If the weights contain NaN or infinity, or another run is writing to the folder.
            OSError: If the file cannot be written, for example because the disk is full.
        """
        path = snapshot_for_resuming(self, self._entries.values()).save(self, wait=True)
        # The broadcast makes the other processes wait. If one of them exited first, `launch` would stop the
        # process that is writing.
        return self.accelerator.broadcast(path)
