"""Each kind of data resumes exactly."""

import sys
from functools import partial
from unittest import mock

import keras
import numpy as np
import pytest

from tests.keras.cases.models import X, Y
from tests.keras.cases.resume.sessions import At, Cut, assert_resumes, cut_off, fit, small
from tests.keras.worker import on


@on("jax")
def case_each_epoch_has_every_row_once_in_a_new_order(one, folder):
    class Noting(np.ndarray):
        taken = []  # noqa: RUF012

        def __getitem__(self, rows):
            if isinstance(rows, np.ndarray):
                self.taken.extend(rows.tolist())
            return np.asarray(self)[rows]

    fit(small(), folder, X.view(Noting), Y, batch_size=8, epochs=2)
    first, second = Noting.taken[-106:-53], Noting.taken[-53:]
    assert sorted(first) == sorted(second) == list(range(53))
    assert first != second != sorted(second)


class Augmented(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.indices, self.loaded = np.arange(48), []

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.loaded.append(index)
        rows = self.indices[8 * index : 8 * index + 8]
        return X[rows] + np.random.normal(size=(8, 5)).astype("float32"), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.indices)


@on("jax", "tensorflow")
def case_a_py_dataset_that_shuffles_and_augments_loads_no_skipped_batch(one):
    made = []
    assert_resumes(lambda: [made.append(Augmented()) or made[-1]], cut=(2, 4))
    assert len(made[0].loaded) - len(made[2].loaded) == 16


@on("jax")
def case_a_py_dataset_with_threads(one):
    class Threaded(Augmented):
        workers = 2

        def __getitem__(self, index):
            return X[self.indices[index::6]], Y[self.indices[index::6]]

    assert_resumes(lambda: [Threaded()], steps_per_epoch=3, cut=(1, 1))


@on("jax", "tensorflow")
def case_an_endless_generator_resumes_however_long_the_skipping_takes(one, patch):
    said = []
    patch.setattr("kit.keras.resume.sources.QUIET_SKIP_SECONDS", 0)
    patch.setattr("kit.keras.resume.sources.print_line", said.append)

    def batches():
        generator = np.random.default_rng(0)
        while True:
            rows = generator.integers(0, 53, 8)
            yield X[rows], Y[rows]

    def make():
        return small(steps_per_execution=2)

    assert_resumes(lambda: [batches()], make, cut=(1, 2), steps_per_epoch=4, shuffle=False)
    assert "Reading the data again" in said[0]


@on("jax_with_others")
def case_a_data_loader(one):
    torch = pytest.importorskip("torch")

    def loader(generator):
        torch.manual_seed(0)
        return [torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), 8, True, generator=generator)]

    assert_resumes(lambda: loader(None), shuffle=False, cut=(2, 3))
    assert_resumes(lambda: loader(torch.Generator()), shuffle=False, cut=(2, 3))


@on("tensorflow")
def case_tf_data(one):
    import tensorflow as tf

    def shuffled():
        return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(53, seed=1).batch(8)

    assert_resumes(lambda: [shuffled()], shuffle=False)
    assert_resumes(lambda: [shuffled().repeat()], shuffle=False, steps_per_epoch=5)
    # Of unknown length, and cut off at the step that finds no batch.
    assert_resumes(lambda: [shuffled().filter(lambda x, y: True)], cut=(1, 6), shuffle=False)


@on("jax_with_others", "tensorflow")
def case_tf_data_goes_straight_to_its_place(one, folder, patch):
    tf, seen = pytest.importorskip("tensorflow"), []
    for shard in range(4):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.records")) as writer:
            for row in range(shard, 53, 4):
                writer.write(str(row))

    def decode(record):
        row = tf.strings.to_number(record, tf.int32)
        return tf.gather(X, row), tf.gather(Y, row)

    def pipeline():
        files = tf.data.Dataset.list_files(str(folder / "*.records"), seed=1)
        return files.interleave(tf.data.TFRecordDataset, 2).shuffle(12, seed=2).map(decode).batch(4)

    if keras.backend.backend() == "jax":  # On other devices than the CPU, Keras reads a batch ahead.
        on_a_gpu = mock.Mock(wraps=sys.modules["jax"], default_backend=lambda: "gpu")
        patch.setattr("keras.src.backend.jax.trainer.jax", on_a_gpu)
    patch.setattr("kit.keras.resume.sources.QUIET_SKIP_SECONDS", 0)
    patch.setattr("kit.keras.resume.sources.print_line", seen.append)
    assert_resumes(lambda: [pipeline()], cut=(1, 3), shuffle=False)
    grouped = partial(small, steps_per_execution=2)
    assert_resumes(lambda: [pipeline().repeat()], grouped, cut=(1, 0), shuffle=False, steps_per_epoch=2)
    assert not seen
    # By now, the shuffle of the files has ended.
    assert_resumes(lambda: [pipeline()], cut=(1, 12), shuffle=False)
    assert len(seen) == 12
    patch.setattr("kit.keras.resume.tf_data.MOST_READ_AGAIN", 5)
    assert_resumes(lambda: [pipeline()], cut=(2, 12), shuffle=False)
    assert len(seen) == 12


@on("jax")
def case_a_generator_repeats_no_batch_when_the_steps_are_grouped_differently(one, folder):
    class Totals(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true)

    def session(steps, *callbacks):
        model = small(steps_per_execution=steps, metrics=[Totals()])
        batches = ((X[:8], np.full(8, int(number == 2))) for number in range(7))
        return fit(model, folder, batches, epochs=1, shuffle=False, callbacks=list(callbacks))[0]

    with pytest.raises(Cut):
        session(1, At(0, 3, cut_off))
    assert session(2).history["sum"] == [8]
