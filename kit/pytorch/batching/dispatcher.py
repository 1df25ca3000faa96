"""Deliver batches on the device."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from kit import rehearsal
from kit._lines import warn
from kit.pytorch.backend import Backend
from kit.pytorch.batching.convert import is_image
from kit.pytorch.batching.gathering import Gatherer
from kit.pytorch.batching.images import Scaling, scaled
from kit.pytorch.batching.rows import Batch, Rows
from kit.pytorch.batching.sources import Source
from kit.pytorch.nested import from_numpy, map_leaves, tensors_in
from kit.pytorch.randomness import Randomness

# A profile adds a function here, which is told how many seconds a loop waited for each batch.
wait_listeners: list[Callable[[float], None]] = []


def report_wait(since: float) -> None:
    for listener in wait_listeners:
        listener(time.perf_counter() - since)


class Prefetched(Batch):
    """A batch that is on the device already."""

    on_device: Any


class Dispatcher:
    def __init__(self, backend: Backend, gatherer: Gatherer, randomness: Randomness) -> None:
        self._backend, self._gatherer, self._randomness = backend, gatherer, randomness
        self.group = gatherer.group
        self._images_were_scaled: set[bool] = set()
        self.collates_whole = False
        # Each stream's next epoch. A loop that calls `acc.batches` in every epoch must get a new order too.
        self.stream_epochs = WeakIdKeyDictionary()

    @contextmanager
    def collating_whole(self) -> Iterator[None]:
        """Let a collate function see the global batch, so that it pads every process's share alike."""
        self.collates_whole = self.group.size > 1
        try:
            yield
        finally:
            self.collates_whole = False

    def _place_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf := from_numpy(leaf), torch.Tensor):
            return self._backend.place(leaf)
        # A packed sequence or a graph knows which of its tensors belong on the device.
        moves_itself = callable(getattr(type(leaf), "to", None)) and not isinstance(leaf, nn.Module)
        return leaf.to(self._backend.device) if moves_itself else leaf

    def place(self, data: Any) -> Any:
        return map_leaves(self._place_leaf, data)

    def prefetch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield the batches, while a thread loads the next one and starts copying it to the device."""

        def fetch() -> Batch | None:
            batch = next(batches, None)
            if batch is None or not self._backend.places_from_threads:
                return batch
            sent = Prefetched(map_leaves(from_numpy, batch.data), batch.rows)
            sent.on_device = self.place(sent.data)
            return sent

        with ThreadPoolExecutor(1, "kit-input") as thread:
            coming = thread.submit(fetch)
            while (batch := coming.result()) is not None:
                coming = thread.submit(fetch)
                yield batch

    def deliver(self, batch: Batch, scale_images: Scaling = False, move: bool = True) -> Any:
        """Return the batch's data on the device, and make it the current batch."""
        rehearsal.count_batch()
        if isinstance(batch, Prefetched):
            data = batch.on_device
        else:
            data = self.place(batch.data) if move or scale_images else batch.data
        if scale_images:
            data = scaled(data, scale_images)
        self._gatherer.begin_batch(batch.rows, data)
        return data

    def note_images(self, data: Any, scale_images: Scaling) -> None:
        """Warn if images are served both scaled and unscaled, because a model silently fails on one form."""
        if bool(scale_images) in self._images_were_scaled or not any(
            map(is_image, tensors_in(map_leaves(from_numpy, data)))
        ):
            return
        self._images_were_scaled.add(bool(scale_images))
        if len(self._images_were_scaled) == 2:
            warn(
                "This Accelerator has served uint8 images both as they are and as floats from 0 to 1. Arrays "
                "and Datasets are scaled; DataLoaders and iterators are not. If one model gets both, pass "
                "`scale_images=False` with the first, or use `acc.prepare(loader, scale_images=True)`.",
            )

    def serve(self, batches: Iterator[Batch], source: Source, resumed: Any) -> Generator[Any, None, None]:
        """Yield one epoch of batches to the user's loop."""
        scale, move = source.scales_images, not source.needs_no_move
        served: list[Rows] = []
        # Pending operations, such as a new running total, would make XLA compile the first step again.
        self._backend.sync()
        self._gatherer.begin_epoch()
        asked = time.perf_counter()
        with self._randomness.apart(resumed):
            for batch in rehearsal.shorten_batches(batches):
                if wait_listeners:
                    report_wait(asked)
                if not served:
                    self.note_images(batch.data, scale)
                if self.group.size > 1 or not served:
                    served.append(batch.rows)
                yield self.deliver(batch, scale, move)
                # Without this, a loop that takes no step would build one XLA graph over all its batches.
                self._backend.sync_if_traced()
                asked = time.perf_counter()
        self._gatherer.end_epoch(served)
