"""Each kind of data resumes exactly, on both back ends. A failing callback stands for the cut-off."""

import tempfile

import keras
import numpy as np
import pytest

import kit
from tests.keras.resuming import LOSS, At, X, Y, fit, values

runtime = None  # set by the module that runs these cases


class Cut(Exception):
    pass


def cut_off():
    raise Cut


def small(optimizer=None, units=3, **options):
    with runtime.scope():
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(units, activation="softmax")])
        model.compile(optimizer or keras.optimizers.SGD(0.1), LOSS, **options)
    return model


def assert_resumes(data, make=small, cut=(1, 3), **options):
    def session(folder, watcher):
        keras.utils.set_random_seed(0)
        model, checkpoints = make(), kit.Checkpoints(folder, (1, "iteration"))
        history, _ = fit(runtime, model, checkpoints, *data(), callbacks=[watcher], **options)
        return values(model), history.history

    with tempfile.TemporaryDirectory() as folder:
        whole = session(f"{folder}/whole", At())
        with pytest.raises(Cut):
            session(f"{folder}/cut", At(*cut, cut_off))
        assert session(f"{folder}/cut", watcher := At()) == whole
    assert watcher.steps[0] == cut


def case_without_shuffling_checkpoints_change_no_result():
    options = {"shuffle": False, "class_weight": {0: 2.0, 1: 1.0, 2: 0.5}, "validation_split": 0.2}
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for checkpoints in (None, kit.Checkpoints(folder, (2, "iteration"))):
            keras.utils.set_random_seed(0)
            model = small()
            history, _ = fit(runtime, model, checkpoints, steps_per_epoch=3, **options)
            results.append((values(model), history.history))
    assert results[0] == results[1]


def case_grouped_steps():
    assert_resumes(lambda: [X, Y], lambda: small(steps_per_execution=3), batch_size=8)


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


def case_a_py_dataset_that_shuffles_and_augments_loads_no_skipped_batch():
    made = []
    assert_resumes(lambda: [made.append(Augmented()) or made[-1]], cut=(2, 4))
    assert len(made[0].loaded) - len(made[2].loaded) == 16


def case_an_endless_generator():
    def batches():
        generator = np.random.default_rng(0)
        while True:
            rows = generator.integers(0, 53, 8)
            yield X[rows], Y[rows]

    def make():
        return small(steps_per_execution=2)

    assert_resumes(lambda: [batches()], make, cut=(1, 2), steps_per_epoch=4, shuffle=False)
