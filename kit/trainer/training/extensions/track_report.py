"""Send reported values to TensorBoard or another experiment tracker."""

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
    """An extension that sends the means of reported values to TensorBoard or another tracker.

    Each entry also includes the epoch, and uses the iteration as its step.

    Args:
        *destinations: One or more of these: a folder for TensorBoard logs, a `SummaryWriter`, or an object
            with a `log(dict)` method, such as a Weights & Biases run.
        keys: The reported values to send. None sends all of them.
        trigger: The interval over which the values are averaged and then sent.

    Raises:
        TypeError: If there is no destination, or a destination is none of the above.
        KitError: During training, if a destination is a folder and TensorBoard is not installed.
    """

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
