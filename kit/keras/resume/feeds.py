"""Each kind of training data, opened at any position in an order that depends on the position alone."""

from __future__ import annotations

import random
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter, can_convert_arrays

from kit.checkpoints.settings import as_setting, sketch

# A run that waits for its data would otherwise spend each new session on reading up to its position.
LONGEST_SKIP_SECONDS = 600


@dataclass
class Position:
    """With `steps_per_epoch`, one pass over the data can last for several epochs."""

    seed: int
    epoch: int = 0
    step: int = 0  # in this epoch
    iteration: int = 0
    passes: int = 0
    offset: int = 0  # batches taken in this pass

    def advance(self, steps: int) -> None:
        self.step, self.iteration, self.offset = (
            self.step + steps,
            self.iteration + steps,
            self.offset + steps,
        )

    def end_pass(self) -> None:
        self.passes, self.offset = self.passes + 1, 0


class Feed:
    """`x` and `options` are what `Model.fit` is given in place of the user's."""

    def __init__(self, x: Any, options: dict[str, Any], settings: dict[str, Any]) -> None:
        self.x, self.options, self.settings = x, options, settings

    def open(self, loader: Any, at: Position, count: int | None, per_item: int) -> Iterator[Any]:
        """The next `count` batches, `per_item` to an item, from Keras's `EpochIterator` over `x`."""
        raise NotImplementedError

    def end_epoch(self, at: Position) -> None:
        pass


def feed_for(x: Any, y: Any, options: dict[str, Any]) -> Feed:
    settings = {
        "shuffle": options.get("shuffle", True),
        "steps_per_epoch": as_setting(options.get("steps_per_epoch")),
        "class_weight": as_setting(options.get("class_weight")),
        "validation_split": as_setting(options.get("validation_split") or 0.0),
        "validation_data": _described(options.get("validation_data")),
        "x": _described(x),
    }
    if can_convert_arrays((x, y, options.get("sample_weight"))):
        return _ArrayFeed(x, y, options, settings)
    settings["batch_size"] = as_setting(getattr(x, "batch_size", None))
    kind = _PyDatasetFeed if isinstance(x, keras.utils.PyDataset) else _StreamFeed
    return kind(x, {**options, "y": y}, settings)


def _described(data: Any) -> Any:
    return None if data is None else sketch(data)


class _ArrayFeed(Feed):
    def __init__(self, x: Any, y: Any, options: dict[str, Any], settings: dict[str, Any]) -> None:
        options = {**options}
        weights, split = options.pop("sample_weight", None), options.pop("validation_split", None)
        settings = {**settings, "y": _described(y), "sample_weight": _described(weights)}
        if split and options.get("validation_data") is None:
            parts = array_slicing.train_validation_split((x, y, weights), split)
            (x, y, weights), options["validation_data"] = parts
        sizes = options.get("batch_size"), options.get("steps_per_epoch")
        rows = _Rows(x, y, weights, *sizes, class_weight=options.pop("class_weight", None))
        super().__init__(rows, options, {**settings, "batch_size": int(rows.batch_size)})

    def open(self, loader: Any, at: Position, count: int | None, per_item: int) -> Iterator[Any]:
        order, size = np.arange(self.x._num_samples), self.x.batch_size
        if shuffle := self.settings["shuffle"]:
            generator = np.random.default_rng([at.seed, at.passes])
            for part in np.split(order, order[size::size]) if shuffle == "batch" else [order]:
                generator.shuffle(part)
        self.x.order = order[at.offset * size :]
        return iter(loader._get_iterator())


