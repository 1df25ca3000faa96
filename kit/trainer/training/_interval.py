"""The means of reported values between two firings of a trigger."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kit.trainer.summary import DictSummary
from kit.trainer.training.trigger import TriggerLike, get_trigger, restore_trigger, trigger_state

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop


def as_keys(keys: str | Iterable[str]) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys)


def not_reported(key: str, trainer: Loop) -> str:
    return (
        f"{key!r} was not reported in this interval. The latest keys are {list(trainer.observation)}. "
        "Check its spelling, and that whatever reports it runs at least as often as this check."
    )


class IntervalMeans:
    """`keys=None` takes every key."""

    def __init__(self, keys: str | Iterable[str] | None, trigger: TriggerLike) -> None:
        self.keys = None if keys is None else as_keys(keys)
        self.trigger = get_trigger(trigger)
        self.summary = DictSummary()

    def add(self, trainer: Loop) -> bool:
        """Take in the current observation, and say whether the interval has ended."""
        seen = trainer.observation
        self.summary.add(seen if self.keys is None else {key: seen[key] for key in self.keys if key in seen})
        return self.trigger(trainer)

    def take(self) -> dict[str, float]:
        """The interval's means. The next one starts empty."""
        summary, self.summary = self.summary, DictSummary()
        return {key: float(mean) for key, mean in summary.compute_mean().items()}

    def state_dict(self) -> dict[str, Any]:
        return {"trigger": trigger_state(self.trigger), "summary": self.summary.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_trigger(self.trigger, state["trigger"])
        self.summary.load_state_dict(state["summary"])
