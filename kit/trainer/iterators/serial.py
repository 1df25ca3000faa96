"""The iterator that loads examples in the training loop's own thread, and the samplers of its order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from kit.errors import KitError
from kit.pytorch.batching.columns import can_slice, slice_rows
from kit.pytorch.batching.rows import Batch, Rows
from kit.pytorch.launching.group import Group
from kit.pytorch.randomness import together
from kit.pytorch.resuming.plain import from_plain, restore, state_of, to_plain
from kit.trainer._checks import require_count
from kit.trainer.dataset.convert import concat_examples
from kit.trainer.dataset.iterator import Iterator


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


Sampler = Callable[[np.ndarray, int], Any]


class SerialIterator(Iterator):
    """An iterator that yields batches of a dataset as lists of examples, loading them when asked.

    Args:
        dataset: Any object that supports `len()` and indexing, such as a list or a map-style `Dataset`.
        batch_size: The number of examples in a batch, counted over all devices.
        repeat: Whether to continue for one epoch after another. If True, the last batch of an epoch is filled
            with examples from the next epoch, so all batches have the same size. If False, the iterator stops
            after one epoch, and its last batch may be smaller.
        shuffle: Whether to shuffle the examples for each epoch. None shuffles unless `order_sampler` is
            given.
        order_sampler: An `OrderSampler`, or a function with the same arguments, that chooses each epoch's
            order.

    Attributes:
        epoch: The number of completed epochs.
        is_new_epoch: True if the latest batch completed an epoch.
        current_position: The number of examples read in the current epoch.
        previous_epoch_detail: The value of `epoch_detail` before the latest batch, or None before the first.

    Raises:
        TypeError: If `dataset` cannot be indexed, or `batch_size` is not an integer.
        ValueError: If `batch_size` is below 1, both `shuffle` and `order_sampler` are given, the dataset is
            empty and `repeat` is True, or the order sampler does not return a fixed number of indices.

    Example:
        >>> from kit.trainer.iterators import SerialIterator
        >>> iterator = SerialIterator(range(5), 3, shuffle=False)
        >>> next(iterator), next(iterator)
        ([0, 1, 2], [3, 4, 0])
        >>> iterator.epoch, iterator.epoch_detail, iterator.is_new_epoch
        (1, 1.2, True)
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        order_sampler: Sampler | None = None,
    ) -> None:
        if isinstance(dataset, DataLoader | IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"An iterator needs a dataset that can be indexed, not a {type(dataset).__name__}. For "
                "other data, pass a DataLoader directly to the updater or the Evaluator."
            )
        if shuffle is not None and order_sampler is not None:
            raise ValueError("Give either `shuffle` or `order_sampler`, not both.")
        if order_sampler is None and (shuffle is None or shuffle):
            order_sampler = ShuffleOrderSampler()
        self.dataset = dataset
        self.batch_size = require_count("batch_size", batch_size)
        self.repeat = repeat
        self.order_sampler = order_sampler
        self._group = Group()
        self._sliceable: Any = None  # The dataset, once `can_slice` has accepted it. That check is slow.
        self.reset()

    def reset(self) -> None:
        """Go back to the start of the first epoch, and draw a new order if the iterator shuffles."""
        self.epoch = 0
        self.current_position = 0
        self.is_new_epoch = False
        self.previous_epoch_detail: float | None = None
        self._order = self._next_order(np.arange(len(self.dataset)))
        if self.repeat and not len(self._order):
            raise ValueError("The dataset is empty. Check the path or filter that produced it.")

    def _follow_main_process(self, group: Group) -> None:
        """Use the main process's order, so that all processes divide the same batches."""
        self._group = group
        self._order = group.broadcast(self._order)

    @property
    def epoch_detail(self) -> float:
        """The number of epochs read so far, including the fraction of the current epoch."""
        return self.epoch + self.current_position / (len(self._order) or 1)

    def _next_order(self, order: np.ndarray) -> np.ndarray:
        if self.order_sampler is None:
            return order
        with together():
            drawn = np.array(self._group.broadcast(self.order_sampler(order, self.current_position)))
        if drawn.ndim != 1 or (len(drawn) and drawn.dtype.kind not in "iu"):
            raise ValueError(f"The order sampler must return a list of indices, not {drawn!r}.")
        return drawn.astype(np.int64)

    def _advance(self) -> np.ndarray:
        """Move past the next batch, and return its indices."""
        start, size = self.current_position, len(self._order)
        if not self.repeat and (self.epoch or not size):
            raise StopIteration("The iterator has ended. Use repeat=True to train for more than one epoch.")
        self.previous_epoch_detail = self.epoch + start / size
        end = start + self.batch_size
        indices = self._order[start:end]
        self.is_new_epoch = end >= size
        while end >= size:
            self.epoch += 1
            if not self.repeat:
                end = 0
                break
            order = self._next_order(self._order)
            if len(order) != size:
                raise ValueError(
                    f"The order sampler returned {size} indices at first, but now returned {len(order)}. It "
                    "must return the same number for every epoch."
                )
            self._order, end = order, end - size
            indices = np.concatenate([indices, order[:end]])
        self.current_position = end
        return indices

    def __next__(self) -> list[Any]:
        examples: list[Any] = self._next_share(Group(), list).data
        return examples

    @property
    def _loads_shares(self) -> bool:
        """False for a subclass with its own `__next__` or `next`, which must see every batch."""
        return type(self).__next__ is SerialIterator.__next__ and type(self).next is Iterator.next

    def _next_share(self, group: Group, convert: Callable[[Any], Any]) -> Batch:
        indices = self._advance()
        rows = Rows.of(len(indices), group)
        if convert is concat_examples and (self._sliceable is self.dataset or can_slice(self.dataset)):
            self._sliceable = self.dataset
            return Batch(tuple(slice_rows(self.dataset, indices[rows.share])), rows)
        return Batch(convert([self.dataset[index] for index in indices[rows.share].tolist()]), rows)

    def state_dict(self) -> dict[str, Any]:
        return {
            "examples": len(self.dataset),
            "epoch": self.epoch,
            "current_position": self.current_position,
            "is_new_epoch": self.is_new_epoch,
            "previous_epoch_detail": self.previous_epoch_detail,
            "order": None if self.order_sampler is None else torch.tensor(self._order),
            "order_sampler": to_plain(state_of(self.order_sampler)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("examples") != len(self.dataset):
            found = f"{state['examples']} examples" if "examples" in state else "another kind of iterator"
            raise KitError(
                f"The snapshot was made with {found}, but this iterator has {len(self.dataset)} examples. "
                "Resume with the same data, or choose another `out` folder."
            )
        self.epoch, self.current_position = state["epoch"], state["current_position"]
        self.is_new_epoch, self.previous_epoch_detail = state["is_new_epoch"], state["previous_epoch_detail"]
        order = state["order"]
        self._order = np.arange(len(self.dataset)) if order is None else order.cpu().numpy().copy()
        restore(self.order_sampler, from_plain(state["order_sampler"]))
