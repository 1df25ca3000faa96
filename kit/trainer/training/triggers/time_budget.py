"""End a run before the platform cuts it off."""

from __future__ import annotations

import math
import os
import time
from typing import TYPE_CHECKING

import psutil

from kit.display.frontend import print_line
from kit.runtime.platforms import detect_platform
from kit.trainer.training.trigger import TriggerFunction, TriggerLike, get_trigger, has_ended, training_length

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop

_MARGIN_SHARE, _LONGEST_MARGIN_MINUTES = 0.05, 15.0


def process_age(pid: int) -> float:
    """Seconds since a process started."""
    return time.time() - psutil.Process(pid).create_time()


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
        if hours is not None and not hours > 0:
            raise ValueError(f"hours must be above 0, or None for the platform's limit, not {hours!r}.")
        self.max_trigger = get_trigger(max_trigger)
        self.out_of_time = False
        self._counts_from_kernel = hours is None
        self._created_at = time.monotonic()
        self.hours = hours or detect_platform().time_limit_hours or math.inf
        if margin_minutes is None:
            margin_minutes = min(_LONGEST_MARGIN_MINUTES, _MARGIN_SHARE * self.hours * 60)
        if not 0 <= margin_minutes < self.hours * 60:
            raise ValueError(f"margin_minutes must be from 0 to under the budget, not {margin_minutes!r}.")
        self.margin_minutes = margin_minutes
        self._deadline: float | None = None  # On the trainer's clock, on which all processes agree.
        self._last_call = self._slowest = 0.0

    def _seconds_left(self, trainer: Loop) -> float:
        used = time.monotonic() - self._created_at
        if self._counts_from_kernel:
            # The workers of `launch` are younger than the kernel that started them.
            used = process_age(os.getppid() if trainer.accelerator.process_count > 1 else os.getpid())
        return trainer.accelerator.broadcast(self.hours * 3600 - self.margin_minutes * 60 - used)

    def __call__(self, trainer: Loop) -> bool:
        now = trainer.elapsed_time
        if self._deadline is None:
            self._deadline, self._last_call = now + self._seconds_left(trainer), now
        self._slowest, self._last_call = max(self._slowest, now - self._last_call), now
        if now + self._slowest < self._deadline:
            return has_ended(self.max_trigger, trainer)
        # Before `max_trigger` is asked, because the resumed run asks it about this iteration.
        path = trainer.save_snapshot()
        self.out_of_time = not has_ended(self.max_trigger, trainer)
        if self.out_of_time and trainer.accelerator.is_main:
            print_line(
                f"The time budget is used up. Saved {path}; `snapshot(autoload=True)` goes on from it."
            )
        return True

    @property
    def _lasting_rule(self) -> TriggerFunction:
        return self.max_trigger

    def get_training_length(self) -> tuple[float, str] | None:
        return training_length(self.max_trigger)
