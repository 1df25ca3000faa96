"""Sources give this process's share of each batch of an epoch, on the host, and load nothing else."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, default_collate

from kit.pytorch.backends import Backend
from kit.pytorch.batching import order
from kit.pytorch.batching.columns import Columns, can_slice, slice_rows
from kit.pytorch.batching.convert import collate
from kit.pytorch.batching.rows import Batch, Layout, Rows
from kit.pytorch.launching.group import Group, current_group
from kit.pytorch.randomness import (
    mixed_seed,
    seed_host,
    set_source_state,
    source_state,
    together,
    undisturbed,
)


class Source:
    """`open` draws an epoch's order from the host's generators and from `generators`."""

    dataset: Any
    batch_size: int | None
    generators: list[torch.Generator]
    scales_images = False
    is_stream = False
    needs_no_move = False

    def __len__(self) -> int:
        raise NotImplementedError

    def open(self, epoch: int, skip: int, sharers: Group) -> Iterator[Batch]:
        """The batches after the first `skip`. `sharers` divide them: all processes, or this one alone."""
        raise NotImplementedError

    @property
    def described(self) -> Any:
        """What tells this source's data from another's."""
        return self.dataset.columns if isinstance(self.dataset, Columns) else self.dataset

    def stated_length(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None


def _skip(items: Iterator[Any], count: int) -> Iterator[Any]:
    deque(itertools.islice(items, count), maxlen=0)
    return items


def source_of(data: Any, batch_size: int, shuffler: torch.Generator | None, drop_last: bool) -> Source:
    """For arrays, a Dataset or a list of examples."""
    if isinstance(batch_size, bool) or not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
    if isinstance(data, IterableDataset):
        if shuffler is not None:
            raise ValueError("An IterableDataset cannot be shuffled from outside. Shuffle inside it.")
        return StreamSource(DataLoader(data, int(batch_size), collate_fn=collate, drop_last=drop_last))
    columns = data if isinstance(data, Columns) else Columns.of(data)
    if columns is None and (
        isinstance(data, str) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__"))
    ):
        raise TypeError(
            f"Cannot make batches from a {type(data).__name__}. Pass an array, a tuple or dict of arrays, "
            "or a Dataset. A DataLoader goes to `acc.prepare`."
        )
    if not len(data if columns is None else columns):
        raise ValueError("The data has no rows.")
    source = IndexedSource(columns or data, int(batch_size), shuffler, drop_last)
    if not len(source):
        raise ValueError(
            f"drop_last=True leaves nothing of {len(source.dataset)} rows at batch size {batch_size}. "
            "Use a smaller batch size."
        )
    return source


def source_of_loader(loader: DataLoader[Any]) -> LoaderSource | StreamSource:
    is_indexed = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
    return LoaderSource(loader) if is_indexed and _iterates_plainly(loader) else StreamSource(loader)


def _iterates_plainly(loader: DataLoader[Any]) -> bool:
    return type(loader).__iter__ is DataLoader.__iter__


class IndexedSource(Source):
    """Columns or a Dataset, in an order that the kit draws."""

    batch_size: int

    def __init__(self, data: Any, batch_size: int, shuffler: torch.Generator | None, drop_last: bool) -> None:
        self.dataset, self.batch_size, self._drop_last = data, batch_size, drop_last
        self.generators = [] if shuffler is None else [shuffler]
        self._index_device = torch.device("cpu")

    def settle(self, backend: Backend) -> None:
        if isinstance(columns := self.dataset, Columns):
            self.scales_images &= columns.has_images
            if columns.move_if_room(backend):
                self._index_device = backend.device
            self.needs_no_move = backend.kind == "cpu" and columns.all_on_cpu()

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def open(self, epoch: int, skip: int, sharers: Group) -> Iterator[Batch]:
        count = len(self.dataset)
        indices = (
            torch.randperm(count, generator=self.generators[0]) if self.generators else torch.arange(count)
        )
        chunks = indices.to(self._index_device).split(self.batch_size)[skip : len(self)]
        sizes = [min(self.batch_size, count - at * self.batch_size) for at in range(skip, len(self))]
        by_size = {size: Rows.of(size, sharers) for size in set(sizes)}
        rows = [by_size[size] for size in sizes]
        mine = (
            chunks if sharers.size == 1 else [chunk[r.share] for chunk, r in zip(chunks, rows, strict=True)]
        )
        if isinstance(self.dataset, Columns):
            return map(Batch, map(self.dataset.take, mine), rows)
        loader = DataLoader(self.dataset, batch_sampler=map(torch.Tensor.tolist, mine), collate_fn=collate)
        return map(Batch, loader, rows)


class _NextEpoch:
    """A batch sampler that is refilled, since persistent workers keep the one that they started with."""

    indices: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class LoaderSource(Source):
    """A DataLoader with a sampler. It draws the same random numbers as a plain loop over it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.dataset, self.batch_size = loader, loader.dataset, loader.batch_size
        self.generators = order.generators_of(loader)
        self._with_workers: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return len(order.global_batches(self.loader))

    @property
    def described(self) -> Any:
        sampler = self.loader.sampler
        return (
            Subset(self.dataset, sampler.indices)
            if isinstance(sampler, SubsetRandomSampler)
            else self.dataset
        )

    def open(self, epoch: int, skip: int, sharers: Group) -> Iterator[Batch]:
        loader, group = self.loader, current_group()
        sampler = order.global_batches(loader, epoch)
        batches = iter(sampler)
        seeder = torch.Generator()
        if self._with_workers is None:
            # The workers' seed: drawn here as a DataLoader would, and again from `seeder` by its copy.
            seeder.set_state((loader.generator or torch.default_generator).get_state())
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
            if group.size > 1:
                seeder.manual_seed(mixed_seed(group.broadcast(seed), sharers.rank))
            batches = iter(sampler) if loader.num_workers else batches
        if group.size > 1:
            batches = order.agreed(batches, sampler, group)
        # Workers have generators of their own, which only loading brings to where they were.
        reloaded = skip if loader.num_workers else 0
        divided = ((batch, Rows.of(len(batch), sharers)) for batch in _skip(batches, skip - reloaded))
        if not loader.num_workers and loader.collate_fn is default_collate and can_slice(loader.dataset):
            return (Batch(slice_rows(loader.dataset, batch[rows.share]), rows) for batch, rows in divided)
        to_load, counted = itertools.tee(divided)
        if (copy := self._with_workers) is None:
            copy = order.changed(loader, batch_sampler=_NextEpoch(), generator=seeder, in_order=True)
        refill: Any = copy.batch_sampler
        refill.indices = (batch[rows.share] if sharers.size > 1 else batch for batch, rows in to_load)
        self._with_workers = copy if loader.persistent_workers else None
        return _skip(map(Batch, copy, (rows for _, rows in counted)), reloaded)


