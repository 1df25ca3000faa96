"""Checkpoints on TensorFlow with its default strategy, where the first step builds the variables."""

import sys

import kit
from tests.keras.worker import run_cases

runtime = kit.keras.setup("tensorflow", device="cpu")

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

from tests.keras import resume_cases  # noqa: E402
from tests.keras.resume_cases import assert_resumes  # noqa: E402
from tests.keras.resuming import X, Y  # noqa: E402


def case_tf_data():
    def shuffled():
        return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(53, seed=1).batch(8)

    assert_resumes(lambda: [shuffled()], shuffle=False)
    assert_resumes(lambda: [shuffled().repeat()], shuffle=False, steps_per_epoch=5)
    # Of unknown length, and cut off at the step that finds no batch.
    assert_resumes(lambda: [shuffled().filter(lambda x, y: True)], cut=(1, 6), shuffle=False)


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
