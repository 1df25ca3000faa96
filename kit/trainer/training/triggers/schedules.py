"""Triggers that fire at set points or times."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any

from kit.trainer.training.trigger import CountingTrigger, Trigger, has_reached

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop


class ManualScheduleTrigger(CountingTrigger):
    """A trigger that fires at the listed epochs or iterations.

    Args:
        points: One number or several. The trigger fires when training reaches each of them.
        unit: "epoch" or "iteration".

    Raises:
        TypeError: If a point is not a number.
        ValueError: If `unit` is another string.
    """

    def __init__(self, points: float | Iterable[float], unit: str) -> None:
        super().__init__(unit)
        self.points = list(points) if isinstance(points, Iterable) else [points]
        if not all(isinstance(point, Real) for point in self.points):
            raise TypeError(f"The points of a schedule must be numbers, not {points!r}.")

    @property
    def finished(self) -> bool:
        """True once training has reached every point."""
        return self._decided_at is not None and all(has_reached(self._count, point) for point in self.points)

    def _crossed(self, before: float, now: float) -> bool:
        return any(has_reached(now, point) and not has_reached(before, point) for point in self.points)


class OnceTrigger(Trigger):
    """A trigger that fires only the first time it is called, which is after the first iteration.

    Args:
        call_on_resume: Whether to fire once more after each resume from a snapshot.

    Attributes:
        finished: True once the trigger has fired.
    """

    def __init__(self, call_on_resume: bool = False) -> None:
        self.call_on_resume = call_on_resume
        self.finished = False

    def _decide(self, trainer: Loop) -> bool:
        fires, self.finished = not self.finished, True
        return fires

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "finished": self.finished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.finished = state["finished"]
        if self.call_on_resume:
            self.finished, self._decided_at = False, None


class TimeTrigger(Trigger):
    """A trigger that fires at a regular interval of training time.

    It reads `trainer.elapsed_time`, which keeps counting after a resume.

    Args:
        period: The length of the interval in seconds.

    Raises:
        ValueError: If `period` is not positive.
    """

    def __init__(self, period: float) -> None:
        if not period > 0:
            raise ValueError(f"The period must be a number of seconds above 0, not {period!r}.")
        self.period = period
        self._due = period

    def _decide(self, trainer: Loop) -> bool:
        elapsed = trainer.elapsed_time
        if elapsed <= self._due:
            return False
        self._due = (elapsed // self.period + 1) * self.period
        return True

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "period": self.period, "due": self._due}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._due = state["due"] + (self.period - state["period"])
