"""Adapt a DataLoader, `acc.batches` or a user's own iterator, so that it is read like the kit's iterators."""

from __future__ import annotations

import collections.abc
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader, default_collate

from kit.errors import KitError
from kit.pytorch.batching.batches import Batches, Position, PreparedLoader
from kit.pytorch.batching.images import scaled
from kit.pytorch.batching.loaders import LoaderSource, source_of_loader
from kit.pytorch.batching.order import changed, samplers_of
from kit.pytorch.batching.rows import Batch, Layout, Rows
from kit.pytorch.batching.sources import Source
from kit.pytorch.launching.group import Group
from kit.pytorch.randomness import together
from kit.trainer._checks import by_name
from kit.trainer.dataset.convert import Collated
from kit.trainer.dataset.iterator import Iterator
from kit.trainer.iterators.serial import SerialIterator


def as_iterators(given: Any, *, repeat: bool) -> dict[str, Any]:
    """Return the iterators by name, with each DataLoader or `acc.batches` wrapped in a `LoaderIterator`."""
    return {
        name: LoaderIterator(source, repeat) if isinstance(source, Batches | DataLoader) else source
        for name, source in by_name(given, "iterator").items()
    }


def follow_main_process(iterators: Mapping[str, Any], group: Group) -> None:
    # A LoaderIterator does not need this, because its source agrees on the order in every epoch.
    for iterator in iterators.values():
        if isinstance(iterator, SerialIterator):
            iterator._follow_main_process(group)


def finalize_all(iterators: Mapping[str, Any]) -> None:
    for iterator in iterators.values():
        if hasattr(iterator, "finalize"):
            iterator.finalize()


class CustomIterator:
    """An iterator with the user's own `__next__` or `next`. Every process has to load the whole batch."""

    def __init__(self, iterator: Any, layout: Layout) -> None:
        self._iterator, self._layout = iterator, layout

    def _next_share(self, group: Group, convert: Callable[[Any], Any]) -> Batch:
        with together():
            batch = self._iterator.next() if hasattr(self._iterator, "next") else next(self._iterator)
        if not isinstance(batch, list) or isinstance(batch, Collated):
            return self._layout.cut(convert(batch), group)
        rows = Rows.of(len(batch), group)
        return Batch(convert(batch if group.size == 1 else batch[rows.share]), rows)


class _Examples(list[Any]):
    """A list of examples that a `collate_fn` returned uncollated, for the converter to collate."""


class _NotingExamples:
    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.__wrapped__ = collate_fn

    def __call__(self, examples: Any) -> Any:
        batch = self.__wrapped__(examples)
        is_untouched = type(batch) in (list, tuple) and set(map(id, batch)) <= set(map(id, examples))
        return _Examples(batch) if is_untouched and type(examples) is list else batch


def _marked(batch: Batch) -> Any:
    """Return the batch's data, as `Collated` if a converter could mistake its fields for examples."""
    data = batch.data
    if type(data) not in (list, tuple):
        return data
    are_examples = type(data) is list and len(data) == batch.rows.held and all(type(p) is tuple for p in data)
    return data if are_examples else Collated(data)


def _source_of(given: Batches | DataLoader[Any]) -> Source:
    if isinstance(given, Batches) and not isinstance(given, PreparedLoader):
        return given._source
    loader = given.original if isinstance(given, PreparedLoader) else given
    # Persistent workers are seeded only once, and a snapshot cannot save their generators (`_worker_loop`):
    # https://github.com/pytorch/pytorch/blob/v2.9.0/torch/utils/data/_utils/worker.py
    settings: dict[str, Any] = {"persistent_workers": False} if loader.persistent_workers else {}
    if loader.batch_sampler is not None and loader.collate_fn is not default_collate:
        settings["collate_fn"] = _NotingExamples(loader.collate_fn)
    source = source_of_loader(changed(loader, **settings) if settings else loader)
    source.scales_images = isinstance(given, PreparedLoader) and given._source.scales_images
    return source


