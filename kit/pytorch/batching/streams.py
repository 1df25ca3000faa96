"""The source for a DataLoader whose order is not known in advance, such as one over an IterableDataset."""

from __future__ import annotations

import math
import pickle
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from kit.display.frontend import print_line
from kit.errors import KitError
from kit.pytorch.batching import hugging_face, order, reading
from kit.pytorch.batching.contents import OwnGenerators
from kit.pytorch.batching.packing import checksum, pack
from kit.pytorch.batching.reading import Place, Read
from kit.pytorch.batching.rows import Batch, Layout, Rows
from kit.pytorch.batching.sources import Source, counting, recounted
from kit.pytorch.launching.group import Group, current_group
from kit.pytorch.randomness import (
    mixed_seed,
    seed_host,
    set_source_state,
    source_state,
    together,
    undisturbed,
)

_LEAST_ROWS_SHUFFLED, _LEAST_BATCHES_SHUFFLED = 1024, 8


class Bookmark(NamedTuple):
    """The place after a batch. In a round, every process reads one item, and those give several batches."""

    epoch: int
    workers: int
    places: list[dict[int, Place]]  # For each process and its workers, the place before the round.
    used: int = 0  # The number of batches that were served after that place.
    is_apart: bool = False  # Whether the processes read different streams.
    version: str = ""  # That of Hugging Face's datasets, on which a stream's order and its state depend.


def _collate_all(collate: Callable[[Any], Any], examples: list[Any]) -> Batch:
    return Batch(collate(examples), Rows.of(len(examples), Group()))


