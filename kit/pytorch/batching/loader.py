"""A DataLoader whose batch size is global and whose batches arrive on the device."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from kit.pytorch.batching.feed import Feed

_KEPT_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class _WholeBatches(TensorDataset):
    def __getitems__(self, indices: list[int]) -> list[torch.Tensor]:
        rows = torch.as_tensor(indices)
        return [tensor[rows].contiguous() for tensor in self.tensors]


def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
    """The loader's batches. From a plain TensorDataset they are sliced whole, not stacked row by row."""
    # Exact types only: a subclass may transform its examples.
    is_plain = type(loader) is DataLoader and type(loader.dataset) is TensorDataset
    if is_plain and loader.collate_fn is default_collate and is_indexed(loader) and not loader.num_workers:
        tensors = loader.dataset.tensors  # type: ignore[attr-defined]
        if all(tensor.layout is torch.strided for tensor in tensors):
            loader = copy.copy(loader)
            vars(loader).update(dataset=_WholeBatches(*tensors), collate_fn=list)
    return iter(loader)


def load_indices(loader: DataLoader[Any], batches: list[list[int]]) -> DataLoader[Any]:
    """A loader like the given one, for exactly these batches."""
    options = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
    return DataLoader(loader.dataset, batch_sampler=batches, **options)


def is_indexed(loader: DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


class PreparedLoader:
    def __init__(self, feed: Feed, loader: DataLoader[Any]) -> None:
        self._feed = feed
        self.original = loader
        self._epoch = 0
        self._global_batches: Any = loader.batch_sampler
        self._whole: DistributedSampler[Any] | None = None
        if isinstance(sampler := loader.sampler, DistributedSampler) and loader.batch_size:
            # It would split the data a second time, repeat examples, and never reshuffle by itself.
            self._whole = DistributedSampler(loader.dataset, 1, 0, sampler.shuffle, sampler.seed)
            self._global_batches = BatchSampler(self._whole, loader.batch_size, loader.drop_last)
        # Refilled for each epoch, so that persistent workers survive.
        self._my_batches: list[list[int]] = []
        # An epoch's indices are listed in advance, which an endless sampler does not allow.
        has_end = isinstance(loader.sampler, Sized) and isinstance(loader.batch_sampler, Sized)
        splits_indices = has_end and is_indexed(loader) and (feed.group.size > 1 or self._whole is not None)
        self._mine = load_indices(loader, self._my_batches) if splits_indices else None

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        return len(self.original if self._mine is None else self._global_batches)

    def __iter__(self) -> Iterator[Any]:
        if self._mine is None:
            return self._feed.serve(map(self._feed.cut, iterate(self.original)))
        return self._load_my_share(self._mine)

    def _load_my_share(self, mine: DataLoader[Any]) -> Iterator[Any]:
        feed, loader = self._feed, self.original
        if self._whole is not None:
            self._epoch = max(self._epoch, loader.sampler.epoch)  # type: ignore[attr-defined]
            self._whole.set_epoch(self._epoch)
        if not (loader.persistent_workers and self._epoch):
            # A DataLoader draws its workers' seed first. Doing the same keeps the order of one process.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        self._epoch += 1
        batches = feed.group.broadcast([list(batch) for batch in self._global_batches])
        self._my_batches[:] = [batch[feed.my_rows(len(batch))] for batch in batches]
        with feed.randomness.apart():
            yield from feed.serve(zip(map(len, batches), map(feed.place, iterate(mine)), strict=True))
