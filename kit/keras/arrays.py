"""Read batches from arrays in an order that depends on the seed, without copying large arrays.

Keras 3.16 seeds its shuffle with the epoch number alone:
https://github.com/keras-team/keras/commit/d746a99851c5b54416c53404f9a30cf5a0800e35
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

from kit.keras import private

# Above this size, arrays are read one batch at a time. Keras would copy them whole, to TensorFlow or to
# another float type (`convert_to_sliceable`):
# https://github.com/keras-team/keras/blob/v3.13.2/keras/src/trainers/data_adapters/array_slicing.py
MOST_BYTES_TO_COPY = 256 << 20
_Adapter: Any = private.adapter_class()


def install_adapter(loader: Any) -> None:
    """Replace a new loader's data adapter with an `ArrayAdapter` if its arrays are shuffled or large."""
    draw_seed = partial(random.getrandbits, 32)
    arrays, shuffle = private.arrays_and_shuffle(loader.data_adapter)
    if not shuffle and not are_large(arrays):
        private.seed_shuffle(loader.data_adapter, draw_seed)
        return
    adapter = loader.data_adapter = ArrayAdapter(arrays, loader.data_adapter.batch_size, shuffle)
    seed, passes = draw_seed() if shuffle else 0, 0

    def start_pass(has_read: bool) -> None:
        nonlocal passes
        if has_read:
            passes += 1
        adapter.set_order(seed, passes)

    private.before_each_pass(loader, start_pass)


def _are_numbers(arrays: Any) -> bool:
    parts = [part for part in keras.tree.flatten(arrays) if part is not None]
    return all(isinstance(part, np.ndarray) and part.dtype.kind in "biuf" for part in parts)


def are_large(arrays: Any) -> bool:
    size = sum(part.nbytes for part in keras.tree.flatten(arrays) if isinstance(part, np.ndarray))
    return size > MOST_BYTES_TO_COPY and _are_numbers(arrays)


def split_validation(x: Any, y: Any, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Turn fit's option `validation_split` into `validation_data`, without copying large arrays."""
    arrays, fraction = (x, y, options.get("sample_weight")), options.get("validation_split")
    if not fraction or options.get("validation_data") is not None:
        return x, y, options
    split = private.slicing().train_validation_split
    if are_large(arrays):
        cut = len(split(np.arange(_count(arrays)), fraction)[0])
        training, validation = _each(lambda part: part[:cut], arrays), _each(lambda part: part[cut:], arrays)
    else:
        training, validation = split(arrays, fraction)
    x, y, weights = training
    return x, y, {**options, "sample_weight": weights, "validation_data": validation}


def _count(arrays: Any) -> int:
    return next(int(part.shape[0]) for part in keras.tree.flatten(arrays) if part is not None)


def _each(change: Callable[[Any], Any], nest: Any) -> Any:
    return keras.tree.map_structure(change, nest, none_is_leaf=False)


def _take(part: np.ndarray, rows: Any) -> np.ndarray:
    taken = np.asarray(part[rows])
    return taken.astype(keras.config.floatx(), copy=False) if taken.dtype.kind == "f" else taken


class ArrayAdapter(_Adapter):
    """A Keras data adapter for arrays. It can also be passed to `Model.fit` as `x`."""

    def __init__(self, arrays: Any, batch_size: int, shuffle: bool | str) -> None:
        self.arrays, self._size, self._shuffle = arrays, batch_size, shuffle
        self._order = np.arange(_count(arrays))

    @property
    def batch_size(self) -> int:
        return self._size

    @property
    def num_batches(self) -> int:
        return math.ceil(_count(self.arrays) / self._size)

    def set_order(self, seed: int, passes: int, offset: int = 0) -> None:
        """Set the order of the pass after `passes` complete passes, without its first `offset` batches."""
        order, size = np.arange(_count(self.arrays)), self._size
        if self._shuffle:
            generator = np.random.default_rng([seed, passes])
            parts = np.split(order, order[size::size]) if self._shuffle == "batch" else [order]
            for part in parts:
                generator.shuffle(part)
        self._order = order[offset * size :]

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        import jax

        order, size = self._order, self._size
        indices = (order[start : start + size] for start in range(0, len(order), size))
        if _are_numbers(self.arrays):
            parts, structure = jax.tree.flatten(self.arrays)
            batches = (structure.unflatten([_take(part, rows) for part in parts]) for rows in indices)
        else:
            inputs = private.slicing().convert_to_sliceable(self.arrays, "jax")
            batches = (_each(partial(_take_for_jax, rows=rows), inputs) for rows in indices)
        return private.stacked(batches, super_batch) if super_batch else batches

    def get_tf_dataset(self) -> Any:
        import tensorflow as tf

        datasets = tf.data.Dataset
        order = datasets.from_generator(
            lambda: [self._order], output_signature=tf.TensorSpec([None], tf.int64)
        )
        is_even = _count(self.arrays) % self._size == 0
        indices = order.flat_map(lambda rows: datasets.from_tensor_slices(rows).batch(self._size, is_even))
        dataset = self._read_by_batch(indices) if are_large(self.arrays) else self._gathered(indices)
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
        return dataset.with_options(options).prefetch(tf.data.AUTOTUNE)

    def _read_by_batch(self, indices: Any) -> Any:
        import tensorflow as tf

        def read(rows: Any, part: np.ndarray) -> Any:
            batch = tf.numpy_function(partial(_take, part), [rows], _take(part, slice(0)).dtype)
            return tf.ensure_shape(batch, [rows.shape[0], *part.shape[1:]])

        arrays = keras.tree.lists_to_tuples(self.arrays)
        read_all = tf.autograph.experimental.do_not_convert(lambda rows: _each(partial(read, rows), arrays))
        return indices.map(read_all)

    def _gathered(self, indices: Any) -> Any:
        import tensorflow as tf

        slicing = private.slicing()

        def gather(rows: Any, part: Any) -> Any:
            if isinstance(part, slicing.TensorflowSparseWrapper):
                return slicing.slice_tensorflow_sparse_wrapper(part, rows)
            return tf.gather(part, rows) if tf.is_tensor(part) else None

        @tf.autograph.experimental.do_not_convert
        def gather_all(rows: Any, parts: Any) -> Any:
            return keras.tree.traverse(partial(gather, rows), parts)

        inputs = keras.tree.lists_to_tuples(slicing.convert_to_sliceable(self.arrays, "tensorflow"))
        return tf.data.Dataset.zip((indices, tf.data.Dataset.from_tensors(inputs).repeat())).map(gather_all)


def _take_for_jax(part: Any, rows: Any) -> Any:
    return part.convert_to_jax_compatible(part[rows])
