"""Runs everything under `cases/`. The tests are in one file, so that they share one worker of each kind."""

import shutil
from functools import cache
from importlib.util import find_spec

import pytest

from tests.isolated import run_python
from tests.keras.worker import KINDS, KerasWorker, find_cases


def needs(*packages):
    missing = [package for package in ("keras", *packages) if find_spec(package) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def on(kind, *values, name=None):
    backend = "tensorflow" if kind == "tensorflow" else "jax"
    return pytest.param(kind, *values, marks=needs(backend), id=f"{kind}-{name}" if name else kind)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Each worker starts when it is first called."""
    compiled = tmp_path_factory.mktemp("compiled")
    return {kind: KerasWorker(kind, compiled) for kind in KINDS}


@pytest.fixture(scope="module")
def killed(workers, tmp_path_factory):
    """Return a function that gives a new copy of a run's folder as SIGKILL left it."""

    @cache
    def run(kind):
        folder = tmp_path_factory.mktemp(kind)
        with pytest.raises(AssertionError, match="killed by SIGKILL"):
            workers[kind].call("resume.killed.until_killed", place=folder)
        return folder

    return lambda kind: shutil.copytree(run(kind), tmp_path_factory.mktemp(kind) / "run")


@pytest.fixture(scope="module")
def uninterrupted(workers, tmp_path_factory):
    @cache
    def run(kind):
        folder = tmp_path_factory.mktemp("whole")
        return workers[kind].call("resume.killed.until_the_end", runtime="several", place=folder)["left"]

    return run


def resume(worker, runtime, folder):
    result = worker.call("resume.killed.until_the_end", runtime=runtime, place=folder)
    assert result["first"] == (2, 4)
    assert "checkpoint-16.npz: in epoch 3, at iteration 16" in result["said"]
    assert result["left"]["epochs"] == [0, 1, 2, 3, 4]
    return result["left"]


# This comes first, so that the workers that it kills have not yet traced what later cases use again.
@pytest.mark.parametrize("kind", [on("jax"), on("tensorflow")])
def test_a_killed_run_ends_bit_for_bit_as_a_whole_one(workers, killed, uninterrupted, kind):
    assert resume(workers[kind], "several", killed(kind)) == uninterrupted(kind)


@needs("jax", "tensorflow")
def test_a_run_from_jax_goes_on_with_tensorflow(workers, killed, uninterrupted):
    resumed, whole = resume(workers["tensorflow"], "one", killed("jax")), uninterrupted("jax")
    # The back ends draw other dropout masks, but EarlyStopping returns to weights from before the move.
    assert resumed["variables"][:6] == whole["variables"][:6]
    assert resumed["history"]["loss"][:2] == whole["history"]["loss"][:2]


@pytest.mark.parametrize(("kind", "case"), [on(kind, case, name=case) for kind, case in find_cases()])
def test_case(workers, kind, case):
    workers[kind].call(case)


@needs("tensorflow")
def test_setup_connects_to_colab_tpu_addr(workers):
    workers["tensorflow"].call("tensorflow.backend.connect_to_colab_tpu_addr")
    workers["tensorflow"].stop()


# Keras imports these libraries if it can, which takes longer than the scripts below.
QUICK_START = "import sys; sys.modules.update(sklearn=None, pandas=None, matplotlib=None)"
LEFT_OPEN = """
import sys, kit
if sys.argv[1] == "jax":
    sys.modules["tensorflow"] = None
runtime = kit.keras.setup(sys.argv[1], device="xla")
outer, inner = runtime.scope(), runtime.scope()
outer.__enter__()
inner.__enter__()
"""


@pytest.mark.parametrize("backend", [on("jax"), on("tensorflow")])
def test_a_script_may_end_with_scopes_open(backend):
    done = run_python("-c", QUICK_START + LEFT_OPEN, backend, CPU_NUM_DEVICES="2")
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


WIDE_LAYER = """
import sys, numpy as np, kit
sys.modules["tensorflow"] = None
{before}
runtime = kit.keras.setup("jax", device="cpu")
import keras
model = keras.Sequential([keras.Input((784,)), keras.layers.Dense(512, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(0.1), "mse")
x, y = np.ones((128, 784), "float32"), np.ones((128, 512), "float32")
losses = runtime.fit(model, x, y, batch_size=128, epochs=4, verbose=0).history["loss"]
print(np.allclose(losses, (1 - 0.2 * 785 / 512) ** (2 * np.arange(4)), rtol=1e-3))
"""


@needs("jax")
def test_a_wide_layer_on_the_cpu_trains_on_its_updated_weights():
    done = run_python("-c", QUICK_START + WIDE_LAYER.format(before=""), XLA_FLAGS=None)
    assert done.stdout == "True\n", done.stderr


@needs("jax")
def test_if_jax_ran_before_setup_training_is_right_or_setup_refuses():
    done = run_python(
        "-c", QUICK_START + WIDE_LAYER.format(before="import jax; jax.numpy.ones(2) + 1"), XLA_FLAGS=None
    )
    assert done.stdout == ("" if "KitError: On this CPU, a bug" in done.stderr else "True\n"), done.stderr