class _CollateShare:
    def __init__(self, collate_fn: Callable[[Any], Any], sharers: Group, epoch: int) -> None:
        self._collate, self._count = collate_fn, epoch << 32
        # Not the group itself, which a worker that is no fork could not be sent.
        self._sharers = Group()
        self._sharers.rank, self._sharers.size = sharers.rank, sharers.size

    def __call__(self, examples: list[Any]) -> Batch:
        rows = Rows.of(len(examples), self._sharers)
        if self._sharers.size == 1:
            return Batch(self._collate(examples), rows)
        # Shares differ in what they draw, which must not reach the generators that shuffle the stream.
        self._count += 1
        with undisturbed():
            seed_host(mixed_seed(torch.initial_seed(), self._count, self._sharers.rank))
            return Batch(self._collate(examples[rows.share]), rows)


class StreamSource(Source):
    """A DataLoader whose order the kit cannot see, so that every process has to read all of it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.dataset, self.batch_size = loader, loader.dataset, loader.batch_size
        self.generators = order.generators_of(loader)
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self._layout = Layout()
        self._with_workers: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def open(self, epoch: int, skip: int, sharers: Group) -> Iterator[Batch]:
        loader, group = self.loader, current_group()
        if group.size > 1:
            set_source_state(self.generators, group.broadcast(source_state(self.generators)))
        batches: Iterator[Batch]
        if loader.batch_size and _iterates_plainly(loader):
            share = _CollateShare(loader.collate_fn, sharers, epoch)
            if (copy := self._with_workers) is None:
                copy = order.changed(loader, collate_fn=share)
            self._with_workers = copy if loader.persistent_workers else None
            batches = iter(copy)
        else:
            batches = (self._cut(batch, sharers) for batch in iter(loader))
        _skip(batches, skip)
        return batches if group.size == 1 else _read_together(batches)

    def _cut(self, batch: Any, sharers: Group) -> Batch:
        if type(batch) is list and all(type(example) is tuple for example in batch):  # Not yet collated.
            rows = Rows.of(len(batch), sharers)
            return Batch(batch[rows.share], rows)
        return self._layout.cut(batch, sharers)


def _read_together(batches: Iterator[Batch]) -> Iterator[Batch]:
    while True:
        with together():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch
