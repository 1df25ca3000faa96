"""Save and restore the place in a tf.data pipeline, with the checkpoint of its iterator."""

from __future__ import annotations

import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kit.keras import private

_FILES = ("place.index", "place.data-00000-of-00001")
MOST_READ_AGAIN = 200  # In batches.


def can_save(data: Any, loader: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    if tf is None or not isinstance(data, tf.data.Dataset):
        return False
    if keras.backend.backend() == "jax":
        return all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(data.element_spec))
    # The iterator of a strategy has no checkpoint.
    return isinstance(private.batches_of(loader), tf.data.Dataset)


class Pass:
    """One pass over the pipeline. `batches` yields NumPy arrays for JAX, and tensors for TensorFlow."""

    def __init__(self, loader: Any) -> None:
        import tensorflow as tf

        self._tf, self._dataset = tf, loader.data_adapter.get_tf_dataset()
        if self._dataset.options().experimental_external_state_policy is None:
            # By default, TensorFlow refuses to save a pipeline with random augmentation.
            options = tf.data.Options()
            options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
            self._dataset = self._dataset.with_options(options)
        self._iterator, self._is_jax = iter(self._dataset), keras.backend.backend() == "jax"
        # On JAX, Keras reads ahead of training, so a checkpoint also needs the latest batches themselves.
        self._latest: deque[Any] = deque(maxlen=2 * int(loader.steps_per_execution) + 2)
        self._restored: deque[Any] = deque()
        self._count = 0
        self.batches: Iterator[Any] = self._arrays() if self._is_jax else self._iterator

    def _arrays(self) -> Iterator[Any]:
        while (
            batch := self._restored.popleft() if self._restored else next(self._iterator, None)
        ) is not None:
            self._latest.append(self._tf.nest.map_structure(np.asarray, batch))
            self._count += 1
            yield self._latest[-1]

    def save(self, offset: int) -> dict[str, Any] | None:
        """Return the place after `offset` batches, or None if the pipeline cannot be saved."""
        count = self._count - offset if self._is_jax else 0
        if not 0 <= count <= len(self._latest):
            return None
        ahead = [*list(self._latest)[len(self._latest) - count :], *self._restored]
        arrays = [self._tf.nest.flatten(batch) for batch in ahead]
        if any(array.dtype.hasobject for batch in arrays for array in batch):
            return None
        with tempfile.TemporaryDirectory(prefix="kit-data-") as folder:
            try:
                self._tf.train.Checkpoint(iterator=self._iterator).write(f"{folder}/place")
            except self._tf.errors.OpError:  # A Python generator, for example, has no checkpoint.
                return None
            index, data = (np.fromfile(Path(folder, name), np.uint8) for name in _FILES)
        # The checkpoint leaves out a shuffle that has given its last element, as one of file names soon has.
        # Its next pass would then have another order, so read again where that is quick (`SaveInternal`):
        # https://github.com/tensorflow/tensorflow/blob/v2.20.0/tensorflow/core/kernels/data/shuffle_dataset_op.cc
        saved = data.tobytes().count(b"epoch_num_random")
        if offset <= MOST_READ_AGAIN and saved < private.shuffles_in(self._dataset):
            return None
        return {"offset": offset, "ahead": arrays, "files": [index, data]}

    def restore(self, saved: dict[str, Any], offset: int) -> bool:
        """Go to the saved place, and return whether that was possible."""
        if saved["offset"] != offset or (saved["ahead"] and not self._is_jax):
            return False
        with tempfile.TemporaryDirectory(prefix="kit-data-") as folder:
            for name, content in zip(_FILES, saved["files"], strict=True):
                content.tofile(Path(folder, name))
            try:
                self._tf.train.Checkpoint(iterator=self._iterator).read(f"{folder}/place").assert_consumed()
            except self._tf.errors.OpError:  # Another version of TensorFlow wrote it, or a file has moved.
                return False
        spec = self._dataset.element_spec
        self._restored.extend(self._tf.nest.pack_sequence_as(spec, arrays) for arrays in saved["ahead"])
        self._count = offset
        return True