class StreamSource(Source):
    """Processes that read the same stream divide each batch. Otherwise they take turns to supply one."""

    def __init__(self, loader: DataLoader[Any], shuffler: torch.Generator | None = None) -> None:
        self.loader, self.dataset, self.batch_size = loader, loader.dataset, loader.batch_size
        self.generators = order.generators_of(loader) if shuffler is None else [shuffler]
        self.is_stream, self._shuffles = isinstance(loader.dataset, IterableDataset), shuffler is not None
        self._reads_examples = bool(loader.batch_size) and order.iterates_plainly(loader)
        self._layout = Layout()
        self._with_workers: DataLoader[Any] | None = None
        self._bookmarks: dict[int, Bookmark] = {}  # By the number of batches served.

    def __len__(self) -> int:
        return len(self.loader)

    def options(self) -> dict[str, Any]:
        shuffling = {"shuffle": True} if self._shuffles else {}
        return {**order.loader_options(self.loader), **shuffling, "scale_images": self.scales_images}

    def bookmark(self, served: int) -> dict[str, Any] | None:
        if (found := self._bookmarks.get(served)) is None:
            return None
        places = [{worker: place.plain() for worker, place in each.items()} for each in found.places]
        return {**found._asdict(), "places": places}

    def return_to(self, served: int, bookmark: dict[str, Any] | None) -> None:
        self._bookmarks = {}
        if bookmark:
            places = [{at: Place.of(place) for at, place in each.items()} for each in bookmark["places"]]
            self._bookmarks[served] = Bookmark(**{**bookmark, "places": places})

    def starts_over(self, served: int) -> bool:
        """Return whether the bookmark is from before the stream's own state could be told from a constant."""
        places = self._bookmarks[served].places if served in self._bookmarks else []
        return bool(places) and all(p.items < 2 and not p.state for p in places[0].values())

    def open(self, epoch: int, skip: int, sharers: Group) -> Iterator[Batch]:
        group = current_group()
        if group.size > 1:
            set_source_state(self.generators, group.broadcast(source_state(self.generators)))
            if self.is_stream:
                OwnGenerators(self.dataset).follow_main_process(group)
        start = self._start(epoch, skip, group)
        self._bookmarks = {skip: start}
        seed = int(torch.randint(2**62, (), generator=self.generators[0])) if self._shuffles else None
        # A single process collates as a plain loop does: in its workers, and also the batches that it skips.
        collates_later = self._reads_examples and (group.size > 1 or self._shuffles)
        loader = self._loader(start, collates_later, self.is_checkpointed or skip > 0)
        reads = reading.read_from(loader, start.places[group.rank], seed)
        rounds = _rounds(reads, start, self._reads_examples, collates_later and start.workers > 0)
        items = order.skipped(
            self._items(rounds, start, skip - start.used, seed, self._bookmarks), start.used
        )
        if collates_later:
            numbered = enumerate(items, (epoch << 32) + skip + 1)
            items = (self._collate(examples, number, sharers) for number, examples in numbered)
        if self._reads_examples:
            batches = recounted(items, self.loader.collate_fn, sharers)
        else:
            batches = (self._cut(item, sharers) for item in items)
        return batches if group.size == 1 else read_together(batches)

    def _start(self, epoch: int, skip: int, group: Group) -> Bookmark:
        version = hugging_face.version_of(self.dataset)
        if not skip or (start := self._bookmarks.get(skip)) is None:
            # A position without a bookmark is from a version that never called `set_epoch`.
            epoch = 0 if skip else epoch
            return Bookmark(epoch, self.loader.num_workers, [{}] * group.size, skip, version=version)
        if start.version != version:
            raise KitError(
                f"The checkpoint is from the middle of an epoch that datasets {start.version} was reading. "
                f"Version {version} may read the rows in another order, so finish that epoch after "
                f"`pip install datasets=={start.version}`."
            )
        if start.is_apart and len(start.places) != group.size:
            raise KitError(
                f"The checkpoint is from the middle of an epoch in which {len(start.places)} processes each "
                f"read their own part of the stream, so {group.size} cannot continue it. Finish that epoch "
                f"with {len(start.places)} processes."
            )
        if start.places[0] and not group.rank and (reason := hugging_face.why_state_loses_rows(self.dataset)):
            print_line(f"Reading {skip:,} batches again, because {reason}")
        return start if start.is_apart else start._replace(places=start.places[:1] * group.size)

    def _loader(self, start: Bookmark, collates_later: bool, is_saved: bool) -> DataLoader[Any]:
        loader = self.loader
        stream = (
            hugging_face.unshared(self.dataset)
            if is_saved and order.iterates_plainly(loader)
            else self.dataset
        )
        if self.is_stream:
            reading.set_epoch(stream, self.dataset, start.epoch)
        # Persistent workers keep their generators and their copy of the stream from one epoch to the next.
        persists = loader.persistent_workers and not (
            is_saved or hasattr(stream, "set_epoch") or reading.saves_its_place(loader)
        )
        if not order.iterates_plainly(loader):
            return (
                loader
                if persists == loader.persistent_workers
                else order.changed(loader, persistent_workers=False)
            )
        if persists and self._with_workers is not None:
            return self._with_workers
        settings: dict[str, Any] = {"dataset": stream, "persistent_workers": persists}
        if start.workers != loader.num_workers:  # The order depends on it, so the epoch ends as it began.
            settings.update(num_workers=start.workers, prefetch_factor=loader.prefetch_factor or 2, timeout=0)
        if collates_later:
            # Unless the examples are packed, a worker opens a file for each of their tensors.
            settings.update(collate_fn=pack if start.workers else list, pin_memory=False)
        elif self._reads_examples:
            settings["collate_fn"] = partial(_collate_all, counting(loader.collate_fn, Group()))
        if self._shuffles and (size := self.batch_size):
            rows = size * max(math.ceil(_LEAST_ROWS_SHUFFLED / size), _LEAST_BATCHES_SHUFFLED)
            sampler = BatchSampler(loader.sampler, rows, False)
            settings.update(batch_size=rows, batch_sampler=sampler, drop_last=False)
        loader = order.changed(loader, **settings)
        self._with_workers = loader if persists else None
        return loader

    def _items(
        self,
        rounds: Iterator[tuple[list[Any], Bookmark]],
        before: Bookmark,
        served: int,
        seed: int | None,
        bookmarks: dict[int, Bookmark],
    ) -> Iterator[Any]:
        """Yield the global batches. Keep the last two bookmarks, because the Trainer reads one ahead."""
        for items, after in rounds:
            if seed is not None:
                items = self._shuffled([each for item in items for each in item], mixed_seed(seed, served))
            for used, item in enumerate(items, 1):
                bookmarks.pop(served - 1, None)
                served += 1
                is_last = used == len(items)
                bookmarks[served] = after if is_last else before._replace(used=used, is_apart=after.is_apart)
                yield item
            before = after

    def _shuffled(self, examples: list[Any], seed: int) -> list[list[Any]]:
        random.Random(seed).shuffle(examples)
        return list(BatchSampler(examples, self.batch_size or 1, self.loader.drop_last))

    def _collate(self, examples: list[Any], number: int, sharers: Group) -> Batch:
        rows, collate = Rows.of(len(examples), sharers), counting(self.loader.collate_fn, sharers)
        if sharers.size == 1:
            return Batch(collate(examples), rows)
        # Each process collates other examples and may draw other random numbers. That must not affect the
        # generators that shuffle the stream, which have to agree across processes.
        with undisturbed():
            seed_host(mixed_seed(torch.initial_seed(), number, sharers.rank))
            return Batch(collate(examples[rows.share]), rows)

    def _cut(self, batch: Any, sharers: Group) -> Batch:
        # The batch is still a list of examples.
        if type(batch) is list and all(type(example) is tuple for example in batch):
            rows = Rows.of(len(batch), sharers)
            return Batch(batch[rows.share], rows)
        return self._layout.cut(batch, sharers)


def _rounds(
    reads: Iterator[Read], start: Bookmark, are_examples: bool, are_packed: bool
) -> Iterator[tuple[list[Any], Bookmark]]:
    """Yield what the processes have read, once if they all read the same, and the bookmark after it."""
    group, mark = current_group(), start._replace(used=0)
    totals = [0] * group.size
    while True:
        items, place = [], mark.places[group.rank]
        if read := next(reads, None):
            items = [pickle.loads(read.data) if are_packed else read.data]
            place = place | {read.worker: read.place}
        if group.size == 1:
            mark = mark._replace(places=[place])
        else:
            own = [checksum(each) for item in items for each in (item if are_examples else [item])]
            places, sums = zip(*group.gather_objects((place, own)), strict=True)
            mark = mark._replace(places=list(places), is_apart=mark.is_apart or any(s != own for s in sums))
            totals = [total + sum(each) for total, each in zip(totals, sums, strict=True)]
            if mark.is_apart:
                items = [item for each in group.gather_objects(pack(items)) for item in pickle.loads(each)]
        if not items:
            break
        yield items, mark
    if mark.is_apart and totals[0] and len(set(totals)) == 1:
        raise KitError(
            "Every process has read the same rows of the stream in another order, so this epoch trained on "
            f"each row {group.size} times. Shuffle the stream with the same seed in every process."
        )


def read_together(batches: Iterator[Batch]) -> Iterator[Batch]:
    while True:
        with together():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch
