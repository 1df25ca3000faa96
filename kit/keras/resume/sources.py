"""Read each kind of training data from any position, in an order that depends only on that position."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from kit.checkpoints.identity import Data
from kit.checkpoints.record import Progress
from kit.display.frontend import print_line
from kit.keras import private
from kit.keras.arrays import ArrayAdapter, split_validation
from kit.keras.resume import tf_data

QUIET_SKIP_SECONDS = 60


@dataclass
class Position:
    """A position in training. With `steps_per_epoch`, one pass over the data can span several epochs."""

    seed: int
    epoch: int = 0
    step: int = 0  # The number of steps done in this epoch.
    iteration: int = 0
    passes: int = 0
    offset: int = 0  # The number of batches read in this pass.

    @property
    def progress(self) -> Progress:
        return Progress(self.iteration, self.epoch + (0.5 if self.step else 0))

    def advance(self, steps: int) -> None:
        self.step += steps
        self.iteration += steps
        self.offset += steps

    def end_pass(self) -> None:
        self.passes, self.offset = self.passes + 1, 0


class Source:
    """A source of training batches. `Model.fit` gets its `x` and `options` instead of the user's."""

    def __init__(self, x: Any, options: dict[str, Any], settings: dict[str, Any]) -> None:
        self.x, self.options, self.settings = x, options, settings

    def open(self, loader: Any, at: Position, count: int | None) -> Iterator[Any]:
        """Return an iterator over the next `count` batches. `loader` is the EpochIterator over `x`."""
        raise NotImplementedError

    def end_epoch(self, at: Position) -> None:
        pass

    def bookmark(self, at: Position) -> Any:
        """Return what lets a later session go straight to `at`, or None."""

    def return_to(self, bookmark: Any) -> None:
        """Make the first `open` use a saved bookmark."""


def batches_per_item(loader: Any) -> int:
    """Return the number of batches in each item of the iterator that the train function reads."""
    return int(loader.steps_per_execution) if private.stacks_batches() else 1


def source_for(x: Any, y: Any, options: dict[str, Any]) -> Source:
    settings = {
        "shuffle": options.get("shuffle", True),
        "steps_per_epoch": options.get("steps_per_epoch"),
        "class_weight": options.get("class_weight"),
        "validation_split": options.get("validation_split") or 0.0,
        "validation_data": Data(options.get("validation_data")),
        "x": Data(x),
    }
    if private.are_arrays((x, y, options.get("sample_weight"))):
        return _ArraySource(x, y, options, settings)
    settings["batch_size"] = getattr(x, "batch_size", None)
    kind = _PyDatasetSource if isinstance(x, keras.utils.PyDataset) else _StreamSource
    return kind(x, {**options, "y": y}, settings)


class _ArraySource(Source):
    def __init__(self, x: Any, y: Any, options: dict[str, Any], settings: dict[str, Any]) -> None:
        settings = {**settings, "y": Data(y), "sample_weight": Data(options.get("sample_weight"))}
        x, y, options = split_validation(x, y, options)
        sizes = options.get("batch_size"), options.get("steps_per_epoch")
        arrays, batch_size = private.packed_arrays(
            x, y, options.get("sample_weight"), *sizes, class_weight=options.get("class_weight")
        )
        adapter = ArrayAdapter(arrays, batch_size, settings["shuffle"])
        options = {**options, "sample_weight": None, "class_weight": None}
        super().__init__(adapter, options, {**settings, "batch_size": int(batch_size)})

    def open(self, loader: Any, at: Position, count: int | None) -> Iterator[Any]:
        self.x.set_order(at.seed, at.passes, at.offset)
        return iter(private.batches_of(loader))


class _PyDatasetSource(Source):
    def __init__(self, dataset: Any, options: dict[str, Any], settings: dict[str, Any]) -> None:
        if dataset.num_batches is None and not options.get("steps_per_epoch"):
            raise ValueError(
                "This PyDataset is infinite, so an epoch would never end. Pass steps_per_epoch to fit."
            )
        super().__init__(_Reordered(dataset), {**options, "shuffle": False}, settings)
        self._dataset, self._is_new = dataset, True

    def open(self, loader: Any, at: Position, count: int | None) -> Iterator[Any]:
        if self._is_new:
            # The dataset's hooks may shuffle it, so repeat all earlier calls. Keras also calls `on_epoch_end`
            # once before the first epoch (`EpochIterator.reset`):
            # https://github.com/keras-team/keras/blob/v3.13.2/keras/src/trainers/epoch_iterator.py
            self._call("on_epoch_end", at.seed, -1)
            for epoch in range(at.epoch):
                self._call("on_epoch_begin", at.seed, epoch)
                self._call("on_epoch_end", at.seed, epoch)
            self._is_new = False
        self._call("on_epoch_begin", at.seed, at.epoch)
        length, order = self._dataset.num_batches, range(at.offset + (count or 0))
        if length and self.settings["shuffle"]:
            shuffled = np.random.default_rng([at.seed, at.passes]).permutation(length)
            self.x.order = shuffled[at.offset : len(order)]
        else:
            self.x.order = order[at.offset :]
        self.x.seed = (at.seed, at.passes)
        if self.x.workers > 1 or (self.x.workers and self.x.use_multiprocessing):
            private.drop_loaded_batches(loader)  # They were loaded while Keras built the model.
        loader.data_adapter.on_epoch_begin()
        return iter(private.batches_of(loader))

    def end_epoch(self, at: Position) -> None:
        self._call("on_epoch_end", at.seed, at.epoch - 1)

    def _call(self, hook: str, seed: int, epoch: int) -> None:
        with _seeded(hook, seed, epoch):
            getattr(self._dataset, hook)()


