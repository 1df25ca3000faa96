"""Sources of batches. A source loads only this process's share of each batch, and does not move it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from kit.pytorch.backend import Backend
from kit.pytorch.batching.ahead import load_ahead
from kit.pytorch.batching.columns import Columns
from kit.pytorch.batching.contents import OwnGenerators
from kit.pytorch.batching.convert import is_plain_collate
from kit.pytorch.batching.images import Scaling
from kit.pytorch.batching.rows import Batch, Rows, collate_and_count, recount
from kit.pytorch.launching.group import Group, current_group
from kit.pytorch.randomness import mixed_seed, seed_host

# For a smaller batch, handing it over from a thread takes longer than slicing and sending it directly.
_LEAST_BYTES_AHEAD = 1 << 20


class Loading(NamedTuple):
    """How a Dataset is loaded. If `workers` is None, it is loaded ahead where that is faster and the same."""

    workers: int | None = None
    collate_fn: Callable[[Any], Any] | None = None


class Source:
    """The base class of sources. An epoch's order comes from the host's generators and `generators`."""

    dataset: Any
    batch_size: int | None
    generators: list[torch.Generator]
    loading = Loading()
    scales_images: Scaling = False
    is_stream = False
    needs_no_move = False
    # Read ahead in a thread only if that runs no user code, which might draw random numbers.
    reads_ahead = False
    # If True, workers are seeded for each batch, so that a resumed run does not have to load skipped batches.
    is_checkpointed = False

    def __len__(self) -> int:
        raise NotImplementedError

    def open(self, epoch: int, skip: int, sharers: Group) -> Iterator[Batch]:
        """Iterate over an epoch's batches, leaving out the first `skip`.

        Each batch is divided among `sharers`, which is either the group of all processes or this process
        alone.
        """
        raise NotImplementedError

    def bookmark(self, served: int) -> Any:
        """Return what a later session needs, besides the number, to continue after `served` batches."""

    def return_to(self, served: int, bookmark: Any) -> None:
        """Make `open` use a saved bookmark when it skips `served` batches."""

    @property
    def described(self) -> Any:
        """The data, as a checkpoint compares it."""
        return self.dataset.columns if isinstance(self.dataset, Columns) else self.dataset

    def options(self) -> dict[str, Any]:
        """Return what else decides the batches, apart from their size."""
        raise NotImplementedError

    def stated_length(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None


class IndexedSource(Source):
    """Batches from in-memory arrays or from a map-style Dataset, in an order that the kit chooses."""

    batch_size: int

    def __init__(
        self, data: Any, batch_size: int, shuffler: torch.Generator | None, drop_last: bool, loading: Loading
    ) -> None:
        self.loading = loading
        # Counting a batch's rows involves all processes, which a second thread must not do.
        is_counted = current_group().size > 1 and not is_plain_collate(loading.collate_fn)
        self.reads_ahead = bool(loading.workers) and not is_counted
        self.dataset, self.batch_size, self._drop_last = data, batch_size, drop_last
        self.generators = [] if shuffler is None else [shuffler]

    def options(self) -> dict[str, Any]:
        order = {"shuffle": bool(self.generators), "drop_last": self._drop_last}
        return {**order, "collate_fn": self.loading.collate_fn, "scale_images": self.scales_images}

    def settle(self, backend: Backend) -> None:
        if isinstance(columns := self.dataset, Columns):
            self.scales_images = columns.has_images and self.scales_images
            self.needs_no_move = backend.kind == "cpu" and columns.all_on_cpu()
            batch_bytes = columns.nbytes // len(columns) * self.batch_size
            is_slow = batch_bytes >= _LEAST_BYTES_AHEAD or backend.cores > 1
            self.reads_ahead = columns.all_on_cpu() and is_slow

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + 1 if rest and not self._drop_last else whole

    def open(self, epoch: int, skip: int, sharers: Group) -> Iterator[Batch]:
        count = len(self.dataset)
        indices = (
            torch.randperm(count, generator=self.generators[0]) if self.generators else torch.arange(count)
        )
        chunks = indices.split(self.batch_size)[skip : len(self)]
        whole, rest = divmod(count, self.batch_size)
        rows = [*[Rows.of(self.batch_size, sharers)] * whole, Rows.of(rest, sharers)][skip : len(self)]
        mine: Sequence[torch.Tensor] = chunks
        if sharers.size > 1:
            mine = [chunk[each.share] for chunk, each in zip(chunks, rows, strict=True)]
        if isinstance(self.dataset, Columns):
            return map(Batch, map(self.dataset.take, mine), rows)
        loaded = self._load(list(enumerate(mine, skip)), sharers)
        return recounted(map(Batch, loaded, rows), self.loading.collate_fn, sharers)

    def _load(self, numbered: list[tuple[int, torch.Tensor]], sharers: Group) -> Iterable[Any]:
        dataset, workers = self.dataset, self.loading.workers
        collate = counting(self.loading.collate_fn, sharers)
        if workers == 0:
            return DataLoader(
                dataset, batch_sampler=(each.tolist() for _, each in numbered), collate_fn=collate
            )
        seed = int(torch.empty((), dtype=torch.int64).random_())

        def request(at: int) -> tuple[int, list[int]]:
            return mixed_seed(seed, sharers.rank, numbered[at][0]), numbered[at][1].tolist()

        if workers is None:
            return load_ahead(
                lambda indices: collate(_examples(dataset, indices)),
                request,
                len(numbered),
                (dataset, collate),
            )
        requests: Iterator[Any] = map(request, range(len(numbered)))
        seeding: Any = Seeding(dataset)
        return DataLoader(seeding, batch_sampler=requests, collate_fn=collate, num_workers=workers)


def _examples(dataset: Any, indices: list[Any]) -> Any:
    load_all = getattr(dataset, "__getitems__", None)
    return load_all(indices) if load_all else [dataset[index] for index in indices]


def counting(collate_fn: Any, sharers: Group) -> Any:
    """Return the collate function for a DataLoader whose batches then go through `recounted`."""
    return (
        collate_fn
        if is_plain_collate(collate_fn)
        else partial(collate_and_count, collate_fn, sharers.size > 1)
    )


def recounted(batches: Iterator[Batch], collate_fn: Any, sharers: Group) -> Iterator[Batch]:
    return batches if is_plain_collate(collate_fn) else (recount(batch, sharers) for batch in batches)


class Seeding:
    """Wraps a dataset so that a worker seeds itself with a seed that arrives with each batch of indices."""

    def __init__(self, dataset: Any) -> None:
        vars(self).update(_dataset=dataset, _generators=OwnGenerators(dataset))

    def __getitems__(self, request: tuple[int, list[Any]]) -> Any:
        seed, indices = request
        seed_host(seed)
        self._generators.seed(seed)
        return _examples(self._dataset, indices)

    # A `worker_init_fn` sees this wrapper as its dataset, so forward everything else to the real one.
    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "_dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)
