"""The loop, with the two extensions that it brings along."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kit.trainer.training._loop import Loop
from kit.trainer.training.extensions.schedulers import LRScheduler, is_scheduler
from kit.trainer.training.extensions.snapshots import snapshot_for_resuming

__all__ = ["Trainer"]


class Trainer(Loop):
    """Calls the updater until `stop_trigger` fires, and after each call the extensions that are due."""

    def _as_extension(self, given: Any) -> Any:
        return LRScheduler(given) if is_scheduler(given) else given

    def save_snapshot(self) -> Path:
        """Write a snapshot now, as the trainer's `snapshot` extension would, and wait until it is safe."""
        path = snapshot_for_resuming(self, self._entries.values()).save(self, wait=True)
        # The other processes wait for this message: if one ended first, `launch` would stop the writer.
        return self.accelerator.broadcast(path)
