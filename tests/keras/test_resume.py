import json
import shutil
import signal

import pytest

from tests.isolated import run_python
from tests.keras.test_backends import needs
from tests.keras.worker import case_names


def session(backend, cores, folder, *then):
    done = run_python("-m", "tests.keras.killed", backend, cores, folder, *then)
    is_killed = then == ("kill",)
    assert done.returncode == (-signal.SIGKILL if is_killed else 0), done.stderr[-4000:]
    return None if is_killed else json.loads(done.stdout.splitlines()[-1])


def assert_went_on(result):
    assert result["first"] == [2, 4]
    assert "checkpoint-16.npz: in epoch 3, at iteration 16" in result["said"]
    assert result["resumed"]["epochs"] == [0, 1, 2, 3, 4]


@pytest.fixture(scope="module")
def on_jax(tmp_path_factory):
    """A run on eight devices as SIGKILL left it, and what became of it."""
    folder = tmp_path_factory.mktemp("jax")
    session("jax", 8, folder / "run", "kill")
    shutil.copytree(folder / "run", folder / "copy")
    return folder / "copy", session("jax", 8, folder / "run", "compare")


@needs("jax")
def test_a_killed_run_on_jax_ends_bit_for_bit_as_a_whole_one(on_jax):
    _, result = on_jax
    assert_went_on(result)
    assert result["resumed"] == result["whole"]


@needs("tensorflow")
def test_a_killed_run_on_tensorflow_ends_bit_for_bit_as_a_whole_one(tmp_path):
    session("tensorflow", 2, tmp_path / "run", "kill")
    result = session("tensorflow", 2, tmp_path / "run", "compare")
    assert_went_on(result)
    assert result["resumed"] == result["whole"]


@needs("jax", "tensorflow")
def test_a_run_from_jax_goes_on_with_tensorflow(on_jax):
    folder, expected = on_jax
    result = session("tensorflow", 1, folder)
    assert_went_on(result)
    # The back ends draw other dropout masks, but EarlyStopping returns to weights from before the move.
    assert result["resumed"]["variables"][:6] == expected["whole"]["variables"][:6]
    assert result["resumed"]["history"]["loss"][:2] == expected["whole"]["history"]["loss"][:2]


@needs("jax")
@pytest.mark.parametrize(
    "case",
    case_names("resume_cases")
    + case_names("resume_stories")
    + case_names("resume_identity")
    + case_names("resume_on_jax"),
)
def test_jax(check, case):
    check("resume_on_jax", case)


@needs("tensorflow")
@pytest.mark.parametrize("case", case_names("resume_cases") + case_names("resume_on_tensorflow"))
def test_tensorflow(check, case):
    check("resume_on_tensorflow", case)
