"""The snapshots of a trainer whose `out` is a `kit.Checkpoints`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kit.checkpoints import Checkpoints
from kit.trainer.training.extension import EACH_ITERATION
from kit.trainer.training.extensions._resuming import progress_of
from kit.trainer.training.extensions.snapshots import Snapshot

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop


class KeptSnapshots(Snapshot):
    trigger = EACH_ITERATION
    default_name = "checkpoints"

    def __init__(self, checkpoints: Checkpoints) -> None:
        super().__init__(n_retains=checkpoints.keep, autoload=True)
        self._checkpoints = checkpoints
        self._chooses_folder = checkpoints._experiments is not None

    def __call__(self, trainer: Loop) -> None:
        if self._cycle and self._cycle.is_due(at := progress_of(trainer)):
            self._cycle.save(at)
            trainer._out_of_time = self._cycle.out_of_time

    def finalize(self) -> None:
        trainer, cycle = self._trainer, self._cycle
        try:
            if trainer and cycle and trainer._out_of_time:
                cycle.report_stop(progress_of(trainer))
            # Save the final state, so that running a finished program again repeats no training.
            elif trainer and cycle and trainer._done and trainer.updater.iteration > cycle.saved_at:
                trainer.save_snapshot()
        finally:
            super().finalize()
