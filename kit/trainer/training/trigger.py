"""The basic triggers, and means over their intervals. A trigger takes the trainer and says when to act."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

from kit._lines import warn
from kit.pytorch.resuming.plain import restore, state_of
from kit.trainer.summary import DictSummary

if TYPE_CHECKING:
    from kit.trainer.training.trainer import Trainer

__all__ = ["IntervalTrigger", "get_trigger"]

TriggerFunction: TypeAlias = Callable[[Any], bool]
TriggerLike: TypeAlias = TriggerFunction | tuple[float, str] | None

EACH_ITERATION = (1, "iteration")
EACH_EPOCH = (1, "epoch")

_ROUNDING = 1e-11


def has_reached(count: float, point: float) -> bool:
    """Return `count >= point`, allowing for rounding. In floating point, 3 * 0.1 is more than 3 / 10."""
    return count + _ROUNDING >= point


class Trigger:
    """A trigger that decides once per iteration and caches its answer, so extensions can share it."""

    _decided_at: int | None = None
    _fired = False

    def __call__(self, trainer: Any) -> bool:
        # A trigger that only reads the clock needs no updater.
        updater = getattr(trainer, "updater", None)
        iteration = None if updater is None else updater.iteration
        if iteration is None or iteration != self._decided_at:
            self._fired = bool(self._decide(trainer))
            self._decided_at = iteration
        return self._fired

    def _decide(self, trainer: Any) -> bool:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"decided_at": self._decided_at, "fired": self._fired}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._decided_at, self._fired = state["decided_at"], state["fired"]


class SharedTrigger(Trigger):
    """Wraps a user's trigger, so that it is called only once per iteration."""

    def __init__(self, trigger: TriggerFunction) -> None:
        self._trigger = trigger

    def _decide(self, trainer: Any) -> bool:
        return self._trigger(trainer)


class CountingTrigger(Trigger):
    """A trigger that fires when the iteration or epoch count has passed a point since the last call."""

    def __init__(self, unit: str) -> None:
        if unit not in ("epoch", "iteration"):
            raise ValueError(f'A trigger\'s unit must be "epoch" or "iteration", not {unit!r}.')
        self.unit = unit
        self._count: float = 0

    def _progress(self, trainer: Any) -> float:
        return trainer.updater.epoch_detail if self.unit == "epoch" else trainer.updater.iteration

    def join(self, trainer: Any) -> None:
        """If this trigger is new in a resumed run, skip the points that the run has already passed.

        :meta private:
        """
        if self._decided_at is None:
            self._count = self._progress(trainer)

    def _crossed(self, before: float, now: float) -> bool:
        raise NotImplementedError

    def _decide(self, trainer: Any) -> bool:
        before, self._count = self._count, self._progress(trainer)
        return self._crossed(before, self._count)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "unit": self.unit, "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["unit"] == self.unit:
            super().load_state_dict(state)
            self._count = state["count"]


class IntervalTrigger(CountingTrigger):
    """A trigger that fires at a regular interval of epochs or iterations.

    Wherever a trigger is expected, the pair `(period, unit)` is short for this class. As a stop trigger, it
    ends training once the total count has reached `period`.

    Args:
        period: The length of the interval. A number of epochs may be a fraction, such as 0.5.
        unit: "epoch" or "iteration".

    Raises:
        ValueError: If `period` is not a positive number, or `unit` is another string.
    """

    def __init__(self, period: float, unit: str) -> None:
        super().__init__(unit)
        if not isinstance(period, Real) or not period > 0:
            raise ValueError(f"A trigger's period must be a number above 0, not {period!r}.")
        self.period: float = period

    def __repr__(self) -> str:
        return f"IntervalTrigger({self.period}, {self.unit!r})"

    def _decide(self, trainer: Any) -> bool:
        return super()._decide(trainer) or getattr(trainer, "_ends_rehearsal", False) is True

    def _crossed(self, before: float, now: float) -> bool:
        return (before + _ROUNDING) // self.period != (now + _ROUNDING) // self.period

    def get_training_length(self) -> tuple[float, str]:
        """Return `(period, unit)`, which is the length of training if this is the stop trigger."""
        return self.period, self.unit


def always(trainer: Any) -> bool:
    return True


