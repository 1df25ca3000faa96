"""`kit port --check`."""

import importlib.util
import json

import pytest
import torch

from kit.cli import main
from tests.port.porting import notebook, sources

START = """\
import sys, torch
net = torch.nn.Linear(2, 1).cuda()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.ones(4000, 2), 4)
"""
TRAIN = """\
for epoch in range(1000):
    for x in loader:
        optimizer.zero_grad()
        net(x.cuda()).sum().backward()
        optimizer.step()
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CPU_NUM_DEVICES", raising=False)


def checked(capfd, *arguments):
    status = main(["port", "--json", "--check", *arguments])
    return status, json.loads(capfd.readouterr().out)


def test_a_script_runs_to_its_end_beside_its_modules_and_keeps_the_real_model(tmp_path, capfd):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/names.py").write_text("FILE = 'model.pt'")
    end = "import names\ntorch.save(net.state_dict(), names.FILE)\ntorch.save(epoch, sys.argv[1])\n"
    (tmp_path / "src/a.py").write_bytes(
        f"# coding: latin-1\nassert len('é') == 1\n{START}{TRAIN}{end}".encode("latin-1")
    )
    (tmp_path / "model.pt").write_text("trained for hours")
    status, report = checked(capfd, "src/a.py", "--", "epoch.pt")
    assert (status, report["complete"], report["check"]["status"]) == (0, True, "ran")
    assert report["checked"]
    assert "Complete: " in report["summary"]
    assert ("2 simulated XLA cores" in report["check"]["message"]) == bool(
        importlib.util.find_spec("torch_xla")
    )
    assert torch.load("epoch.pt") == 1
    assert (tmp_path / "model.pt").read_text() == "trained for hours"


def test_a_failure_after_training_is_placed_in_its_cell_and_explained(tmp_path, capfd):
    text = {"cell_type": "markdown", "metadata": {}, "source": "# Title"}
    helper = "\ndef evaluate():\n    raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')"
    (tmp_path / "a.ipynb").write_text(json.dumps(notebook(text, START, helper, TRAIN, "evaluate()")))
    status, report = checked(capfd, "a.ipynb", "-o", "b.ipynb")
    assert (status, report["complete"], report["check"]["status"]) == (1, False, "failed")
    assert "after it had trained" in report["check"]["message"]
    finding = report["findings"][0]
    cell = json.loads((tmp_path / "b.ipynb").read_text())["cells"][finding["cell"] - 1]
    assert "raise RuntimeError" in "".join(cell["source"]).split("\n")[finding["line"] - 1]
    assert "Fix: " in finding["message"]
    assert f"called from cell {finding['cell'] + 2}." in finding["message"]


@pytest.mark.parametrize("signal", ["SIGSEGV", "SIGKILL"])
def test_a_crash_is_not_blamed_on_an_earlier_warning(tmp_path, capfd, signal):
    warn = "import os, signal, warnings\nwarnings.warn('This DataLoader will create 5 worker processes')\n"
    (tmp_path / "a.py").write_text(f"{START}{warn}def f():\n    os.kill(os.getpid(), signal.{signal})\nf()\n")
    finding = checked(capfd, "a.py")[1]["findings"][0]
    assert "was killed" in finding["message"]
    assert "Fix: " not in finding["message"]
    assert ("os.kill" in finding["source"]) == (signal == "SIGSEGV")


@pytest.mark.parametrize(
    ("start", "verdict", "expected"),
    [("import os\nos._exit(0)\n", "partial", 4), ("import os\nos.stat('absent')\n", "failed", 1)],
)
def test_a_program_that_does_not_train_does_not_pass(tmp_path, capfd, start, verdict, expected):
    (tmp_path / "a.py").write_text(start + START + TRAIN)
    status, report = checked(capfd, "a.py")
    assert (status, report["check"]["status"]) == (expected, verdict)
    assert not report["checked"]
    assert "Complete" not in report["summary"]
    lines = [finding["source"] for finding in report["findings"] if finding["code"] == "check"]
    assert lines == (["os.stat('absent')"] if verdict == "failed" else [])


def test_nothing_runs_without_the_flag_or_without_a_port(tmp_path, capfd):
    (tmp_path / "a.py").write_text(f"open('ran', 'w')\n{START}{TRAIN}")
    (tmp_path / "b.py").write_text("open('ran', 'w')\n")
    assert main(["port", "a.py", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert ("check" in report, report["complete"], report["checked"]) == (False, True, False)
    assert "Not checked: " in report["summary"]
    assert checked(capfd, "b.py")[1]["check"]["status"] == "skipped"
    assert not (tmp_path / "ran").exists()


INSTALLS = [
    "%pip install --no-index package0",
    "!pip install --no-index package1 && touch after",
    "import sys\n!{sys.executable} -m pip uninstall -y package2",
    "%%bash\npip3 install --no-index package3",
    "import subprocess\nsubprocess.run([sys.executable, '-m', 'pip', 'install', '--no-index', 'package4'])",
    "%conda install --offline package5",
    "conda install --offline package6",
    "!python setup.py install package7",
]


def test_the_check_installs_nothing_and_lists_what_it_skipped(tmp_path, capfd):
    (tmp_path / "setup.py").write_text("open('installed', 'w')")
    # The notebook ends before it imports torch, which is slow.
    set_up = "def later():\n    import kit, torch\n    acc = kit.pytorch.Accelerator()"
    (tmp_path / "a.ipynb").write_text(json.dumps(notebook(set_up, *INSTALLS)))
    check = checked(capfd, "a.ipynb", "-o", "b.ipynb")[1]["check"]
    assert check["status"] == "partial"
    assert [line.split()[-1] for line in check["message"].splitlines()[2:]] == [
        f"package{n}" for n in range(8)
    ]
    assert (tmp_path / "after").exists()
    assert not (tmp_path / "installed").exists()
    assert sources(json.loads((tmp_path / "b.ipynb").read_text()))[1:] == INSTALLS
