"""A DataLoader in an iterator's place.

A loader's position cannot be saved. What can is the state of the generators when its epoch began: a resumed
run starts that epoch again from there and drops the batches already trained on, which also brings the
workers' generators to where they were.
"""

from __future__ import annotations

import collections.abc
import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from kit.errors import KitError
from kit.pytorch.batching.loader import PreparedLoader, iterate
from kit.pytorch.nested import count_rows
from kit.pytorch.randomness import host_state, set_host_state
from kit.trainer.dataset.convert import Collated
from kit.trainer.dataset.iterator import Iterator

_END = object()


def as_iterator(source: Any, *, repeat: bool) -> Any:
    if isinstance(source, PreparedLoader):
        source = source.original
    if isinstance(source, DataLoader):
        return LoaderIterator(source, repeat)
    return source


def _marked(batch: Any) -> Any:
    # A list of tuples comes from a `collate_fn` that leaves the examples to the converter.
    if isinstance(batch, tuple | list) and not all(type(part) is tuple for part in batch):
        return Collated(batch)
    return batch


class LoaderIterator(Iterator):
    """Gives the batches of a plain loop over the loader, epoch after epoch."""

    def __init__(self, loader: DataLoader[Any], repeat: bool) -> None:
        if loader.persistent_workers:
            # Their generators would run on from epoch to epoch, where no snapshot can reach them.
            loader = copy.copy(loader)
            vars(loader)["persistent_workers"] = False
        self.loader, self.repeat = loader, repeat
        self.dataset, self.batch_size = loader.dataset, loader.batch_size
        self.rows = 0
        self._samplers = [
            loader.sampler,
            loader.batch_sampler,
            getattr(loader.batch_sampler, "sampler", None),
        ]
        generators = (getattr(owner, "generator", None) for owner in (loader, *self._samplers))
        self._generators = [generator for generator in generators if isinstance(generator, torch.Generator)]
        # A stream's length is at best an estimate, so its end is found by reading one batch ahead.
        self._is_stream = isinstance(loader.dataset, IterableDataset) or self.stated_length() is None
        self._length = self.stated_length()
        if repeat and self._length == 0:
            raise ValueError("The DataLoader has no batches. With drop_last=True, use a smaller batch size.")
        self._broadcast: Callable[[Any], Any] | None = None
        self._epoch_start: dict[str, Any] | None = None
        self._ahead: Any = _END
        self.reset()

    def stated_length(self) -> int | None:
        try:
            return len(self.loader)
        except TypeError:
            return None

    def reset(self) -> None:
        self.epoch = 0
        self.current_position = 0  # In batches.
        self.is_new_epoch = False
        self.previous_epoch_detail: float | None = None
        self._batches: collections.abc.Iterator[Any] | None = None

    def follow_main_process(self, broadcast: Callable[[Any], Any]) -> None:
        """Under `launch`, start each epoch from the main process's generators."""
        if any(isinstance(sampler, DistributedSampler) for sampler in self._samplers):
            raise ValueError(
                "Batches are split over the processes already, so a DistributedSampler would lose examples. "
                "Remove it, and use shuffle=True with the global batch size."
            )
        self._broadcast = broadcast

    @property
    def epoch_detail(self) -> float:
        if not self._length:
            return float(self.epoch)
        return self.epoch + self.current_position / max(self._length, self.current_position + 1)

    def _random_state(self) -> dict[str, Any]:
        return {"host": host_state(), "own": [generator.get_state() for generator in self._generators]}

    def _set_own_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)

    def _set_random_state(self, state: dict[str, Any]) -> None:
        set_host_state(state["host"])
        self._set_own_generators(state["own"])

    def _open(self) -> collections.abc.Iterator[Any]:
        for sampler in self._samplers:
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(self.epoch)
        now = self._random_state()
        if self.current_position and self._epoch_start:
            self._set_random_state(self._epoch_start)
            try:
                return self._skip_to_position()
            finally:
                self._set_random_state(now)
        if self._broadcast:
            self._set_random_state(now := self._broadcast(now))
        self._epoch_start = now
        return self._skip_to_position()

    def _skip_to_position(self) -> collections.abc.Iterator[Any]:
        batches = iterate(self.loader)
        collections.deque(itertools.islice(batches, self.current_position), maxlen=0)
        if self._is_stream:
            self._ahead = next(batches, _END)
        return batches

    def __next__(self) -> Any:
        if self.epoch and not self.repeat:
            raise StopIteration
        if self._batches is None:
            self._batches = self._open()
        batch = self._ahead if self._is_stream else next(self._batches, _END)
        if batch is _END:
            if self.repeat:
                raise KitError(
                    f"The DataLoader ended after {self.current_position} batches of epoch {self.epoch + 1}. "
                    "Its data set must give its examples anew each time that it is iterated over."
                )
            raise StopIteration
        self.previous_epoch_detail = self.epoch_detail
        self.rows = self._count_rows(batch)
        self.current_position += 1
        if self._is_stream:
            self._ahead = next(self._batches, _END)
        self.is_new_epoch = self._ahead is _END if self._is_stream else self.current_position == self._length
        if self.is_new_epoch:
            # Run to its end, a loader stops its workers and a sampler draws what it would in a plain loop.
            next(self._batches, None)
            self._length = self.current_position if self._is_stream else self.stated_length()
            self.epoch, self.current_position, self._batches = self.epoch + 1, 0, None
        return _marked(batch)

    def _count_rows(self, batch: Any) -> int:
        # From the sampler where possible: a `collate_fn` may put time first, or join the examples.
        if self.batch_size and not self._is_stream:
            left = len(self.loader.sampler) - self.current_position * self.batch_size  # type: ignore[arg-type]
            return min(self.batch_size, left)
        is_examples = isinstance(batch, list) and not isinstance(_marked(batch), Collated)
        return len(batch) if is_examples else count_rows(batch)

    def finalize(self) -> None:
        """Stop the workers. If the iterator is used again, it finds its place as after a resume."""
        self._batches = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "stated_batches": self.stated_length(),
            "batches": self._length,
            "epoch": self.epoch,
            "current_position": self.current_position,
            "is_new_epoch": self.is_new_epoch,
            "previous_epoch_detail": self.previous_epoch_detail,
            "epoch_start": self._epoch_start if self.current_position else None,
            "generators": [generator.get_state() for generator in self._generators],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, mine = state.get("stated_batches", "no"), self.stated_length()
        if saved == "no" or (state["current_position"] and saved != mine):
            raise KitError(
                f"The snapshot was made with {saved} DataLoader batches in an epoch, but this loader has "
                f"{mine}. Resume with the same data and batch size, or train into another `out` folder."
            )
        self.epoch, self.current_position = state["epoch"], state["current_position"]
        self.is_new_epoch, self.previous_epoch_detail = state["is_new_epoch"], state["previous_epoch_detail"]
        self._length = state["batches"] if self._is_stream else mine
        self._epoch_start, self._batches = state["epoch_start"], None
        self._set_own_generators(state["generators"])
