"""Checkpoints on TensorFlow with its default strategy, where the first step builds the variables."""

import sys

import pytest
from PIL import Image

import kit
from kit.errors import KitError
from tests.keras.worker import run_cases

runtime = kit.keras.setup("tensorflow", device="cpu")

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

from tests.keras import resume_cases  # noqa: E402
from tests.keras.resume_cases import assert_resumes, small  # noqa: E402
from tests.keras.resume_stories import fit, in_a_folder  # noqa: E402
from tests.keras.resuming import X, Y  # noqa: E402


def case_tf_data():
    def shuffled():
        return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(53, seed=1).batch(8)

    assert_resumes(lambda: [shuffled()], shuffle=False)
    assert_resumes(lambda: [shuffled().repeat()], shuffle=False, steps_per_epoch=5)
    # Of unknown length, and cut off at the step that finds no batch.
    assert_resumes(lambda: [shuffled().filter(lambda x, y: True)], cut=(1, 6), shuffle=False)


@in_a_folder
def case_a_tf_data_pipeline_is_known_by_its_tensors_and_its_functions(folder):
    def pipeline(y=Y, scale=2.0, size=8):
        rows = tf.data.Dataset.from_tensor_slices((X, y)).shuffle(53)
        return rows.map(lambda x, y: (scale * x, y), tf.data.AUTOTUNE).batch(size)

    fit(small(), folder, pipeline(), epochs=1, shuffle=False)
    said = fit(small(), folder, pipeline().prefetch(2), epochs=1, shuffle=False)[1]
    assert "already finished" in said
    assert "Not compared" not in said, said
    relabelled = Y.copy()
    relabelled[50] = (Y[50] + 1) % 3
    for change, words in [
        ({"y": relabelled}, "other contents"),
        ({"scale": 3.0}, "scale was"),
        ({"size": 4}, "rows"),
    ]:
        with pytest.raises(KitError, match=words):
            fit(small(), folder, pipeline(**change), epochs=1, shuffle=False)


@in_a_folder
def case_a_folder_of_images_is_known_by_its_files_and_not_by_their_order(folder):
    def session(name, shade):
        for number in range(6):
            (path := folder / name / f"{number % 2}/{number}.bmp").parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (2, 2), (shade * (number == 5), 0, 0)).save(path)
        images = keras.utils.image_dataset_from_directory(folder / name, image_size=(2, 2), verbose=False)
        model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return fit(model, folder / "run", images, epochs=1, shuffle=False)[1]

    session("here", 0)
    assert "already finished" in session("there", 0)
    with pytest.raises(KitError, match="other contents"):
        session("here", 9)


class Pair(keras.Model):
    """As a GAN: no `call`, an optimizer of its own, and the global seed generator."""

    def __init__(self):
        super().__init__()
        self.inner, self.second = keras.layers.Dense(1), keras.optimizers.Adam(0.1)
        self.compile("sgd")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.inner(data[0]) - keras.random.normal(())) ** 2)
        self.second.apply(tape.gradient(loss, self.inner.weights), self.inner.weights)
        return {"error": loss}


def case_a_model_with_its_own_step_and_optimizer():
    assert_resumes(lambda: [X, Y], make=Pair, batch_size=8)


resume_cases.runtime = runtime
run_cases(resume_cases, sys.modules[__name__])
