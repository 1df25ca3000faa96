"""A second process loads the programs that the first one compiled."""

from importlib.util import find_spec

import pytest

from tests.isolated import run_python

PROGRAM = """
import sys
sys.modules["tensorflow"] = None
import kit
kit.keras.setup("jax", device="cpu")
import jax
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
print(jax.jit(lambda x: x * 3)(2.0), "/jax/compilation_cache/cache_hits" in events)
"""


@pytest.mark.skipif(not (find_spec("keras") and find_spec("jax")), reason="needs keras and jax")
def test_a_restarted_kernel_does_not_compile_again(tmp_path):
    variables = {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    runs = [run_python("-c", PROGRAM, JAX_COMPILATION_CACHE_DIR=None, **variables) for _ in range(2)]
    assert [run.stdout for run in runs] == ["6.0 False\n", "6.0 True\n"], runs[-1].stderr
    assert any((tmp_path / "kit/jax").iterdir())
