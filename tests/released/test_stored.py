"""What 4dcb11f stored still opens. The files come from write.py, and must never be made again."""

import importlib
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import kit
from kit.cli import main
from kit.runtime.machine import Machine
from kit.runtime.report import Report

STORED = Path(__file__).with_name("stored")
REACHED = json.loads((STORED / "reached.json").read_text())


@pytest.fixture
def programs():
    pytest.importorskip("torch")
    return importlib.import_module("tests.released.programs")


@pytest.mark.parametrize("source", ["serial", "worker", "multiprocess", "launch"])
def test_a_snapshot_from_the_middle_of_an_epoch_resumes_to_the_same_end(programs, tmp_path, source):
    train = partial(programs.train, source=source, out=tmp_path, resume_from=STORED / source)
    if source == "launch":
        ended = kit.pytorch.launch(train, 2, device="cpu", precision="fp32")
    else:
        ended = train(kit.pytorch.Accelerator("cpu", "fp32"))
    # Close and not equal, because another processor rounds differently.
    assert ended["weights"] == pytest.approx(REACHED[source]["weights"], abs=1e-4)
    for row, expected in zip(ended["log"], REACHED[source]["log"], strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_an_accelerators_state_restores_the_loss_scale_and_the_generators(programs):
    ended, expected = programs.own_loop(STORED / "accelerator.pt", resume=True), REACHED["own_loop"]
    assert ended["scaler"] == expected["scaler"]
    assert ended["draws"] == expected["draws"]
    assert ended["weights"] == pytest.approx(expected["weights"], abs=2e-3)


def test_finished_folds_are_not_trained_again(tmp_path):
    folder = shutil.copytree(STORED / "folds", tmp_path / "folds")
    result = kit.data.cross_validate(lambda fold: pytest.fail("trained"), np.arange(12) % 3, 2, folder=folder)
    np.testing.assert_array_equal(result.out_of_fold, np.arange(12) / 2)
    np.testing.assert_array_equal(result.test, [1.5] * 3)


def typed_keys(value, path=""):
    """Each path into a JSON value, with the type found there."""
    inside = (
        value.items()
        if isinstance(value, dict)
        else [("[]", x) for x in value]
        if isinstance(value, list)
        else []
    )
    return {(path, type(value).__name__)}.union(*(typed_keys(x, f"{path}/{key}") for key, x in inside))


@pytest.mark.parametrize("name", ["broken-jax-replaced-libtpu", "broken-p100"])
def test_the_doctors_json_opens_and_keeps_its_keys(name):
    stored = json.loads((STORED / f"doctor-{name}.json").read_text())
    today = json.loads(Report(Machine.from_record(stored["machine"])).to_json())
    assert typed_keys(stored) <= typed_keys(today)
    assert {each["code"] for each in stored["findings"]} <= {each["code"] for each in today["findings"]}


def test_the_porters_json_keeps_its_keys(capsys):
    pytest.importorskip("libcst")
    pytest.importorskip("ruff")
    assert main(["port", str(STORED / "gpu.ipynb"), "--json"]) == 0
    stored = json.loads((STORED / "port.json").read_text())
    assert typed_keys(stored) <= typed_keys(json.loads(capsys.readouterr().out))


def test_a_bundle_runs_on_the_kit_inside_it(tmp_path, capfd):
    pytest.importorskip("nbclient")
    bundle = shutil.copy(STORED / "bundle.ipynb", tmp_path)
    assert main(["run", str(bundle), "--report", str(tmp_path / "report.html")]) == 0
    said = capfd.readouterr().out
    assert "kit 0.1.0 from" in said
    assert kit.__file__ not in said


def test_bundling_a_bundle_again_replaces_its_kit_and_keeps_the_rest(tmp_path):
    nbformat = pytest.importorskip("nbformat")
    assert main(["bundle", str(STORED / "bundle.ipynb"), "-o", str(tmp_path / "bundle.ipynb")]) == 0
    old, new = (nbformat.read(folder / "bundle.ipynb", 4).cells for folder in (STORED, tmp_path))
    assert new[0].source != old[0].source
    assert new[1:] == old[1:]
