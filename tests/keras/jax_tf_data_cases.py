"""JAX fed by tf.data, on the devices that JAX's own variable asks for."""

import os
import sys

import kit
from tests.keras.worker import run_cases

os.environ["JAX_NUM_CPU_DEVICES"] = "8"


def case_tf_data():
    runtime = kit.keras.setup()
    from tests.keras import exact

    assert (runtime.backend, runtime.device_count) == ("jax", 8)
    exact.runtime = runtime
    exact.with_tf_data()


run_cases(sys.modules[__name__])
