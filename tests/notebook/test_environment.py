import sys
from pathlib import Path

import pytest

from kit.notebook import environment
from kit.notebook.environment import RunOptions, run_environment
from tests.notebook.helpers import notebook_of

TORCH = notebook_of("from kit.pytorch import Accelerator", kit={"device": "xla", "cores": 8})
KERAS = notebook_of("kit.keras.setup()", kit={"device": "xla", "cores": 8})
EIGHT_CPU_CORES = {"KIT_DEVICE": "xla", "CPU_NUM_DEVICES": "8", "PJRT_DEVICE": "CPU"}


@pytest.fixture
def chosen(monkeypatch):
    def variables(notebook=TORCH, *, tpu=None, gpus=(), has=("torch_xla", "jax"), inherited=(), **options):
        monkeypatch.setattr(environment, "find_tpu", lambda: tpu)
        monkeypatch.setattr(environment, "find_gpus", lambda: gpus)
        monkeypatch.setattr(environment, "find_spec", has.__contains__)
        found = run_environment(notebook, RunOptions(**options), dict(inherited))
        assert found.pop("KIT_PLAIN") == "1"
        assert found.pop("PATH").startswith(str(Path(sys.executable).parent))
        return {name: value for name, value in found.items() if not name.startswith("PYTHON")}

    return variables


def test_the_simulated_device_is_used_without_an_accelerator(chosen):
    assert chosen() == EIGHT_CPU_CORES
    assert chosen(notebook_of("1")) == {}


def test_each_framework_needs_its_own_library(chosen):
    assert chosen(TORCH, has=("jax",)) == {}
    assert chosen(KERAS, has=("jax",)) == EIGHT_CPU_CORES
    assert chosen(KERAS, has=("torch_xla",)) == {}


def test_a_notebook_that_only_sets_torch_up_needs_torch_xla_too(chosen):
    notebook = notebook_of('kit.setup("torch")')
    notebook.metadata = TORCH.metadata
    assert chosen(notebook, has=("jax",)) == {}
    assert chosen(notebook, has=("torch_xla",)) == EIGHT_CPU_CORES


def test_real_hardware_gets_no_simulated_device_variables(chosen):
    assert chosen(tpu="v5e") == {}
    assert chosen(gpus=["T4"]) == {}
    assert chosen(tpu="v5e", device="xla") == {"KIT_DEVICE": "xla"}
    with pytest.raises(ValueError, match="has a TPU"):
        chosen(tpu="v5e", cores=8)


def test_options_beat_variables_which_beat_the_simulated_device(chosen):
    assert chosen(inherited={"KIT_DEVICE": "cpu"}) == {"KIT_DEVICE": "cpu"}
    assert chosen(inherited={"KIT_DEVICE": ""}) == EIGHT_CPU_CORES
    assert chosen(inherited={"KIT_DEVICE": "cuda"}, device="cpu") == {"KIT_DEVICE": "cpu"}
    assert chosen(inherited={"CPU_NUM_DEVICES": "2"})["CPU_NUM_DEVICES"] == "2"
    assert chosen(inherited={"CPU_NUM_DEVICES": "2"}, cores=4)["CPU_NUM_DEVICES"] == "4"


def test_cores_mean_xla(chosen):
    assert chosen(notebook_of("1"), cores=8, gpus=["T4"]) == EIGHT_CPU_CORES
    with pytest.raises(ValueError, match="--device xla"):
        chosen(device="cpu", cores=8)


def test_other_options_and_a_relative_data_folder(chosen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = chosen(notebook_of("1"), full=True, max_steps=5, inherited={"KIT_DATA": "data"})
    assert found == {"KIT_FULL": "1", "KIT_MAX_STEPS": "5", "KIT_DATA": str(tmp_path / "data")}
