"""What the trainer calls after an update: any callable, or an `Extension` when it needs more."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from kit.trainer.training.trigger import TriggerLike

__all__ = ["PRIORITY_EDITOR", "PRIORITY_READER", "PRIORITY_WRITER", "Extension", "make_extension"]

F = TypeVar("F", bound=Callable[..., Any])

# Extensions run by falling priority: those that add to the observation, change it, and only read it.
PRIORITY_WRITER = 300
PRIORITY_EDITOR = 200
PRIORITY_READER = 100

EACH_ITERATION = (1, "iteration")
EACH_EPOCH = (1, "epoch")


class Extension:
    """Subclasses write `__call__`. Whatever `state_dict` returns goes into snapshots."""

    trigger: TriggerLike = EACH_ITERATION
    priority: float = PRIORITY_READER
    name: str | None = None

    @cached_property
    def default_name(self) -> str:
        return type(self).__name__

    def __call__(self, trainer: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, trainer).")

    def initialize(self, trainer: Any) -> None:
        """Called when a run begins, also a resumed one."""

    def on_error(self, trainer: Any, exc: Exception, tb: TracebackType | None) -> None:
        """Called when the loop raises, before `finalize`."""

    def finalize(self) -> None:
        """Called when a run ends, however it ends."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` returned."""


def make_extension(
    trigger: TriggerLike = None,
    default_name: str | None = None,
    priority: float | None = None,
    finalizer: Callable[[], Any] | None = None,
    initializer: Callable[[Any], Any] | None = None,
    on_error: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """Decorate a function of the trainer with the attributes of an `Extension`."""

    def decorate(function: F) -> F:
        vars(function).update(
            trigger=EACH_ITERATION if trigger is None else trigger,
            default_name=default_name or getattr(function, "__name__", type(function).__name__),
            priority=PRIORITY_READER if priority is None else priority,
            finalize=finalizer,
            initialize=initializer,
            on_error=on_error,
        )
        return function

    return decorate