class _Reordered(keras.utils.PyDataset):
    """A view of a PyDataset that returns the batches whose indices are listed in `order`."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self.original = dataset
        self.order: Any = None
        self.seed = (0, 0)

    @property
    def num_batches(self) -> Any:
        return self.original.num_batches if self.order is None else len(self.order)

    def __getitem__(self, place: int) -> Any:
        index = place if self.order is None else int(self.order[place])
        # Threads share the random generators, so a batch cannot have its own seed.
        if self.workers > 1 and not self.use_multiprocessing:
            return self.original[index]
        with _seeded(self.seed, index):
            return self.original[index]


@contextmanager
def _seeded(*key: object) -> Iterator[None]:
    """In this block, the global random generators of Python and NumPy depend only on `key`."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(repr(key))
    np.random.seed(random.getrandbits(32))
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _StreamSource(Source):
    """Data without an index: tf.data, a DataLoader, a generator. Only tf.data can save its place."""

    _batches: Iterator[Any] | None = None
    _pass: tf_data.Pass | None = None
    _saved: Any = None

    def bookmark(self, at: Position) -> Any:
        return self._pass.save(at.offset) if self._pass and at.offset else None

    def return_to(self, bookmark: Any) -> None:
        self._saved = bookmark

    def open(self, loader: Any, at: Position, count: int | None) -> Iterator[Any]:
        if self._batches is None:
            # A seeded shuffle advances to its next order each time it starts, so start every earlier pass.
            for earlier in range(at.passes):
                next(self._start(loader, at.seed, earlier), None)
            self._batches = self._start(loader, at.seed, at.passes, at.offset)
        elif not at.offset:
            self._batches = self._start(loader, at.seed, at.passes)
        return self._batches

    def _start(self, loader: Any, seed: int, passes: int, offset: int = 0) -> Iterator[Any]:
        if tf_data.can_save(self.x, loader):
            self._pass = tf_data.Pass(loader)
            saved, self._saved = (self._saved, None) if offset else (None, self._saved)
            if not (saved and self._pass.restore(saved, offset)):
                _skip(self._pass.batches, offset)
            return _grouped(loader, self._pass.batches)
        if hasattr(getattr(self.x, "sampler", None), "set_epoch"):
            self.x.sampler.set_epoch(passes)
        # A DataLoader's generator also advances at the end of a pass, which a resumed run does not repeat. So
        # seed it for each pass (`RandomSampler.__iter__`):
        # https://github.com/pytorch/pytorch/blob/v2.9.0/torch/utils/data/sampler.py
        if hasattr(getattr(self.x, "generator", None), "manual_seed"):
            self.x.generator.manual_seed(seed + passes)
        if offset % batches_per_item(loader):  # The last session had another `steps_per_execution`.
            return _grouped(loader, _skip(iter(loader.data_adapter.get_jax_iterator()), offset))
        return _skip(iter(private.batches_of(loader)), offset // batches_per_item(loader))


def _grouped(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Return the batches as the train function takes them, which on JAX is grouped and on the devices."""
    if keras.backend.backend() != "jax":
        return batches

    def get_jax_iterator(super_batch: int | None = None) -> Iterator[Any]:
        del loader.data_adapter.get_jax_iterator  # The next pass is read as usual.
        return private.stacked(batches, super_batch) if super_batch else batches

    loader.data_adapter.get_jax_iterator = get_jax_iterator
    return iter(private.batches_of(loader))


def _skip(batches: Iterator[Any], count: int) -> Iterator[Any]:
    quiet_until = time.monotonic() + QUIET_SKIP_SECONDS
    for skipped in range(count):
        if time.monotonic() >= quiet_until:
            print_line(
                f"Reading the data again up to the checkpoint's position: {skipped / count:.0%} so far. To "
                "resume without this delay, use arrays, a PyDataset, or tf.data without a generator."
            )
            quiet_until = time.monotonic() + QUIET_SKIP_SECONDS
        next(batches, None)
    return batches
