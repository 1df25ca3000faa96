"""Sources that read their batches from a DataLoader."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

from kit.pytorch.batching import order
from kit.pytorch.batching.columns import can_slice, slice_rows
from kit.pytorch.batching.rows import Batch, Layout, Rows
from kit.pytorch.batching.sources import Seeding, Source, counting, recounted
from kit.pytorch.launching.group import Group, current_group
from kit.pytorch.randomness import (
    mixed_seed,
    seed_host,
    set_source_state,
    source_state,
    together,
    undisturbed,
)


def source_of_loader(loader: DataLoader[Any]) -> LoaderSource | StreamSource:
    is_indexed = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
    return LoaderSource(loader) if is_indexed and _iterates_plainly(loader) else StreamSource(loader)


def loader_options(loader: DataLoader[Any]) -> dict[str, Any]:
    batches = order.global_batches(loader)
    is_plain = batches is None or type(batches) is BatchSampler
    sampler = getattr(batches, "sampler", loader.sampler) if is_plain else batches
    return {"sampler": sampler, "drop_last": loader.drop_last, "collate_fn": loader.collate_fn}


def _iterates_plainly(loader: DataLoader[Any]) -> bool:
    return type(loader).__iter__ is DataLoader.__iter__


def _skip(items: Iterator[Any], count: int) -> Iterator[Any]:
    deque(itertools.islice(items, count), maxlen=0)
    return items


class _NextEpoch:
    """A batch sampler that gets new indices every epoch, because a persistent loader keeps its sampler."""

    indices: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class LoaderSource(Source):
    """A DataLoader with a batch sampler. It draws the same random numbers as a plain loop over the loader."""

    # The oldest snapshots trained only on a DistributedSampler's share. Their last epoch ends that way.
    keeps_share = False

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.dataset, self.batch_size = loader, loader.dataset, loader.batch_size
        self.generators = order.generators_of(loader)
        self._with_workers: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader if self.keeps_share else order.global_batches(self.loader))

    def options(self) -> dict[str, Any]:
        return {**loader_options(self.loader), "scale_images": self.scales_images}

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
        sampler: Any = loader.batch_sampler if self.keeps_share else order.global_batches(loader, epoch)
        seeds_batches = self.is_checkpointed and loader.num_workers > 0
        batches, seeder, seed = iter(sampler), torch.Generator(), 0
        if self._with_workers is None or seeds_batches:
            # Draw the workers' base seed here, as a DataLoader would. The copy of the loader then draws the
            # same seed from `seeder`.
            seeder.set_state((loader.generator or torch.default_generator).get_state())
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
            if group.size > 1:
                seeder.manual_seed(seed := mixed_seed(group.broadcast(seed), sharers.rank))
            batches = iter(sampler) if loader.num_workers else batches
        if group.size > 1:
            batches = order.agreed(batches, sampler, group)
        # If the workers are not seeded for each batch, the skipped batches must be loaded again to bring the
        # workers' generators to the same state.
        reloaded = skip if loader.num_workers and not seeds_batches else 0
        divided = ((batch, Rows.of(len(batch), sharers)) for batch in _skip(batches, skip - reloaded))
        if not loader.num_workers and loader.collate_fn is default_collate and can_slice(loader.dataset):
            return (Batch(slice_rows(loader.dataset, batch[rows.share]), rows) for batch, rows in divided)
        to_load, counted = itertools.tee(divided)
        indices: Iterator[Any] = (batch[rows.share] if sharers.size > 1 else batch for batch, rows in to_load)
        if seeds_batches:
            indices = ((mixed_seed(seed, number), batch) for number, batch in enumerate(indices, skip))
        loaded = self._load(
            indices, seeder, Seeding(loader.dataset) if seeds_batches else loader.dataset, sharers
        )
        batches = _skip(map(Batch, loaded, (rows for _, rows in counted)), reloaded)
        return recounted(batches, loader.collate_fn, sharers)

    def _load(
        self, indices: Iterator[Any], seeder: torch.Generator, dataset: Any, sharers: Group
    ) -> DataLoader[Any]:
        copy: Any = self._with_workers
        if copy is None:
            copy = order.changed(
                self.loader,
                dataset=dataset,
                batch_sampler=_NextEpoch(),
                generator=seeder,
                in_order=True,
                collate_fn=counting(self.loader.collate_fn, sharers),
            )
        copy.batch_sampler.indices = indices
        self._with_workers = copy if self.loader.persistent_workers else None
        return copy


class _CollateShare:
    def __init__(self, collate_fn: Callable[[Any], Any], sharers: Group, epoch: int) -> None:
        self._collate, self._count = counting(collate_fn, sharers), epoch << 32
        # Copy only the rank and the size, because the real group cannot be pickled for a spawned worker.
        self._sharers = Group()
        self._sharers.rank, self._sharers.size = sharers.rank, sharers.size

    def __call__(self, examples: list[Any]) -> Batch:
        rows = Rows.of(len(examples), self._sharers)
        if self._sharers.size == 1:
            return Batch(self._collate(examples), rows)
        # Each process collates other examples and may draw other random numbers. That must not affect the
        # generators that shuffle the stream, which have to agree across processes.
        self._count += 1
        with undisturbed():
            seed_host(mixed_seed(torch.initial_seed(), self._count, self._sharers.rank))
            return Batch(self._collate(examples[rows.share]), rows)


class StreamSource(Source):
    """A DataLoader whose order is not known in advance, so that every process has to read all of it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.dataset, self.batch_size = loader, loader.dataset, loader.batch_size
        self.generators = order.generators_of(loader)
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self._layout = Layout()
        self._with_workers: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def options(self) -> dict[str, Any]:
        return {**loader_options(self.loader), "scale_images": self.scales_images}

    def open(self, epoch: int, skip: int, sharers: Group) -> Iterator[Batch]:
        loader, group = self.loader, current_group()
        if group.size > 1:
            set_source_state(self.generators, group.broadcast(source_state(self.generators)))
        if self.is_checkpointed and loader.persistent_workers:
            # Persistent workers keep their generator state between epochs, and a checkpoint cannot save it.
            loader = order.changed(loader, persistent_workers=False)
        batches: Iterator[Batch]
        if loader.batch_size and _iterates_plainly(loader):
            share = _CollateShare(loader.collate_fn, sharers, epoch)
            if (copy := self._with_workers) is None:
                copy = order.changed(loader, collate_fn=share)
            self._with_workers = copy if loader.persistent_workers else None
            batches = recounted(_skip(iter(copy), skip), loader.collate_fn, sharers)
        else:
            batches = _skip((self._cut(batch, sharers) for batch in iter(loader)), skip)
        return batches if group.size == 1 else _read_together(batches)

    def _cut(self, batch: Any, sharers: Group) -> Batch:
        # The batch is still a list of examples.
        if type(batch) is list and all(type(example) is tuple for example in batch):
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
