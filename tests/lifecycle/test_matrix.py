"""Every rule of the life cycle for every way of training."""

from importlib.util import find_spec

import pytest

from tests.isolated import Worker
from tests.lifecycle import rules

CHOICES = ("KIT_DEVICE", "KERAS_BACKEND", "CPU_NUM_DEVICES", "JAX_NUM_CPU_DEVICES", "COLAB_TPU_ADDR")
ON_TORCH = [(driver, rule) for driver, named in rules.RULES.items() if driver != "Keras" for rule in named]


@pytest.mark.parametrize(("driver", "rule"), ON_TORCH)
def test_pytorch(driver, rule):
    pytest.importorskip("torch")
    rules.check(driver, rule)


@pytest.fixture(scope="module")
def on_keras(tmp_path_factory):
    # The cache lets equal models share their compiled steps.
    cache = str(tmp_path_factory.mktemp("compiled"))
    return Worker(
        **dict.fromkeys(CHOICES),
        JAX_COMPILATION_CACHE_DIR=cache,
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )


@pytest.mark.skipif(not (find_spec("keras") and find_spec("jax")), reason="needs keras and jax")
@pytest.mark.parametrize("rule", rules.RULES["Keras"])
def test_keras(on_keras, rule):
    on_keras.run(rules.check_without_tensorflow, "Keras", rule)
