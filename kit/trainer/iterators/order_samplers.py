"""Order samplers choose the order of the examples in each epoch."""

from __future__ import annotations

from typing import Any

import numpy as np


class OrderSampler:
    """The base class for choosing the order of the examples in each epoch.

    A subclass implements `__call__(current_order, current_position)`. It receives the previous epoch's
    indices and the position in them, and returns the indices for the next epoch. It must return the same
    number of indices every time. For the first epoch it receives the indices in ascending order.

    Example:
        >>> from kit.trainer import iterators
        >>> class Reversing(iterators.OrderSampler):
        ...     def __call__(self, current_order, current_position):
        ...         return current_order[::-1]
        >>> iterator = iterators.SerialIterator("abc", 3, order_sampler=Reversing())
        >>> next(iterator), next(iterator)
        (['c', 'b', 'a'], ['a', 'b', 'c'])
    """

    def __call__(self, current_order: np.ndarray, current_position: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    def state_dict(self) -> dict[str, Any]:
        """Return the state to store in a snapshot, such as that of a random generator."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the sampler from a snapshot.

        Args:
            state: A dict from `state_dict`.
        """


class ShuffleOrderSampler(OrderSampler):
    """Shuffles the examples for each epoch. Iterators use this sampler by default.

    Args:
        random_state: A NumPy `RandomState` or `Generator`, whose state is stored in snapshots. None uses the
            global generator of `numpy.random`.
    """

    def __init__(self, random_state: np.random.RandomState | np.random.Generator | None = None) -> None:
        self._random = random_state

    def __call__(self, current_order: np.ndarray, current_position: int) -> np.ndarray:
        return (self._random or np.random).permutation(len(current_order))

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self._random, np.random.Generator):
            return dict(self._random.bit_generator.state)
        # The global generator is saved with the trainer.
        return {} if self._random is None else dict(self._random.get_state(legacy=False))

    def load_state_dict(self, state: Any) -> None:
        if state and isinstance(self._random, np.random.Generator):
            self._random.bit_generator.state = state
        elif state and isinstance(self._random, np.random.RandomState):
            self._random.set_state(state)
