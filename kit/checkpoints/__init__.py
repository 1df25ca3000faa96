"""Where, when and how a run's state is kept, for every framework. Standard library only."""

from kit.checkpoints.policy import Checkpoints

__all__ = ["Checkpoints"]
