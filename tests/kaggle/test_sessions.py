"""Runs from end to end: the real kagglesdk, and a loopback server that executes what is pushed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kit.cli import main
from tests.kaggle.programs import DATA, FRAMEWORKS, IMPORTS, notebook, output, run
from tests.kaggle.server import USER
from tests.notebook.helpers import ROOT, call

COUNT = "value = count(kit.Checkpoints.named('a'), 25)"
KEEP = "Path('value').write_text(str(value))"


def status(version):
    return json.loads((version.root / "working/kit-status.json").read_text())


def iterations(server):
    return [[run["iteration"] for run in status(each)["runs"].values()] for each in server.versions]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_three_sessions_end_bit_for_bit_as_one_run(server, name):
    pytest.importorskip("keras" if name == "keras" else "torch")
    cells = DATA, FRAMEWORKS[name], "np.save('result.npy', result)"
    server.runner = "kernel" if name == "folds" else "shell"
    notebook(*cells)
    assert (run(), len(server.versions)) == (0, 3)
    whole = call("-c", "\n".join(cells), cwd=".", PYTHONPATH=str(ROOT))
    assert whole.returncode == 0, whole.stderr
    assert (output(3) / "result.npy").read_bytes() == Path("result.npy").read_bytes()


def test_a_stage_that_builds_on_an_unfinished_one_waits_for_its_session(server, capsys):
    stages = f"""\
from __future__ import annotations
value: Unknown = count(kit.Checkpoints.named("b"), 5, start=count(kit.Checkpoints.named("a"), steps))
assert value == {pow(3, 17, 10007)}
value + 1"""
    notebook(IMPORTS, "steps = kit.display.settings_form(steps=1).steps", stages, KEEP)
    server.quota_hours = 8  # That is seven steps, where Kaggle's own limit would allow eleven.
    server.fault = lambda method: (
        "lost" if server.calls[-3:].count(method) == 1 and "Logs" in method else None
    )
    assert run("--accelerator", "gpu", "--set", "steps=12") == 0
    assert iterations(server) == [[7], [12, 2], [12, 5]]
    assert int((output(3) / "value").read_text()) == pow(3, 17, 10007)
    assert not (server.versions[1].root / "working/value").exists()
    said = capsys.readouterr().out
    assert (said.count("This error is ignored"), f": {pow(3, 17, 10007) + 1}\n" in said) == (2, True)
    assert said.count("This cell is skipped") == said.count("The time budget is used up") == 2
    assert (
        "Session 1 on Tesla T4, Tesla T4: out of time.\n  runs/a/run-1: out of time at iteration 7 (7 of"
        in said
    )


def test_a_session_without_its_accelerator_fails_at_once(server, capsys):
    server.is_verified = False
    notebook(IMPORTS, COUNT)
    assert (run("--accelerator", "tpu"), iterations(server)) == (1, [[]])
    assert "bundled for a TPU, but Kaggle gave this session no accelerator" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("import os\nos.environ['COLAB_TPU_ADDR']", "Fix"),
        ("import os\nos._exit(9)", "This cell was running"),
    ],
    ids=["error", "crash"],
)
def test_a_failed_session_shows_its_cell_and_the_explanation(server, capsys, cell, message):
    notebook("x = 1", cell, "x = 2")
    assert (run(), len(server.versions)) == (1, 1)
    said = capsys.readouterr().err
    assert f"    import os\n    {cell.splitlines()[1]}\n" in said
    assert message in said


def test_a_continuing_session_refuses_to_start_from_step_0(server, capsys):
    notebook(IMPORTS, COUNT)
    assert run("--sessions", "1") == 1
    notebook(IMPORTS, COUNT.replace("'a'", "'renamed'"))
    assert run() == 1
    assert "should continue runs/a/run-1, but the run in" in capsys.readouterr().err
    notebook(IMPORTS, COUNT)
    shutil.rmtree(working := server.versions[0].root / "working")
    working.mkdir()
    assert run() == 1
    assert "The output of the previous session is not attached" in capsys.readouterr().err
    assert [status(each)["runs"] for each in server.versions[1:]] == [{}, {}]


def test_a_second_notebook_predicts_a_hidden_test_set_from_the_folds(server, tmp_path):
    (contest := tmp_path / "contest").mkdir()
    server.inputs["contest"] = contest
    np.save(contest / "test.npy", [1.0, 2.0])
    train = """
def train_fold(fold):
    weight = count(fold.checkpoints, 5, start=fold.number)
    np.save(fold.folder / "model.npy", weight)
    return fold.validation * 1.0

kit.data.cross_validate(train_fold, [0, 1] * 3, 3, folder=kit.Checkpoints.named("cv"))"""
    predict = """
test = np.load(kit.data.find_attached("contest") / "test.npy")
files = sorted((kit.data.find_attached("train-kit-b") / "runs/cv/run-1").glob("fold-*/model.npy"))
np.save("submission.npy", np.mean([np.load(file) * test for file in files], axis=0))"""
    notebook(f"{IMPORTS}\nimport numpy as np", train)
    assert (run("--competition", "contest"), len(server.versions)) == (0, 2)
    np.save(contest / "test.npy", [1.0, 2.0, 3.0])
    notebook("import kit\nimport numpy as np", predict, name="predict")
    assert run("--competition", "contest", "--notebook", f"{USER}/train-kit-b", name="predict") == 0
    assert np.load(output(1, "predict") / "submission.npy").tolist() == [486, 972, 1458]
    assert server.versions[-1].push["enableInternet"] is False


CLIENT = """
import sys
from kagglesdk import kaggle_env
kaggle_env._env_to_endpoint = {kaggle_env.KaggleEnv.TEST: sys.argv[1]}
from kit.cli import main
from kit.kaggle import job
job.POLL_SECONDS = 0.05
sys.exit(main(["kaggle", "run", "train.ipynb", "--sessions", "20"]))
"""


def test_a_killed_client_and_a_limit_of_seconds(server):
    """Kaggle handles each kind of request once for a client that is dead before the reply."""
    server.step_hours, server.limit_seconds, seen = 0, 10, set()

    def kill(method):
        if (stage := (method, min(2, len(server.versions)))) in seen:
            return None
        seen.add(stage)
        client.kill()
        return "lost"

    server.fault = kill
    notebook(IMPORTS, COUNT.replace("25", "25, pause=0.5"), KEEP)
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    while (client := subprocess.Popen([sys.executable, "-c", CLIENT, server.url], env=variables)).wait():
        assert client.returncode == -9
    reached = [each for (each,) in iterations(server)]
    assert (len(reached) > 1, reached) == (True, sorted(set(reached)))
    assert int((output(len(reached)) / "value").read_text()) == pow(3, 25, 10007)


def test_the_hardware_check_brings_back_the_doctors_report(server):
    pytest.importorskip("torch")
    server.runner = "kernel"
    assert main(["kaggle", "run", "runtime", "--accelerator", "gpu"]) == 0
    assert "All checks passed." in output(1, "runtime").with_suffix(".txt").read_text()