def _never(trainer: Any) -> bool:
    return False


def get_trigger(trigger: TriggerLike) -> TriggerFunction:
    """Convert any accepted form of a trigger to a callable.

    Args:
        trigger: A callable that takes the trainer, a `(period, unit)` pair, or None.

    Returns:
        The callable itself, an `IntervalTrigger` for a pair, or a trigger that never fires for None.

    Raises:
        TypeError: If `trigger` has none of these forms.
        ValueError: If the period or unit of a pair is invalid.
    """
    if callable(trigger):
        return trigger
    if trigger is None:
        return _never
    if not isinstance(trigger, tuple | list) or len(trigger) != 2:
        raise TypeError(f'A trigger must be a callable or a pair such as (1, "epoch"), not {trigger!r}.')
    return IntervalTrigger(*trigger)


def has_ended(stop_trigger: TriggerFunction, trainer: Any) -> bool:
    """Return whether training should stop.

    An IntervalTrigger counts as a total length here. A run that resumes beyond that length stops at once,
    instead of continuing to the next multiple of the period.
    """
    if type(stop_trigger) is IntervalTrigger:
        return has_reached(stop_trigger._progress(trainer), stop_trigger.period)
    return stop_trigger(trainer)


def training_length(stop_trigger: Any) -> tuple[float, str] | None:
    return stop_trigger.get_training_length() if hasattr(stop_trigger, "get_training_length") else None


def trigger_state(trigger: TriggerFunction) -> dict[str, Any]:
    return {"kind": type(trigger).__name__, "state": state_of(trigger)}


def restore_trigger(trigger: TriggerFunction, saved: dict[str, Any]) -> None:
    """Restore a trigger's state, unless the saved trigger was of another class."""
    if saved["kind"] == type(trigger).__name__:
        restore(trigger, saved["state"])


def as_keys(keys: str | Iterable[str]) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys)


def direction_of(key: str) -> str | None:
    """Return "min" for a loss and "max" for an accuracy. For any other key, only the user knows."""
    words = re.split(r"[^a-z0-9]+", key.rpartition("/")[2].lower())
    is_negated = not {"neg", "negative", "minus"}.isdisjoint(words)  # As in scikit-learn's "neg_log_loss".
    return None if is_negated else {"loss": "min", "accuracy": "max"}.get(words[-1])


class IntervalMeans:
    """The means of `keys` over each interval of `trigger`. `keys=None` averages every key."""

    def __init__(self, keys: str | Iterable[str] | None, trigger: TriggerLike) -> None:
        self.keys = None if keys is None else as_keys(keys)
        self.trigger = get_trigger(trigger)
        self.summary = DictSummary()
        self.reported: set[str] = set()

    def add(self, trainer: Trainer) -> bool:
        """Add the current observation, and return whether the interval has ended."""
        seen = trainer.observation
        self.summary.add(seen if self.keys is None else {key: seen[key] for key in self.keys if key in seen})
        return self.trigger(trainer)

    def take(self) -> dict[str, float]:
        """Return the interval's means, and start a new interval."""
        summary, self.summary = self.summary, DictSummary()
        return {key: float(mean) for key, mean in summary.compute_mean().items()}

    def take_required(self, trainer: Trainer) -> dict[str, float]:
        """Like `take`, for keys that training depends on. Raise if one of them is never going to come.

        An interval may lack a key, as it does when the Evaluator runs less often than the trigger.
        """
        means = self.take()
        self.reported.update(means)
        missing = [key for key in self.keys or () if key not in self.reported]
        if missing and trainer.updater.iteration != getattr(trainer, "_first_iteration", 0):
            problem = f"{missing[0]!r} was not reported. The latest keys are {list(trainer.observation)}."
            if not (hasattr(trainer, "_manager") and (writer := trainer._manager.idle_writer())):
                raise KeyError(
                    f"{problem} Check its spelling, and that it is reported as one number before the "
                    "first interval ends."
                )
            warn(f"{problem} This interval is skipped, because {writer} has not run yet.")
        return means

    def state_dict(self) -> dict[str, Any]:
        return {"trigger": trigger_state(self.trigger), "summary": self.summary.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_trigger(self.trigger, state["trigger"])
        self.summary.load_state_dict(state["summary"])
