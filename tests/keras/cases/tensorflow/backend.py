"""TensorFlow mirrored over two CPU devices, with its default strategy, and at a remote address."""

import atexit
import gc
import io
import logging
import os
import socket

import keras
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.eager.polymorphic_function import polymorphic_function

import kit
from kit.errors import KitError
from tests.keras.cases.models import X
from tests.keras.worker import on


@on("tensorflow")
def case_mirrors_the_devices(several):
    assert str(several) == "Keras on TensorFlow, 2 CPU devices (no accelerator), fp32"
    with several.scope():
        assert isinstance(tf.distribute.get_strategy(), tf.distribute.MirroredStrategy)


@on("tensorflow")
def case_one_device_uses_the_default_strategy(one):
    with one.scope():
        assert not tf.distribute.has_strategy()


@on("tensorflow")
def case_several_models_give_no_retracing_warning(one):
    def trace_six_times(model_or_function):
        said = io.StringIO()
        tf.get_logger().addHandler(handler := logging.StreamHandler(said))
        for size in range(6):
            model_or_function(size + 1)
        tf.get_logger().removeHandler(handler)
        return said.getvalue()

    def predict(rows):
        one.predict(keras.Sequential([keras.Input((5,)), layers.ReLU()]), X[:rows])

    with pytest.MonkeyPatch.context() as patch:  # TensorFlow warns twice at most, and may have by now.
        patch.setattr(polymorphic_function, "FREQUENT_TRACING_WARNING_MAX_WARNING_PER_DETECTOR", 1000)
        assert trace_six_times(predict) == ""
        assert "retracing" in trace_six_times(tf.function(lambda number: number))


@on("tensorflow")
def case_conflicts_are_named(several, one):
    with pytest.raises(KitError, match="cannot shard weights on TensorFlow"):
        several.scope(shard_weights=True).__enter__()
    with one.scope(shard_weights=True):
        assert not tf.distribute.has_strategy()
    with (
        tf.distribute.OneDeviceStrategy("CPU:0").scope(),
        pytest.raises(KitError, match="your own OneDevice"),
    ):
        several.scope().__enter__()


def connect_to_colab_tpu_addr():
    """Connecting changes the whole process. The server is TensorFlow's own, without a TPU."""
    atexit.register(os._exit, 0)  # A normal exit would wait for the server, which cannot be stopped.
    gc.freeze()  # Connecting collects garbage, and freeing the iterators of earlier cases is slow.
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    os.environ["COLAB_TPU_ADDR"] = address
    server = tf.distribute.Server({"worker": [address]}, job_name="worker")
    with pytest.raises(KitError, match=f"(?s)grpc://{address}.*TPUs not found in the cluster"):
        kit.keras.setup("tensorflow")
    assert any("/job:worker" in device.name for device in tf.config.list_logical_devices())
    del server
