"""The loop, with the extensions that it brings along."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kit.checkpoints import Checkpoints
from kit.checkpoints.keeper import is_rehearsal
from kit.errors import KitError
from kit.pytorch.resuming.hyperparameters import is_scheduler, of_scheduler
from kit.runtime.platforms import ipython_shell
from kit.trainer.training._loop import Loop
from kit.trainer.training.extensions._kept import KeptSnapshots
from kit.trainer.training.extensions.schedulers import LRScheduler
from kit.trainer.training.extensions.snapshots import snapshot_for_resuming
from kit.trainer.training.trigger import TriggerLike
from kit.trainer.training.updater import Updater

__all__ = ["Trainer"]


class Trainer(Loop):
    """Calls the updater until `stop_trigger` fires, and after each call the extensions that are due."""

    def __init__(
        self,
        updater: Updater,
        stop_trigger: TriggerLike = None,
        out: str | os.PathLike[str] | Checkpoints = "result",
        extensions: Iterable[Any] | None = None,
    ) -> None:
        # Each scheduler, with the notebook cell that added it and its settings then.
        self._schedules: list[tuple[Any, Any, dict[str, Any]]] = []
        if isinstance(out, Checkpoints):
            extensions = extensions if is_rehearsal() else [KeptSnapshots(out), *(extensions or ())]
            out = out.folder
        super().__init__(updater, stop_trigger, out, extensions)

    def _as_extension(self, given: Any, name: str | None) -> Any:
        if isinstance(given, Checkpoints):
            raise TypeError(
                "Checkpoints take the place of the folder: Trainer(updater, stop, out=checkpoints)."
            )
        extension = LRScheduler(given) if is_scheduler(given) else given
        if isinstance(extension, LRScheduler):
            self._require_new(extension.scheduler, name)
        return extension

    def _require_new(self, scheduler: Any, name: str | None) -> None:
        """A cell that is run again adds a twin, and the rate would fall twice as fast."""
        cell, settings = getattr(ipython_shell(), "execution_count", None), of_scheduler(scheduler)
        for other, other_cell, other_settings in self._schedules:
            is_like = type(other) is type(scheduler) and other.optimizer is scheduler.optimizer
            if is_like and name is None and (other_cell != cell or other_settings == settings):
                raise KitError(
                    f"This trainer already steps a {type(scheduler).__name__} of that optimizer. If the cell "
                    "was run again, make a new optimizer and Trainer first. To chain two, pass name=."
                )
        self._schedules.append((scheduler, cell, settings))

    def save_snapshot(self) -> Path:
        """Write a snapshot now, as the trainer's `snapshot` extension would, and wait until it is safe."""
        path = snapshot_for_resuming(self, self._entries.values()).save(self, wait=True)
        # The other processes wait for this message: if one ended first, `launch` would stop the writer.
        return self.accelerator.broadcast(path)
