"""Checkpoint folders, schedules and time budgets for every framework. Imports no framework."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kit.checkpoints.policy import Checkpoints

__all__ = ["Checkpoints"]


def __getattr__(name: str) -> Any:
    # It is imported on use, so that `kit kaggle` can read a status file with only the standard library.
    if name == "Checkpoints":
        from kit.checkpoints.policy import Checkpoints

        return Checkpoints
    raise AttributeError(f"module 'kit.checkpoints' has no attribute {name!r}")