class LoaderIterator(Iterator):
    """Yields the same batches as a plain loop over the loader, for one epoch after another."""

    def __init__(self, loader: Batches | DataLoader[Any], repeat: bool) -> None:
        self.source = source = _source_of(loader)
        self.loader, self.repeat = getattr(source, "loader", loader), repeat
        self.dataset, self.batch_size = source.dataset, source.batch_size
        self._position = Position(source)
        self._length = source.stated_length()
        # A stream's stated length may be wrong, so its end is found by reading one batch ahead.
        self._is_stream = source.is_stream or self._length is None
        if repeat and self._length == 0:
            raise ValueError(
                "The DataLoader has no batches. Check that its dataset is not empty. With drop_last=True, "
                "the batch size must not exceed the size of the dataset."
            )
        self._loads_shares = True
        self._ahead: Batch | None = None
        self.reset()

    def reset(self) -> None:
        self._position.epoch = self._position.served = 0
        self.is_new_epoch = False
        self.previous_epoch_detail: float | None = None
        self._batches: collections.abc.Iterator[Batch] | None = None

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def current_position(self) -> int:
        """The number of batches read in this epoch."""
        return self._position.served

    @property
    def epoch_detail(self) -> float:
        epoch, served = self._position.epoch, self._position.served
        return epoch + served / max(self._length, served + 1) if self._length else float(epoch)

    def _open(self, group: Group) -> collections.abc.Iterator[Batch]:
        for sampler in samplers_of(self.loader) if isinstance(self.loader, DataLoader) else ():
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(self.epoch)
        self._group_size = group.size
        return self._position.open(group, self._read_ahead if self._is_stream else iter)

    def _read_ahead(self, batches: collections.abc.Iterator[Batch]) -> collections.abc.Iterator[Batch]:
        self._ahead = next(batches, None)
        return batches

    def __next__(self) -> Any:
        """Return the whole next batch, instead of this process's part of it.

        After this call the iterator always yields whole batches, because each switch reopens the loader.
        """
        self._loads_shares = False
        data = self._next_share(Group(), lambda whole: whole).data
        return scaled(data, self.source.scales_images) if self.source.scales_images else data

    def _next_share(self, group: Group, convert: Callable[[Any], Any]) -> Batch:
        position = self._position
        if position.epoch and not self.repeat:
            raise StopIteration
        if self._batches is None or self._group_size != group.size:
            self._batches = self._open(group)
        batch = self._ahead if self._is_stream else next(self._batches, None)
        if batch is None:
            if self.repeat:
                raise KitError(
                    f"The DataLoader ended after {position.served} batches of epoch {self.epoch + 1}. Its "
                    "dataset must start from the beginning each time it is iterated, so create any "
                    "generator inside `__iter__`."
                )
            raise StopIteration
        self.previous_epoch_detail = self.epoch_detail
        position.served += 1
        if self._is_stream:
            self._read_ahead(self._batches)
        self.is_new_epoch = self._ahead is None if self._is_stream else position.served == self._length
        if self.is_new_epoch:
            # Exhaust the loader, so that it stops its workers and its sampler draws the same random numbers
            # as in a plain loop.
            next(self._batches, None)
            if isinstance(self.source, LoaderSource):
                self.source.keeps_share = False
            self._length = position.served if self._is_stream else self.source.stated_length()
            position.end_epoch()
            self._batches = None
        return Batch(convert(_marked(batch)), batch.rows)

    def finalize(self) -> None:
        """Stop the workers. If the iterator is used again, it continues from the same position."""
        self._batches = None

    def state_dict(self) -> dict[str, Any]:
        return {
            **self._position.state_dict(),
            "batches": self._length,
            "is_new_epoch": self.is_new_epoch,
            "previous_epoch_detail": self.previous_epoch_detail,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if isinstance(self.source, LoaderSource) and state.get("current_position"):
            self.source.keeps_share = state.get("stated_batches") == len(self.source.loader)
        mine = self.source.stated_length()
        if "stated_batches" not in state or not self._position.fits(state):
            raise KitError(
                f"The snapshot was made with {state.get('stated_batches', 'no')} DataLoader batches per "
                f"epoch, but this loader has {mine}. Resume with the same data and batch size, or choose "
                "another `out` folder."
            )
        self._position.load_state_dict(state)
        self.is_new_epoch, self.previous_epoch_detail = state["is_new_epoch"], state["previous_epoch_detail"]
        self._length, self._batches = state["batches"] if self._is_stream else mine, None
