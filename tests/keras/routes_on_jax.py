"""JAX on eight CPU devices and on one, beside TensorFlow and PyTorch where they are installed."""

import os
import sys
import tempfile
from importlib.util import find_spec

import numpy as np
import pytest

import kit
from kit.errors import KitError
from tests.keras.worker import compile_once, run_cases

os.environ.update(KIT_DEVICE="xla", CPU_NUM_DEVICES="8")
compiled = tempfile.TemporaryDirectory()
compile_once(compiled.name)
eight, one = kit.keras.setup("jax"), kit.keras.setup("jax", device="cpu")
kit.keras.setup("jax")

import keras  # noqa: E402
from keras import distribution, layers  # noqa: E402

from tests.keras import habits, routes, sharded  # noqa: E402
from tests.keras.exact import X, Y, assert_close, one_device  # noqa: E402
from tests.keras.routes import Batches, one_input  # noqa: E402


def case_a_gan_trains_on_single_batches():
    def train():
        keras.utils.set_random_seed(0)
        maker = keras.Sequential([keras.Input((2,)), layers.Dense(5)])
        judge = keras.Sequential([keras.Input((5,)), layers.Dense(1, activation="sigmoid")])
        judge.compile("sgd", "binary_crossentropy")
        both = keras.Sequential([keras.Input((2,)), maker, judge])
        both.compile("sgd", "binary_crossentropy")
        noise, is_real, seen = X[:7, :2], np.arange(14) < 7, []
        for _ in range(2):
            judge.trainable = True
            pictures = np.concatenate([X[:7], maker.predict_on_batch(noise)])
            seen += [judge.train_on_batch(pictures, is_real), judge.predict_on_batch(pictures)]
            judge.trainable = False
            seen += [both.train_on_batch(noise, np.ones(7)), judge.predict_on_batch(pictures)]
        return seen, both.get_weights()

    with one_device():
        expected = train()
    assert_close(train(), expected)


def case_a_label_outside_the_classes_is_refused_before_it_trains():
    with eight.scope():
        model = one_input()
    start, x = model.get_weights(), X[:16]
    for label in (3, -1):
        y = np.where(np.arange(16) == 2, label, Y[:16])
        calls = [
            lambda y=y: eight.fit(model, x, y, 8, shuffle=False, verbose=0),
            lambda y=y: eight.evaluate(model, Batches([(x[8:], y[8:]), (x[:8], y[:8])])),
            lambda y=y: model.train_on_batch(x[:8], y[:8]),
            lambda y=y: model.train_on_batch(x[:8], y[:8], class_weight={0: 2.0}),
        ]
        for call in calls:
            with pytest.raises(ValueError, match=f"the label {label}, but the model scores 3 classes"):
                call()
    assert_close(model.get_weights(), start)
    with one.scope():
        grouped = one_input()
        grouped.steps_per_execution = 2
    one.fit(grouped, X[:24], Y[:24], 8, verbose=0)
    for place in (9, 23):  # in a stack of batches, and in the rest
        with pytest.raises(ValueError, match="the label 7"):
            one.fit(grouped, X[:24], np.where(np.arange(24) == place, 7, Y[:24]), 8, shuffle=False, verbose=0)


def case_labels_that_do_not_reach_the_loss_may_be_anything():
    class Shifted(keras.Sequential):
        def compute_loss(self, x, y, y_pred, *arguments, **options):
            return super().compute_loss(x, y - 1, y_pred, *arguments, **options)

    x, y, kept = X[:8], Y[:8], np.arange(8) > 0
    with one.scope():
        model, ignoring = one_input(), one_input()
        ignoring.compile("sgd", keras.losses.SparseCategoricalCrossentropy(ignore_class=255))
        shifted = Shifted([keras.Input((5,)), layers.Dense(3, activation="softmax")])
        shifted.compile("sgd", "sparse_categorical_crossentropy")
    assert one.evaluate(model, x, np.where(kept, y, -100), sample_weight=kept * 1.0)["loss"] > 0
    assert one.evaluate(ignoring, x, np.where(kept, y, 255))["loss"] > 0
    assert one.evaluate(shifted, x, y * 0 + 3)["loss"] > 0
    with pytest.raises(ValueError, match="the label 254"):
        one.evaluate(ignoring, x, np.where(kept, y, 254))


def case_a_users_distribution_is_kept_or_named():
    layouts = distribution.LayoutMap(distribution.DeviceMesh((2, 4), ("data", "model")))
    layouts[".*kernel"] = (None, "model")
    own = distribution.ModelParallel(layout_map=layouts)
    with own.scope():
        runtime = kit.keras.setup("jax")
        with runtime.scope():
            model = keras.Sequential([keras.Input((5,)), layers.Dense(4)])
            model.compile("sgd", "mse")
        runtime.fit(model, X[:7], X[:7, :4], verbose=0)
        assert model.weights[0].value.sharding.shard_shape((5, 4)) == (5, 1)
        assert distribution.distribution() is own
        with pytest.raises(KitError, match=r"ModelParallel.*conflicts with shard_weights"):
            runtime.scope(shard_weights=True).__enter__()
        with pytest.raises(KitError, match="over 8 devices, conflicts with the runtime's 1"):
            one.scope().__enter__()


def case_tfrecords_feed_eight_devices_and_tensorflow_is_kept_off_the_chip():
    if not find_spec("tensorflow"):
        return
    import tensorflow as tf

    def parse(record):
        kinds = {"x": tf.io.FixedLenFeature([5], tf.float32), "y": tf.io.FixedLenFeature([], tf.int64)}
        return tuple(tf.io.parse_single_example(record, kinds)[name] for name in "xy")

    with eight.scope():
        model, twin = one_input(), one_input()
        twin.set_weights(model.get_weights())
    with tempfile.TemporaryDirectory() as folder:
        with tf.io.TFRecordWriter(f"{folder}/a.tfrec") as writer:
            for x, y in zip(X[:16], Y[:16], strict=True):
                example = tf.train.Example()
                example.features.feature["x"].float_list.value.extend(x)
                example.features.feature["y"].int64_list.value.append(y)
                writer.write(example.SerializeToString())
        records = tf.data.TFRecordDataset(f"{folder}/a.tfrec").map(parse, tf.data.AUTOTUNE)
        options = {"epochs": 2, "shuffle": False, "verbose": 0}
        eight.fit(model, records.repeat().batch(8).prefetch(tf.data.AUTOTUNE), steps_per_epoch=2, **options)
    eight.fit(twin, X[:16], Y[:16], 8, **options)
    assert_close(model.get_weights(), twin.get_weights())

    cpus, shown = tf.config.list_physical_devices("CPU"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.config, "get_visible_devices", lambda: [*cpus, tf.config.PhysicalDevice("0", "TPU")])
        patch.setattr(tf.config, "set_visible_devices", shown.append)
        kit.keras.setup("jax")
    assert shown == [cpus]


routes.runtimes += [eight, one]
run_cases(routes, habits, sharded, sys.modules[__name__], then=compiled.cleanup)
