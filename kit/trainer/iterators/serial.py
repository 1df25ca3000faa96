"""The iterator that loads examples in the training loop's own thread."""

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
from kit.trainer.dataset.iterator import Iterator
from kit.trainer.iterators.order_samplers import ShuffleOrderSampler

Sampler = Callable[[np.ndarray, int], Any]


class SerialIterator(Iterator):
    """With `repeat` a batch runs on into the next epoch, so all have one size; without, the last is short.

    `shuffle=None` shuffles, unless an `order_sampler(order, position)` is given.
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
                f"An iterator needs a data set that can be indexed, not a {type(dataset).__name__}. "
                "Give a DataLoader directly to the updater or the Evaluator."
            )
        if shuffle is not None and order_sampler is not None:
            raise ValueError("Give either `shuffle` or `order_sampler`, not both.")
        if order_sampler is None and (shuffle is None or shuffle):
            order_sampler = ShuffleOrderSampler()
        self.dataset = dataset
        self.batch_size = require_count("batch_size", batch_size)
        self.repeat = repeat
        self.order_sampler = order_sampler
        self._agree: Callable[[Any], Any] = np.asarray
        self.reset()

    def reset(self) -> None:
        self.epoch = 0
        self.current_position = 0
        self.is_new_epoch = False
        self.previous_epoch_detail: float | None = None
        self._order = self._next_order(np.arange(len(self.dataset)))
        if self.repeat and not len(self._order):
            raise ValueError("The data set is empty, so it cannot be repeated.")

    def follow_main_process(self, broadcast: Callable[[Any], Any]) -> None:
        """Under `launch`, take every order from the main process, so that all see the same global batch."""
        self._agree = broadcast
        self._order = broadcast(self._order)

    @property
    def epoch_detail(self) -> float:
        return self.epoch + self.current_position / (len(self._order) or 1)

    def _next_order(self, order: np.ndarray) -> np.ndarray:
        if self.order_sampler is None:
            return order
        with together():
            drawn = np.array(self._agree(self.order_sampler(order, self.current_position)))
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
            end = end - size if self.repeat else 0
            if self.repeat:
                order = self._next_order(self._order)
                if len(order) != size:
                    raise ValueError(f"The order sampler gave {size} indices at first, but now {len(order)}.")
                self._order = order
                indices = np.concatenate([indices, order[:end]])
        self.current_position = end
        return indices

    def __next__(self) -> list[Any]:
        examples: list[Any] = self._next_share(Group()).data
        return examples

    def _next_share(self, sharers: Group) -> Batch:
        indices = self._advance()
        rows = Rows.of(len(indices), sharers)
        return Batch([self.dataset[index] for index in indices[rows.share].tolist()], rows)

    @property
    def _gives_shares(self) -> bool:
        """False for a subclass that makes its own batches."""
        return type(self).__next__ is SerialIterator.__next__ and type(self).next is Iterator.next

    def can_slice(self) -> bool:
        """Whether `next_columns` equals `concat_examples(next(self))`."""
        is_serial = type(self)._next_share is SerialIterator._next_share
        return is_serial and self._gives_shares and can_slice(self.dataset)

    def next_columns(self) -> Any:
        """The next batch of a TensorDataset in one step for each tensor, instead of one for each example."""
        return self._slice_share(Group()).data

    def _slice_share(self, sharers: Group) -> Batch:
        indices = self._advance()
        rows = Rows.of(len(indices), sharers)
        return Batch(
            tuple(slice_rows(self.dataset, indices if sharers.size == 1 else indices[rows.share])), rows
        )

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
                "Resume with the same data, or train into another `out` folder."
            )
        self.epoch, self.current_position = state["epoch"], state["current_position"]
        self.is_new_epoch, self.previous_epoch_detail = state["is_new_epoch"], state["previous_epoch_detail"]
        order = state["order"]
        self._order = np.arange(len(self.dataset)) if order is None else order.cpu().numpy().copy()
        restore(self.order_sampler, from_plain(state["order_sampler"]))