class _Rows(ArrayDataAdapter):
    """Keras's own checks, weights and conversions, for the rows in `order`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.order = np.arange(self._num_samples)

    def _get_iterator(self, take: Any, inputs: Any) -> Iterator[Any]:
        order = self.order
        for start in range(0, len(order), self.batch_size):
            rows = order[start : start + self.batch_size]
            yield keras.tree.map_structure(partial(take, indices=rows), inputs, none_is_leaf=False)

    def get_tf_dataset(self) -> Any:
        import tensorflow as tf

        def gather(rows: Any, part: Any) -> Any:
            if isinstance(part, array_slicing.TensorflowSparseWrapper):
                return array_slicing.slice_tensorflow_sparse_wrapper(part, rows)
            return tf.gather(part, rows) if tf.is_tensor(part) else None

        sets = tf.data.Dataset
        inputs = keras.tree.lists_to_tuples(array_slicing.convert_to_sliceable(self._inputs, "tensorflow"))
        order = sets.from_generator(lambda: [self.order], output_signature=tf.TensorSpec([None], tf.int64))
        is_even = not self.has_partial_batch
        batches = order.flat_map(lambda rows: sets.from_tensor_slices(rows).batch(self.batch_size, is_even))
        pairs = sets.zip((batches, sets.from_tensors(inputs).repeat()))
        dataset = pairs.map(lambda rows, parts: keras.tree.traverse(partial(gather, rows), parts))
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
        return dataset.with_options(options).prefetch(tf.data.AUTOTUNE)


class _PyDatasetFeed(Feed):
    def __init__(self, dataset: Any, options: dict[str, Any], settings: dict[str, Any]) -> None:
        if dataset.num_batches is None and not options.get("steps_per_epoch"):
            raise ValueError("This PyDataset has no end. Give steps_per_epoch.")
        super().__init__(_Batches(dataset), {**options, "shuffle": False}, settings)
        self._dataset, self._is_new = dataset, True

    def open(self, loader: Any, at: Position, count: int | None, per_item: int) -> Iterator[Any]:
        if self._is_new:
            # Its hooks may shuffle it, so all earlier calls are repeated. Keras also begins with this one.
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
        if workers := loader.data_adapter.enqueuer:
            workers.ready_queue.queue.clear()  # Keras keeps what they loaded while it built the model.
        loader.data_adapter.on_epoch_begin()
        return iter(loader._get_iterator())

    def end_epoch(self, at: Position) -> None:
        self._call("on_epoch_end", at.seed, at.epoch - 1)

    def _call(self, hook: str, seed: int, epoch: int) -> None:
        with _seeded(hook, seed, epoch):
            getattr(self._dataset, hook)()


class _Batches(keras.utils.PyDataset):
    """The batches of a PyDataset that are named in `order`."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self.dataset = dataset
        self.order: Any = None
        self.seed = (0, 0)

    @property
    def num_batches(self) -> Any:
        return self.dataset.num_batches if self.order is None else len(self.order)

    def __getitem__(self, place: int) -> Any:
        index = place if self.order is None else int(self.order[place])
        if self.workers > 1 and not self.use_multiprocessing:  # Threads share the generators.
            return self.dataset[index]
        with _seeded(self.seed, index):
            return self.dataset[index]


@contextmanager
def _seeded(*key: object) -> Iterator[None]:
    """In this block, Python's and NumPy's global generators depend on `key` alone."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(repr(key))
    np.random.seed(random.getrandbits(32))
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _StreamFeed(Feed):
    """Data that can only be read from its start: tf.data, a DataLoader, a generator."""

    _batches: Iterator[Any] | None = None

    def open(self, loader: Any, at: Position, count: int | None, per_item: int) -> Iterator[Any]:
        if self._batches is None:
            # A seeded shuffle gives its next order whenever it is started.
            for earlier in range(at.passes):
                next(self._start(loader, at.seed, earlier), None)
            self._batches = self._start(loader, at.seed, at.passes)
            _skip(self._batches, at.offset // per_item)
        elif not at.offset:
            self._batches = self._start(loader, at.seed, at.passes)
        return self._batches

    def _start(self, loader: Any, seed: int, passes: int) -> Iterator[Any]:
        if hasattr(getattr(self.x, "sampler", None), "set_epoch"):
            self.x.sampler.set_epoch(passes)
        # A DataLoader's own generator also moves at the end of a pass, which is not repeated.
        if hasattr(getattr(self.x, "generator", None), "manual_seed"):
            self.x.generator.manual_seed(seed + passes)
        return iter(loader._get_iterator())


def _skip(batches: Iterator[Any], count: int) -> None:
    deadline = time.monotonic() + LONGEST_SKIP_SECONDS
    for skipped in range(count):
        if time.monotonic() >= deadline:
            warnings.warn(
                f"Reading the data up to the checkpoint takes too long. Training goes on after "
                f"{skipped / count:.0%} of the way, and sees the rest again. Arrays and a PyDataset need no "
                "such reading.",
                stacklevel=2,
            )
            return
        next(batches, None)
