"""What 161f84c stored still opens. The files must never be made again."""

import importlib
import json
import shutil
from pathlib import Path

import pytest

from kit.display import remembered
from kit.errors import KitError
from kit.runtime.packages import installed_version
from tests.isolated import run_python
from tests.keras.worker import CHOICES

STORED = Path(__file__).with_name("stored") / "161f84c"
REACHED = json.loads((STORED / "reached.json").read_text())


@pytest.fixture
def programs():
    pytest.importorskip("torch")
    return importlib.import_module("tests.released.programs_161f84c")


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / "moved")


@pytest.mark.parametrize("name", ["loop", "trainer", "folds", "position"])
def test_a_run_that_was_cut_off_reaches_the_same_end_and_stays_finished(programs, copy, name):
    folder = copy(name)
    # Cutting at an earlier iteration would end a run that had started anew.
    cut = None if name in ("position", "folds") else 3
    for _ in range(2):
        assert getattr(programs, name)(folder, cut) == pytest.approx(REACHED[name], abs=1e-4)


def test_the_folds_resume_and_say_what_they_could_not_compare(programs, copy, capsys):
    programs.folds(copy("folds"))
    said = capsys.readouterr().out
    assert "Fold 1 of 2 is already finished" in said
    assert "checkpoint-4.pt: in epoch 2" in said
    assert said.count("Not compared") == 2


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("loop", {"lr": 0.01}, "lr was 0.05 and is now 0.01"),
        ("loop", {"rows": list(range(22, -1, -1))}, "the data has other contents"),
        ("trainer", {"lr": 0.01}, "lr was 0.05 and is now 0.01"),
    ],
)
def test_what_it_recorded_is_still_compared(programs, copy, name, change, message):
    with pytest.raises(KitError, match=message):
        getattr(programs, name)(copy(name), **change)


def test_an_epoch_that_4dcb11f_began_on_a_distributed_samplers_share_ends_as_it_would_have(programs, copy):
    ended = programs.distributed_sampler(copy("../distributed_sampler"), cut=3)
    assert ended == pytest.approx(REACHED["distributed_sampler"], abs=1e-4)


KERAS = """
import json, sys, pytest
from pathlib import Path
from tests.released.keras_161f84c import X, kit, train
changes = {"rate was 0.05": {"lr": 0.01}, "was 0.3": {"dropout": 0.5}, "x has other": {"x": -X}}
for words, change in changes.items():
    with pytest.raises(kit.errors.KitError, match=words):
        train(Path(sys.argv[1]), **change)
print(json.dumps(train(Path(sys.argv[1]))))
"""


@pytest.mark.skipif(
    not (installed_version("keras") and installed_version("jax")), reason="needs Keras on JAX"
)
def test_a_keras_run_resumes_with_its_best_model_and_is_still_compared(copy):
    done = run_python("-c", KERAS, copy("keras"), **dict.fromkeys(CHOICES))
    assert done.returncode == 0, done.stderr
    ended, steps = json.loads(done.stdout.splitlines()[-1])
    assert (ended, steps) == (pytest.approx(REACHED["keras"], abs=1e-4), 8)
    assert "missing or has changed" not in done.stderr


def test_a_saved_form_keeps_its_values(tmp_path, monkeypatch):
    shutil.copy(STORED / "kit-forms.json", tmp_path / remembered.FILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JPY_SESSION_NAME", raising=False)
    assert remembered.Remembered({"epochs": 3, "augment": ["no", "crop"]}).changes() == {"epochs": "7"}
