"""Sources that read their batches from a DataLoader."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

from kit.pytorch.batching import order
from kit.pytorch.batching.columns import can_slice, slice_rows
from kit.pytorch.batching.contents import OwnGenerators
from kit.pytorch.batching.rows import Batch, Rows
from kit.pytorch.batching.sources import Seeding, Source, counting, recounted
from kit.pytorch.batching.streams import StreamSource
from kit.pytorch.launching.group import Group, current_group
from kit.pytorch.randomness import mixed_seed


def source_of_loader(loader: DataLoader[Any]) -> LoaderSource | StreamSource:
    is_indexed = loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
    return LoaderSource(loader) if is_indexed and order.iterates_plainly(loader) else StreamSource(loader)


def _seed_worker(generators: OwnGenerators, then: Callable[[int], None] | None, worker: int) -> None:
    generators.seed(torch.initial_seed())
    if then:
        then(worker)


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
        return {**order.loader_options(self.loader), "scale_images": self.scales_images}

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
        divided = ((batch, Rows.of(len(batch), sharers)) for batch in order.skipped(batches, skip - reloaded))
        if not loader.num_workers and loader.collate_fn is default_collate and can_slice(loader.dataset):
            return (Batch(slice_rows(loader.dataset, batch[rows.share]), rows) for batch, rows in divided)
        to_load, counted = itertools.tee(divided)
        indices: Iterator[Any] = (batch[rows.share] if sharers.size > 1 else batch for batch, rows in to_load)
        if seeds_batches:
            indices = ((mixed_seed(seed, number), batch) for number, batch in enumerate(indices, skip))
        loaded = self._load(
            indices, seeder, Seeding(loader.dataset) if seeds_batches else loader.dataset, sharers
        )
        batches = order.skipped(map(Batch, loaded, (rows for _, rows in counted)), reloaded)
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
            if copy.num_workers and not isinstance(dataset, Seeding):
                copy.worker_init_fn = partial(_seed_worker, OwnGenerators(dataset), copy.worker_init_fn)
        copy.batch_sampler.indices = indices
        self._with_workers = copy if self.loader.persistent_workers else None
        return copy
