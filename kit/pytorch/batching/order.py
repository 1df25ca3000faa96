"""The order of a DataLoader's examples: as it draws them, and a known one for predictions."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from kit.pytorch import private
from kit.pytorch.launching.group import Group
from kit.pytorch.randomness import undisturbed


def changed(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """A copy of the same class, without the original's workers. A DataLoader refuses these assignments."""
    loader = copy.copy(loader)
    vars(loader).update(settings)
    private.forget_workers(loader)
    return loader


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    return [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def generators_of(loader: DataLoader[Any]) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader)))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def global_batches(loader: DataLoader[Any], epoch: int = 0) -> Any:
    """The loader's batch sampler. A DistributedSampler would split twice, repeat rows and not reshuffle."""
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler or not isinstance(sampler := batches.sampler, DistributedSampler):
        return batches
    whole: DistributedSampler[Any] = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    whole.set_epoch(max(epoch, sampler.epoch))
    return BatchSampler(whole, batches.batch_size, batches.drop_last)


def agreed(batches: Iterator[Any], sampler: Any, group: Group) -> Iterator[Any]:
    """The main process's batches of indices. They are listed at once, unless they may never end."""
    if isinstance(sampler, Sized) and isinstance(getattr(sampler, "sampler", sampler), Sized):
        return iter(group.broadcast([list(batch) for batch in batches]))
    return iter(lambda: group.broadcast(next(batches, None)), None)


def _known_order(sampler: Any, dataset: Any) -> list[Any]:
    if isinstance(sampler, RandomSampler | WeightedRandomSampler | DistributedSampler):
        return list(range(len(dataset)))
    if isinstance(sampler, SubsetRandomSampler):
        return [int(index) for index in sampler.indices]
    if isinstance(sampler, BatchSampler) and type(sampler).__iter__ is BatchSampler.__iter__:
        return _known_order(sampler.sampler, dataset)
    first, second = ([*_indices(sampler)] for _ in range(2))
    if first == second or not second:
        return first
    return sorted(set(first)) if set(first) == set(second) else list(range(len(dataset)))


def _indices(sampler: Any) -> Iterator[Any]:
    for item in sampler:
        item = item.tolist() if hasattr(item, "tolist") else item
        yield from item if isinstance(item, list) else [item]


def in_known_order(loader: DataLoader[Any], batch_size: int | None) -> DataLoader[Any]:
    """A loader of each example once, whatever this one shuffles or drops, by default in its batch size."""
    settings: dict[str, Any] = {"persistent_workers": False, "generator": None, "drop_last": False}
    batches = loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset):
        if size := loader.batch_size and (batch_size or loader.batch_size):
            settings.update(batch_size=size, batch_sampler=BatchSampler(loader.sampler, size, False))
        return changed(loader, **settings)
    with undisturbed(generators_of(loader)):
        if batches is None and not isinstance(loader.sampler, BatchSampler):
            shuffles = isinstance(loader.sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
            order = _known_order(loader.sampler, loader.dataset) if shuffles else loader.sampler
            return changed(loader, sampler=order, **settings)
        sampler: Any = loader.sampler if batches is None else batches
        # A generator of batches can be read only once.
        sampler = list(sampler) if isinstance(sampler, Iterator) else sampler
        size = batch_size or getattr(sampler, "batch_size", None) or statistics.median_low(map(len, sampler))
        rebatched = BatchSampler(_known_order(sampler, loader.dataset), size, False)
    if batches is None:
        return changed(loader, sampler=rebatched, **settings)
    return changed(loader, batch_size=size, batch_sampler=rebatched, **settings)
