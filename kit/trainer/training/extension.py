"""The base class, the decorator and the priorities for writing extensions."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from kit.trainer.training.trigger import EACH_ITERATION, TriggerLike

__all__ = ["PRIORITY_EDITOR", "PRIORITY_READER", "PRIORITY_WRITER", "Extension", "make_extension"]

F = TypeVar("F", bound=Callable[..., Any])

# Extensions run in descending order of priority: first those that add to the observation, then those that
# change it, then those that only read it.
PRIORITY_WRITER = 300
PRIORITY_EDITOR = 200
PRIORITY_READER = 100


class Extension:
    """The base class of extensions, which the trainer calls between iterations.

    A subclass implements `__call__(trainer)`, and may override the hooks below. An extension that needs no
    hooks or state can be a plain function instead.

    Attributes:
        trigger: When the extension is called, unless `extend` is given a trigger. The default is every
            iteration.
        priority: Extensions with a higher priority run first. The default is `PRIORITY_READER`.
        name: The extension's name in the trainer. `extend` sets it.

    Example:
        >>> from kit.trainer import training
        >>> class CountEpochs(training.Extension):
        ...     trigger, count = (1, "epoch"), 0
        ...     def __call__(self, trainer):
        ...         self.count += 1
        ...     def state_dict(self):  # With these two methods, the count survives a resume.
        ...         return {"count": self.count}
        ...     def load_state_dict(self, state):
        ...         self.count = state["count"]
    """

    trigger: TriggerLike = EACH_ITERATION
    priority: float = PRIORITY_READER
    name: str | None = None

    @cached_property
    def default_name(self) -> str:
        """The name to use if `extend` is not given one. By default it is the name of the class."""
        return type(self).__name__

    def __call__(self, trainer: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, trainer).")

    def initialize(self, trainer: Any) -> None:
        """Called at the start of every run, including a resumed run.

        Args:
            trainer: The trainer that is starting.
        """

    def on_error(self, trainer: Any, exc: Exception, tb: TracebackType | None) -> None:
        """Called when training raises an exception, before `finalize`.

        Args:
            trainer: The trainer that failed.
            exc: The exception. The trainer raises it again afterwards.
            tb: The exception's traceback.
        """

    def finalize(self) -> None:
        """Called at the end of every run, even after an exception or an interrupt."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to store in a snapshot. Use tensors, arrays and plain Python values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the extension from a snapshot.

        Args:
            state: A dict from `state_dict`.
        """


def make_extension(
    trigger: TriggerLike = None,
    default_name: str | None = None,
    priority: float | None = None,
    finalizer: Callable[[], Any] | None = None,
    initializer: Callable[[Any], Any] | None = None,
    on_error: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """Return a decorator that gives a function the trigger, priority and hooks of an extension.

    Args:
        trigger: When to call the function. None calls it at every iteration.
        default_name: The extension's name. None uses the function's name.
        priority: Extensions with a higher priority run first. None uses `PRIORITY_READER`.
        finalizer: A function without arguments, called at the end of a run.
        initializer: A function that takes the trainer, called at the start of a run.
        on_error: A function `(trainer, exception, traceback)`, called if training fails.

    Returns:
        A decorator for a function that takes the trainer.
    """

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


def output_path(trainer: Any, filename: str = "") -> Path:
    return Path(trainer.out).expanduser() / filename
