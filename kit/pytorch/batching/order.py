"""Control the order of a DataLoader's examples, for training across processes and for predictions."""

from __future__ import annotations

import copy
import itertools
import statistics
from collections import deque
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
    """Return a copy of the loader with other settings, and without the original's workers.

    The settings are written to `vars`, because `DataLoader.__setattr__` rejects most of them:
    https://github.com/pytorch/pytorch/blob/v2.9.0/torch/utils/data/dataloader.py
    """
    loader = copy.copy(loader)
    vars(loader).update(settings)
    private.forget_workers(loader)
    return loader


def iterates_plainly(loader: DataLoader[Any]) -> bool:
    return type(loader).__iter__ is DataLoader.__iter__


def skipped(items: Iterator[Any], count: int) -> Iterator[Any]:
    deque(itertools.islice(items, count), maxlen=0)
    return items


def loader_options(loader: DataLoader[Any]) -> dict[str, Any]:
    batches = global_batches(loader)
    is_plain = batches is None or type(batches) is BatchSampler
    sampler = getattr(batches, "sampler", loader.sampler) if is_plain else batches
    return {"sampler": sampler, "drop_last": loader.drop_last, "collate_fn": loader.collate_fn}


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    return [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def generators_of(loader: DataLoader[Any]) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader)))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def global_batches(loader: DataLoader[Any], epoch: int = 0) -> Any:
    """Return the loader's batch sampler, with any DistributedSampler replaced by one for the whole dataset.

    The kit divides each batch among the processes itself. A DistributedSampler would divide the data a second
    time, repeat examples as padding, and keep the same order unless `set_epoch` is called.
    """
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler or not isinstance(sampler := batches.sampler, DistributedSampler):
        return batches
    whole: DistributedSampler[Any] = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    whole.set_epoch(max(epoch, sampler.epoch))
    return BatchSampler(whole, batches.batch_size, batches.drop_last)


def agreed(batches: Iterator[Any], sampler: Any, group: Group) -> Iterator[Any]:
    """Give every process the main process's batches of indices.

    They are sent all at once if the sampler has a length, and otherwise one by one, since it may be infinite.
    """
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
    """Return a loader that yields each example once, in a fixed order, whatever `loader` shuffles or drops.

    If `batch_size` is None, the loader's own batch size is used.
    """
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
        # An iterator can be read only once, so keep its batches in a list.
        sampler = list(sampler) if isinstance(sampler, Iterator) else sampler
        size = batch_size or getattr(sampler, "batch_size", None) or statistics.median_low(map(len, sampler))
        rebatched = BatchSampler(_known_order(sampler, loader.dataset), size, False)
    if batches is None:
        return changed(loader, sampler=rebatched, **settings)
    return changed(loader, batch_size=size, batch_sampler=rebatched, **settings)
