from importlib.util import find_spec

import pytest

from tests.isolated import run_python


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_each_image_gets_its_own_move_in_training_only_without_retracing(backend):
    if not (find_spec("keras") and find_spec(backend)):
        pytest.skip(f"needs keras and {backend}")
    done = run_python("-m", "tests.keras.augmenting", backend, KIT_DEVICE="xla", CPU_NUM_DEVICES="2")
    assert done.returncode == 0, done.stderr[-4000:]
    assert "retracing" not in done.stderr
