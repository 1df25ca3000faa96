"""End a run before the platform cuts it off."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kit.checkpoints.budget import Budget, note_stop
from kit.display.frontend import print_line
from kit.trainer.training.trigger import TriggerFunction, TriggerLike, get_trigger, has_ended, training_length

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop


class TimeBudgetTrigger:
    """A stop trigger: at `max_trigger`, or earlier and with a snapshot if time is running out.

    `hours` count from now. Without them the budget is the platform's limit, counted from the start of the
    kernel; a local machine has none. The run ends once its slowest iteration, with evaluation and snapshot,
    no longer fits before the margin: by default 5% of the budget, and 15 minutes at most.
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
        now = trainer.elapsed_time  # All processes agree on this clock, but it stands still between runs.
        if self._run is not trainer._run:
            self._run = trainer._run
            self._budget.begin(now, trainer.accelerator.broadcast(self._budget.seconds_left()))
        if not self._budget.is_spent(now):
            return has_ended(self.max_trigger, trainer)
        # Before `max_trigger` is asked, because the resumed run asks it about this iteration.
        path = trainer.save_snapshot()
        self.out_of_time = not has_ended(self.max_trigger, trainer)
        if self.out_of_time and trainer.accelerator.is_main:
            note_stop()
            print_line(f"The time budget is used up. Saved {path}; a run that resumes goes on from it.")
        return True

    @property
    def _lasting_rule(self) -> TriggerFunction:
        return self.max_trigger

    def get_training_length(self) -> tuple[float, str] | None:
        return training_length(self.max_trigger)
