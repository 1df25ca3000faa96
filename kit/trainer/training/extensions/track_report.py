"""The log's rows in TensorBoard or another tracker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kit.pytorch.tracking import Tracker
from kit.trainer.training._interval import IntervalMeans
from kit.trainer.training.extension import EACH_EPOCH, Extension
from kit.trainer.training.trigger import TriggerLike

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop


class TrackReport(Extension):
    """Sends the means of `keys` (None: all) over each interval to the destinations of a `Tracker`."""

    def __init__(
        self, *destinations: Any, keys: Iterable[str] | None = None, trigger: TriggerLike = EACH_EPOCH
    ) -> None:
        self._tracker, self._means = Tracker(*destinations), IntervalMeans(keys, trigger)

    def __call__(self, trainer: Loop) -> None:
        if self._means.add(trainer):
            row = {**self._means.take(), "epoch": trainer.updater.epoch_detail}
            self._tracker.log(row, trainer.updater.iteration)

    def finalize(self) -> None:
        self._tracker.close()

    def state_dict(self) -> dict[str, Any]:
        return self._means.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means.load_state_dict(state)
