"""Triggers decide when an extension runs or training stops. Several extensions can share one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any

from kit.checkpoints.budget import Budget, note_stop
from kit.display.frontend import print_line
from kit.pytorch.launching.group import current_group
from kit.trainer._checks import require_count
from kit.trainer.training.trigger import (
    EACH_EPOCH,
    CountingTrigger,
    IntervalMeans,
    IntervalTrigger,
    Trigger,
    TriggerFunction,
    TriggerLike,
    direction_of,
    get_trigger,
    has_ended,
    has_reached,
    restore_trigger,
    training_length,
    trigger_state,
)

if TYPE_CHECKING:
    from kit.trainer.training.trainer import Trainer

__all__ = [
    "BestValueTrigger",
    "EarlyStoppingTrigger",
    "IntervalTrigger",
    "ManualScheduleTrigger",
    "MaxValueTrigger",
    "MinValueTrigger",
    "OnceTrigger",
    "TimeBudgetTrigger",
    "TimeTrigger",
]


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

    def _decide(self, trainer: Trainer) -> bool:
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

    def _decide(self, trainer: Trainer) -> bool:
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


class BestValueTrigger(Trigger):
    """A trigger that fires when a reported value is the best so far, by your own comparison.

    It averages the value over each interval. The first mean counts as the best so far. NaN never does.

    Args:
        key: The reported value to watch, such as "validation/main/loss".
        compare: A function `(best, new)` that returns True if `new` is better than `best`.
        trigger: The interval over which the value is averaged and then compared.

    Attributes:
        best: The best mean so far, or None before the first.

    Raises:
        KeyError: During training, if nothing reports `key`.
    """

    def __init__(
        self, key: str, compare: Callable[[float, float], bool], trigger: TriggerLike = EACH_EPOCH
    ) -> None:
        self.key = key
        self.best: float | None = None
        self._compare = compare
        self._means = IntervalMeans(key, trigger)

    def _decide(self, trainer: Trainer) -> bool:
        if not self._means.add(trainer):
            return False
        value = self._means.take_required(trainer).get(self.key, math.nan)
        if math.isnan(value) or (self.best is not None and not self._compare(self.best, value)):
            return False
        self.best = value
        return True

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "key": self.key, "best": self.best, "means": self._means.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._means.load_state_dict(state["means"])
        self.best = state["best"] if state["key"] == self.key else None


class MaxValueTrigger(BestValueTrigger):
    """A trigger that fires when a reported value is the highest so far.

    Use it as the trigger of `snapshot_object` to keep the model with the best accuracy.

    Args:
        key: The reported value to watch, such as "validation/main/accuracy".
        trigger: The interval over which the value is averaged and then compared.

    Raises:
        KeyError: During training, if nothing reports `key`.
    """

    def __init__(self, key: str, trigger: TriggerLike = EACH_EPOCH) -> None:
        super().__init__(key, operator.lt, trigger)


class MinValueTrigger(BestValueTrigger):
    """A trigger that fires when a reported value is the lowest so far.

    Args:
        key: The reported value to watch, such as "validation/main/loss".
        trigger: The interval over which the value is averaged and then compared.

    Raises:
        KeyError: During training, if nothing reports `key`.
    """

    def __init__(self, key: str, trigger: TriggerLike = EACH_EPOCH) -> None:
        super().__init__(key, operator.gt, trigger)


class EarlyStoppingTrigger(Trigger):
    """A stop trigger that ends training when a reported value stops improving.

    An interval without the value, such as an epoch in which the Evaluator did not run, is not a check.

    Args:
        check_trigger: The interval over which the value is averaged and then checked.
        monitor: The reported value to watch, such as "validation/main/loss".
        patience: The number of consecutive checks without improvement after which training stops. As in
            Keras, 0 stops at the first such check, like 1.
        mode: "min" if lower is better, or "max" if higher is better. "auto" is only for a `monitor` whose
            last word is "loss" or "accuracy". Any other, such as "dice" or "acc", needs a mode.
        verbose: Whether to print a line when training stops early.
        max_trigger: When to stop if the value keeps improving.
        patients: Another spelling of `patience`, which some Chainer programs use.

    Attributes:
        best: The best mean so far.
        count: The number of checks since the last improvement.

    Raises:
        TypeError: If both `patience` and `patients` are given, or the patience is not an integer.
        ValueError: If `mode` is another string or is needed, or the patience is negative.
        KeyError: During training, if nothing reports `monitor`.
    """

    def __init__(
        self,
        check_trigger: TriggerLike = EACH_EPOCH,
        monitor: str = "main/loss",
        patience: int | None = 3,
        mode: str = "auto",
        verbose: bool = False,
        max_trigger: TriggerLike = (100, "epoch"),
        *,
        patients: int | None = None,
    ) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(f'mode must be "auto", "min" or "max", not {mode!r}.')
        direction = direction_of(monitor) if mode == "auto" else mode
        if direction is None:
            raise ValueError(
                f'Early stopping cannot tell whether {monitor!r} should rise or fall. Pass mode="max" if '
                'higher is better, or mode="min" if lower is better.'
            )
        if patients is not None and patience not in (3, None):
            raise TypeError("`patients` is another spelling of `patience`. Give only one of them.")
        chosen = next(value for value in (patients, patience, 3) if value is not None)
        self.patience = self.patients = require_count("patience", chosen, least=0)
        self.monitor, self.verbose = monitor, verbose
        self.count = 0
        self._sign = -1 if direction == "max" else 1
        self.best = self._sign * math.inf
        self._means = IntervalMeans(monitor, check_trigger)
        self._max_trigger = get_trigger(max_trigger)

    def __call__(self, trainer: Trainer) -> bool:
        # Check the value first, so that the last interval counts if the run resumes with a later
        # `max_trigger`.
        return super().__call__(trainer) or has_ended(self._max_trigger, trainer)

    def _decide(self, trainer: Trainer) -> bool:
        if not self._means.add(trainer):
            return False
        value = self._means.take_required(trainer).get(self.monitor)
        if value is None:
            return False
        if self._sign * value < self._sign * self.best:
            self.best, self.count = value, 0
        else:
            self.count += 1
        stops = self._has_stalled()
        if stops and self.verbose and current_group().rank == 0:
            print_line(f"Epoch {trainer.updater.epoch}: early stopping, best {self.monitor} {self.best:.6g}")
        return stops

    def _has_stalled(self) -> bool:
        return self.count >= max(self.patience, 1)

    def get_training_length(self) -> tuple[float, str] | None:
        """Return the `(period, unit)` of `max_trigger`, or None if it has no fixed length."""
        return training_length(self._max_trigger)

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "monitor": self.monitor,
            "sign": self._sign,
            "best": self.best,
            "count": self.count,
            "means": self._means.state_dict(),
            "max_trigger": trigger_state(self._max_trigger),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means.load_state_dict(state["means"])
        restore_trigger(self._max_trigger, state["max_trigger"])
        if state["monitor"] == self.monitor and state.get("sign", self._sign) == self._sign:
            super().load_state_dict(state)
            self.best, self.count = state["best"], state["count"]
            self._fired = self._fired and self._has_stalled()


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

    def __call__(self, trainer: Trainer) -> bool:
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
    def _saved_trigger(self) -> TriggerFunction:
        return self.max_trigger

    def get_training_length(self) -> tuple[float, str] | None:
        """Return the `(period, unit)` of `max_trigger`, or None if it has no fixed length."""
        return training_length(self.max_trigger)
