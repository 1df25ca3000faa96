"""Stop training before the platform ends the session."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kit.checkpoints.budget import Budget, note_stop
from kit.display.frontend import print_line
from kit.trainer.training.trigger import TriggerFunction, TriggerLike, get_trigger, has_ended, training_length

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop


class TimeBudgetTrigger:
    """A stop trigger that saves a snapshot and stops training before the session's time runs out.

    It stops when the slowest iteration so far, including its evaluation and snapshots, would no longer finish
    before the safety margin. To resume in the next session, add `snapshot(autoload=True)`. A `Trainer` whose
    `out` is a `kit.Checkpoints` does both automatically.

    Args:
        max_trigger: When to stop if there is enough time, such as `(90, "epoch")`. None sets no such limit.
        hours: The time budget, counted from now. None uses the session limit of Colab or Kaggle, counted from
            the start of the session. On other machines, None sets no time limit.
        margin_minutes: The safety margin at the end of the budget. None uses 5% of the budget, up to 15
            minutes.

    Attributes:
        out_of_time: True if the budget stopped training before `max_trigger` did.

    Raises:
        ValueError: If `hours` is not positive, or the margin is negative or not shorter than the budget.
    """

    def __init__(
        self,
        max_trigger: TriggerLike = None,
        *,
        hours: float | None = None,
        margin_minutes: float | None = None,
    ) -> None:
        self._budget = Budget(hours, margin_minutes)
        self.max_trigger = get_trigger(max_trigger)
        self.hours, self.margin_minutes = self._budget.hours, self._budget.margin_minutes
        self.out_of_time = False
        self._run = object()

    def __call__(self, trainer: Loop) -> bool:
        # This clock is the same in all processes, but it does not advance between calls of `run`.
        now = trainer.elapsed_time
        if self._run is not trainer._run:
            self._run = trainer._run
            self._budget.begin(now, trainer.accelerator.broadcast(self._budget.seconds_left()))
        if not self._budget.is_spent(now):
            return has_ended(self.max_trigger, trainer)
        # Save before calling `max_trigger`, because the resumed run calls it again for this iteration.
        path = trainer.save_snapshot()
        self.out_of_time = not has_ended(self.max_trigger, trainer)
        if self.out_of_time and trainer.accelerator.is_main:
            print_line(note_stop(path))
        return True

    @property
    def _lasting_rule(self) -> TriggerFunction:
        return self.max_trigger

    def get_training_length(self) -> tuple[float, str] | None:
        """Return the `(period, unit)` of `max_trigger`, or None if it has no fixed length."""
        return training_length(self.max_trigger)
