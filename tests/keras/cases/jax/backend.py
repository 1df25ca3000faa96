"""JAX on eight CPU devices and on one."""

import signal

import jax
import keras
import numpy as np
import pytest
from keras import distribution, layers

import kit
from kit.errors import KitError
from tests.keras.cases.models import X, Y, assert_close, classifier, one_device, one_input, twins
from tests.keras.worker import on


@on("jax")
def case_announces_the_devices(several):
    assert str(several) == "Keras on JAX, 8 CPU devices (no accelerator), fp32"
    assert (several.device_count, several.accelerated) == (8, False)
    assert isinstance(keras.distribution.distribution(), keras.distribution.DataParallel)


@on("jax_with_others")
def case_jax_s_own_variable_chooses_jax_and_its_devices(several):
    assert (several.backend, several.device_count) == ("jax", 8)


@on("jax")
def case_every_device_gets_its_own_rows_even_of_an_odd_batch(several):
    replicated = []

    def spy(rows):
        if rows.shape[0] == 13:
            jax.debug.inspect_array_sharding(
                rows, callback=lambda s: replicated.append(s.is_fully_replicated)
            )
        return rows

    with several.scope():
        model = classifier(keras.layers.Lambda(spy, output_shape=(4,)))
    several.evaluate(model, X[:13], Y[:13])
    assert replicated == [False]


@on("jax")
def case_an_interrupt_inside_a_step_keeps_that_step(several):
    model, plain = twins(classifier)
    options = {"batch_size": 8, "shuffle": False, "verbose": 0}
    several.fit(model, X[:8], Y[:8], **options)
    step = model.train_function.compiled

    def interrupted(*arguments):
        result = step(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    model.train_function.compiled = interrupted
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    with pytest.raises(KeyboardInterrupt):
        several.fit(model, X, Y, **options)
    with one_device():
        plain.fit(X[:8], Y[:8], epochs=2, **options)
    assert_close(model.get_weights(), plain.get_weights())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@on("jax")
def case_missing_devices_are_errors():
    for device, message in [("tpu", "has none"), ("cuda", "cannot use the GPU")]:
        with pytest.raises(kit.errors.KitError, match=message):
            kit.keras.setup(device=device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPU_NUM_DEVICES", "16")
        with pytest.raises(kit.errors.KitError, match="already started with 8 CPU devices"):
            kit.keras.setup()


@on("jax")
def case_setup_refuses_a_jax_that_keeps_stale_weights(patch):
    patch.setattr("kit.runtime.xnnpack.is_faulty", lambda package: True)
    patch.setattr("kit.keras.jax.backend._switch_xnnpack_off", lambda: None)
    kit.keras.setup()
    patch.setattr("kit.keras.jax.backend._keeps_stale_weights", lambda device: True)
    with pytest.raises(KitError, match=r"weights of the first step.*Restart the session"):
        kit.keras.setup()


@on("jax")
def case_a_second_setup_does_not_wrap_the_single_batch_methods_again():
    before = keras.Model.predict_on_batch
    kit.keras.setup()
    assert keras.Model.predict_on_batch is before


@on("jax")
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


@on("jax")
def case_a_users_distribution_is_kept_or_named(one, several):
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


@on("jax_with_others")
def case_tfrecords_feed_eight_devices_and_tensorflow_is_kept_off_the_chip(several, folder):
    tf = pytest.importorskip("tensorflow")

    def parse(record):
        kinds = {"x": tf.io.FixedLenFeature([5], tf.float32), "y": tf.io.FixedLenFeature([], tf.int64)}
        return tuple(tf.io.parse_single_example(record, kinds)[name] for name in "xy")

    with several.scope():
        model, twin = one_input(), one_input()
        twin.set_weights(model.get_weights())
    with tf.io.TFRecordWriter(f"{folder}/a.tfrec") as writer:
        for x, y in zip(X[:16], Y[:16], strict=True):
            example = tf.train.Example()
            example.features.feature["x"].float_list.value.extend(x)
            example.features.feature["y"].int64_list.value.append(y)
            writer.write(example.SerializeToString())
    records = tf.data.TFRecordDataset(f"{folder}/a.tfrec").map(parse, tf.data.AUTOTUNE)
    options = {"epochs": 2, "shuffle": False, "verbose": 0}
    several.fit(model, records.repeat().batch(8).prefetch(tf.data.AUTOTUNE), steps_per_epoch=2, **options)
    several.fit(twin, X[:16], Y[:16], 8, **options)
    assert_close(model.get_weights(), twin.get_weights())

    cpus, shown = tf.config.list_physical_devices("CPU"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.config, "get_visible_devices", lambda: [*cpus, tf.config.PhysicalDevice("0", "TPU")])
        patch.setattr(tf.config, "set_visible_devices", shown.append)
        kit.keras.setup("jax")
    assert shown == [cpus]
