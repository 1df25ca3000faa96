"""What a loop iterates over, `acc.batches` or a prepared DataLoader, and its position in the epoch."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from kit.errors import KitError
from kit.pytorch.batching.columns import Columns
from kit.pytorch.batching.convert import collate, collate_table_rows, is_plain_collate
from kit.pytorch.batching.dispatcher import Dispatcher
from kit.pytorch.batching.images import Scaling
from kit.pytorch.batching.loaders import source_of_loader
from kit.pytorch.batching.rows import Batch, Layout
from kit.pytorch.batching.sources import IndexedSource, Loading, Source
from kit.pytorch.batching.streams import StreamSource, read_together
from kit.pytorch.launching.group import Group
from kit.pytorch.randomness import set_source_state, shared_state, source_state, together, undisturbed

_STATE_VERSION = 1


class Position:
    """The position in an epoch.

    A sampler's position cannot be saved, so the state of the random generators at the start of the epoch is
    saved instead. A resumed run draws the same order again from that state, and skips the batches that were
    already used.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.epoch = 0
        self.served = 0
        self._start: dict[str, Any] | None = None

    def open(
        self, sharers: Group, then: Callable[[Iterator[Batch]], Iterator[Batch]] = iter
    ) -> Iterator[Batch]:
        """Iterate over the remaining batches of the epoch.

        `then` wraps the iterator and may read ahead. It runs while the generators are in their state from the
        start of the epoch, so that reading ahead does not change the random numbers of a resumed run.
        """
        generators = self.source.generators
        with together():
            if not (self.served and self._start):
                self._start = source_state(generators)
                return then(self.source.open(self.epoch, self.served, sharers))
            with undisturbed(generators):
                set_source_state(generators, self._start)
                return then(self.source.open(self.epoch, self.served, sharers))

    def end_epoch(self) -> None:
        self.epoch, self.served = self.epoch + 1, 0

    def fits(self, state: dict[str, Any]) -> bool:
        """Return whether the state fits this source. A state from between epochs fits any source."""
        return not state["current_position"] or state["stated_batches"] == self.source.stated_length()

    def state_dict(self) -> dict[str, Any]:
        return {
            "stated_batches": self.source.stated_length(),
            "epoch": self.epoch,
            "current_position": self.served,
            "epoch_start": self._start if self.served else None,
            "generators": [generator.get_state() for generator in self.source.generators],
            "bookmark": self.source.bookmark(self.served),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.served, self._start = state["epoch"], state["current_position"], state["epoch_start"]
        set_source_state(self.source.generators, {"own": state["generators"]})
        self.source.return_to(self.served, state.get("bookmark"))


class Batches:
    """The batches of one epoch. Iterating again gives the next epoch, in a new order if it shuffles."""

    def __init__(self, dispatcher: Dispatcher, source: Source) -> None:
        self._dispatcher, self._source, self._position = dispatcher, source, Position(source)
        self._was_left = False  # Whether the last epoch has been begun but not ended.
        self._resumed: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Generator[Any, None, None]:
        if self._was_left:
            self._position.end_epoch()
        self._was_left, resumed, self._resumed = True, self._resumed, None
        if self._source.is_stream and not self._source.is_checkpointed:
            self._count_stream_epoch()
        group, layout = self._dispatcher.group, Layout()
        if self._dispatcher.collates_whole and not is_plain_collate(self._source.options()["collate_fn"]):
            batches: Iterator[Batch] = (
                layout.cut(whole.data, group) for whole in read_together(self._position.open(Group()))
            )
        else:
            batches = self._position.open(group)
        if self._source.reads_ahead:
            batches = self._dispatcher.prefetch(batches)
        return self._dispatcher.serve(self._counted(batches), self._source, resumed)

    def _count_stream_epoch(self) -> None:
        """A pass without gradients is an evaluation, which always gets the order of the first epoch."""
        position, epochs, stream = self._position, self._dispatcher.stream_epochs, self._source.dataset
        if not position.served:
            position.epoch = epochs.get(stream, 0) if torch.is_grad_enabled() else 0
        if torch.is_grad_enabled():
            epochs[stream] = position.epoch + 1

    def _begin_epoch(self, epoch: int) -> None:
        self._position.epoch, self._position.served = epoch, 0
        self._was_left, self._resumed = False, None

    def _counted(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        position, epoch = self._position, self._position.epoch
        for batch in batches:
            # If two loops run over the same batches, only the later one moves the position.
            if position.epoch == epoch:
                position.served += 1
            yield batch
        if position.epoch == epoch:
            position.end_epoch()
            self._was_left = False

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the most recent batch."""
        shared = (self._resumed or shared_state()) if self._position.served else None
        return {"version": _STATE_VERSION, **self._position.state_dict(), "shared": shared}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next loop continue from a saved position."""
        if state.get("version") != _STATE_VERSION or "current_position" not in state:
            raise KitError(
                f"This is not a state of batches of version {_STATE_VERSION}. Pass what their `state_dict()` "
                "returned, and update the kit if a newer one saved it."
            )
        if not self._position.fits(state):
            raise KitError(
                f"The position was saved in an epoch of {state['stated_batches']} batches, but this one has "
                f"{self._source.stated_length()}. Resume with the same data and batch size."
            )
        self._position.load_state_dict(state)
        self._was_left, self._resumed = False, state["shared"]
        if self._source.is_stream:
            self._dispatcher.stream_epochs[self._source.dataset] = self._position.epoch


class PreparedLoader(Batches):
    """A DataLoader whose batch size is global and whose batches arrive on the device."""

    def __init__(
        self, dispatcher: Dispatcher, loader: DataLoader[Any], scale_images: Scaling = False
    ) -> None:
        super().__init__(dispatcher, source_of_loader(loader))
        self.original, self._source.scales_images = loader, scale_images
        # A loader that saves its own position, such as torchdata's, keeps its own state format.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(loader, name):
                setattr(self, name, getattr(loader, name))

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.original, name)


def require_count(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


def source_of(
    data: Any, batch_size: int, shuffler: torch.Generator | None, drop_last: bool, loading: Loading
) -> Source:
    """Check the arguments, and return the source for arrays, a Dataset or a list of examples."""
    require_count("batch_size", batch_size)
    if loading.workers is not None and (type(loading.workers) is not int or loading.workers < 0):
        raise ValueError(f"workers must be a whole number of at least 0, not {loading.workers!r}.")
    has_own_collate = loading.collate_fn is not None
    is_table = type(data).__module__.startswith("datasets.")
    if not has_own_collate:
        loading = loading._replace(collate_fn=collate_table_rows if is_table else collate)
    if is_table and isinstance(data, Mapping):
        raise TypeError(
            f"The data is a dict of the splits {list(data)}. Pass one split, such as `data['train']`."
        )
    if isinstance(data, IterableDataset):
        if loading.workers:
            raise ValueError(
                "`workers` does not work with an IterableDataset, because each worker would read all of "
                "it. If the dataset divides itself among workers, pass a DataLoader with num_workers to "
                "`acc.prepare`."
            )
        loader = DataLoader(data, int(batch_size), collate_fn=loading.collate_fn, drop_last=drop_last)
        stream = StreamSource(loader, shuffler)
        stream.loading = loading  # `predict` needs this to build its own source for the same data.
        return stream
    if has_own_collate and (isinstance(data, Mapping | Columns) or type(data) is tuple):
        raise TypeError(
            "`collate_fn` combines single examples, but the data is a tuple or dict of arrays. Pass a "
            "Dataset or a list of examples, or remove `collate_fn`."
        )
    columns = None if has_own_collate else Columns.of(data)
    if columns is None and (
        isinstance(data, str) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__"))
    ):
        raise TypeError(
            f"Cannot make batches from a {type(data).__name__}. Pass an array, a tuple or dict of arrays, "
            "or a Dataset. To use a DataLoader, pass it to `acc.prepare` instead."
        )
    if not len(data if columns is None else columns):
        raise ValueError("The data has no rows. Pass at least one example.")
    source = IndexedSource(
        columns or data, int(batch_size), shuffler, drop_last, Loading() if columns else loading
    )
    if not len(source):
        raise ValueError(
            f"drop_last=True leaves nothing to iterate over, because the data has {len(source.dataset)} "
            f"examples and the batch size is {batch_size}. Use a smaller batch size, or drop_last=False."
        )
    return source
