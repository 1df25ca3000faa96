"""Choose the order of each epoch."""

from __future__ import annotations

from typing import Any

import numpy as np


class OrderSampler:
    """Called with the ending epoch's order and the position in it; returns the next epoch's indices."""

    def __call__(self, current_order: np.ndarray, current_position: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` returned."""


class ShuffleOrderSampler(OrderSampler):
    """A random permutation, from a NumPy `RandomState` or `Generator`; by default from `np.random`."""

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
