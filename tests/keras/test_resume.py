import json
import signal

import numpy as np
import pytest

from tests.isolated import run_python
from tests.keras.test_backends import needs
from tests.keras.worker import case_names, check


def session(*arguments):
    done = run_python("-m", "tests.keras.killed", *arguments)
    assert done.returncode == (-signal.SIGKILL if len(arguments) > 3 else 0), done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None


@pytest.mark.parametrize(
    ("backend", "cores"),
    [pytest.param("jax", 8, marks=needs("jax")), pytest.param("tensorflow", 2, marks=needs("tensorflow"))],
)
def test_a_killed_run_ends_bit_for_bit_as_a_whole_one(backend, cores, tmp_path):
    session(backend, cores, tmp_path / "run", 3, 1)  # its checkpoint is from before the last epoch's end
    result = session(backend, cores, tmp_path / "run")
    assert result["first"] == [2, 4]
    assert "checkpoint-16.npz, at step 5 of epoch 3" in result["said"]
    assert result["whole"]["epochs"] == [0, 1, 2, 3, 4]
    assert result["resumed"] == result["whole"]


@needs("jax", "tensorflow")
def test_a_run_moves_between_devices_and_back_ends(tmp_path):
    session("tensorflow", 1, tmp_path / "run", 0, 5)
    session("jax", 8, tmp_path / "run", 3, 1)
    result = session("jax", 1, tmp_path / "run")
    resumed, whole = result["resumed"], result["whole"]
    assert (result["first"], resumed["epochs"]) == ([2, 4], whole["epochs"])
    assert resumed["history"]["learning_rate"] == whole["history"]["learning_rate"]
    # The back ends draw other weights and dropout masks from a seed, so only the counters are equal.
    counters = [
        [each for each in run["variables"] if np.asarray(each).dtype.kind == "i"] for run in (resumed, whole)
    ]
    assert counters[0] == counters[1] != []


@needs("jax")
@pytest.mark.parametrize("case", case_names("resume_cases") + case_names("resume_stories"))
def test_jax(case):
    check("resume_on_jax", case)


@needs("tensorflow")
@pytest.mark.parametrize("case", case_names("resume_cases") + case_names("resume_on_tensorflow"))
def test_tensorflow(case):
    check("resume_on_tensorflow", case)
