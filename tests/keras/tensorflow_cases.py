"""TensorFlow mirrored over two CPU devices, then with its default strategy, then a remote address."""

import os
import socket
import sys

import pytest

import kit
from kit.errors import KitError
from tests.keras.worker import run_cases

os.environ.update(KIT_DEVICE="xla", CPU_NUM_DEVICES="2")
runtime = kit.keras.setup("tensorflow")

import tensorflow as tf  # noqa: E402

from tests.keras import exact  # noqa: E402


def case_mirrors_the_devices():
    assert str(runtime) == "Keras on TensorFlow, 2 CPU devices (no accelerator), fp32"
    with runtime.scope():
        assert isinstance(tf.distribute.get_strategy(), tf.distribute.MirroredStrategy)


def case_tf_data():
    exact.with_tf_data()


def case_one_device_uses_the_default_strategy():
    exact.runtime = kit.keras.setup(device="cpu")
    with exact.runtime.scope():
        assert not tf.distribute.has_strategy()
    exact.with_grouped_steps()


def case_connects_to_colab_tpu_addr():
    """Last, because connecting changes the whole process. The server is TensorFlow's own, without a TPU."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    os.environ["COLAB_TPU_ADDR"] = address
    server = tf.distribute.Server({"worker": [address]}, job_name="worker")
    with pytest.raises(KitError, match=f"(?s)grpc://{address}.*TPUs not found in the cluster"):
        kit.keras.setup("tensorflow")
    assert any("/job:worker" in device.name for device in tf.config.list_logical_devices())
    del server


exact.runtime = runtime
run_cases(exact, sys.modules[__name__])
