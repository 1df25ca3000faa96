"""`acc.batches`: one epoch of arrays or a Dataset, shuffled, split and on the device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from kit.pytorch.batching.columns import Columns, require_batch_size, scale_image
from kit.pytorch.batching.feed import Feed
from kit.pytorch.batching.loader import PreparedLoader
from kit.pytorch.nested import map_tensors


def as_source(data: Any) -> Any:
    """Columns for arrays; a Dataset as it is."""
    source = Columns(data) if Columns.can_hold(data) else data
    if isinstance(source, IterableDataset):
        return source
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__") and not isinstance(source, str)
    if not indexable and not isinstance(source, Columns):
        raise TypeError(
            f"Cannot make batches from a {type(data).__name__}. Pass an array, a tuple or dict of arrays, "
            "or a Dataset. A DataLoader goes to `acc.prepare`."
        )
    if not len(source):
        raise ValueError("The data has no rows.")
    return source


class Batches:
    """Iterating again gives another epoch, in a new order if it shuffles."""

    def __init__(
        self, feed: Feed, data: Any, batch_size: int, shuffle: bool, drop_last: bool, scale_images: bool
    ) -> None:
        require_batch_size(batch_size)
        self._feed, self._source = feed, as_source(data)
        self._batch_size, self._shuffle, self._drop_last = int(batch_size), shuffle, drop_last
        self._scale = scale_images and getattr(self._source, "has_images", True)
        self._is_stream = isinstance(self._source, IterableDataset)
        if self._is_stream and shuffle:
            raise ValueError("An IterableDataset cannot be shuffled from outside. Shuffle inside it.")
        if not self._is_stream and not len(self):
            raise ValueError(
                f"drop_last=True leaves nothing of {len(self._source)} rows at batch size {batch_size}. "
                "Use a smaller batch size."
            )
        self._resident = isinstance(self._source, Columns) and self._source.move_if_room(feed.backend)

    def __len__(self) -> int:
        whole, rest = divmod(len(self._source), self._batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self._is_stream:
            loader = DataLoader(self._source, self._batch_size, drop_last=self._drop_last)
            batches = iter(PreparedLoader(self._feed, loader))
        else:
            batches = self._indexed()
        return (map_tensors(scale_image, batch) for batch in batches) if self._scale else batches

    def _indexed(self) -> Iterator[Any]:
        feed, rows = self._feed, len(self._source)
        order = (
            torch.randperm(rows, generator=feed.randomness.shuffler) if self._shuffle else torch.arange(rows)
        )
        if self._resident:
            order = order.to(feed.backend.device)
        chunks = order.split(self._batch_size)[: len(self)]
        sizes = [chunk.shape[0] for chunk in chunks]
        if feed.group.size > 1:
            chunks = tuple(chunk[feed.my_rows(len(chunk))] for chunk in chunks)
        batches: Any
        if isinstance(self._source, Columns):
            batches = map(self._source.take, chunks)
            already_there = feed.backend.kind == "cpu" and self._source.all_on_cpu()
        else:
            batches = DataLoader(self._source, batch_sampler=map(torch.Tensor.tolist, chunks))
            already_there = feed.backend.kind == "cpu"
        with feed.randomness.apart():
            yield from feed.serve(
                zip(sizes, batches if already_there else map(feed.place, batches), strict=True)
            )
