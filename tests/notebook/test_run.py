import importlib.util
import os
import re
import signal
import subprocess
import sys

import pytest
from nbformat.v4 import new_output

from kit.cli import main
from kit.notebook import kernel
from kit.notebook.files import read_notebook, write_notebook
from tests.notebook.helpers import save

PLOT = "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()"
KNOWN_ERROR = "raise AttributeError(\"module 'torch_xla.core.xla_model' has no attribute 'xrt_world_size'\")"
TRAINING = """\
import torch
from kit.pytorch import Accelerator

acc = Accelerator()
print(f"cores={acc.device_count}")
model = acc.prepare(torch.nn.Linear(2, 1))
optimizer = acc.prepare(torch.optim.SGD(model.parameters(), lr=0.1))
for step, (x,) in enumerate(acc.batches((torch.ones(64, 2),), 8), 1):
    print(f"begins {step}")
    loss = model(x).mean()
    acc.backward(loss)
    loss.item()
    acc.step(optimizer)
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_notebook_runs_in_its_folder_and_gets_a_self_contained_report(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    path = save(
        tmp_path / "my folder" / "<b>.ipynb",
        "# Title\n![badge](https://example.invalid/badge.svg)",
        "import os, sys\nprint(os.path.basename(os.getcwd()), os.environ['KIT_FULL'], sys.executable)",
        "print('<script>' + 'alert(1)')",
        PLOT,
        kernelspec={"name": "conda-env-of-someone-else", "display_name": "Theirs"},
        widgets={"application/vnd.jupyter.widget-state+json": {"no": "state key"}},
    )
    before = path.read_bytes()
    assert main(["run", str(path), "--full"]) == 0
    assert f"my folder 1 {sys.executable}" in capfd.readouterr().out
    assert path.read_bytes() == before
    page = (tmp_path / "reports" / "<b>.html").read_text()
    assert "Finished in" in page
    assert 'src="data:image/png;base64,' in page
    assert "&lt;script&gt;alert(1)" in page
    assert "default-src 'none'" in page
    assert not re.search(r"<script|<link|<b>", page)


def test_a_failing_cell_is_shown_explained_and_reported(tmp_path, capfd):
    path = save(tmp_path / "a.ipynb", "print('be' + 'fore')", KNOWN_ERROR, "print('af' + 'ter')")
    notebook = read_notebook(path)
    notebook.cells[2].outputs = [new_output("stream", text="from an earlier run")]
    write_notebook(notebook, path)
    assert main(["run", "a.ipynb", "--report", "out/page.html"]) == 1
    out, err = capfd.readouterr()
    assert "before" in out
    assert "after" not in out
    page = (tmp_path / "out" / "page.html").read_text()
    for text in (err, page):
        assert "Code cell 2 of 3 failed with AttributeError" in text
        assert re.search(r"Fix: .*world_size", text)
    assert KNOWN_ERROR in err
    assert "before" in page
    assert "earlier run" not in page


def test_a_dead_kernel_is_reported_with_its_last_words(tmp_path, capfd):
    save(tmp_path / "a.ipynb", "import os\nos.write(2, b'last' + b' words\\n')\nos.kill(os.getpid(), 9)")
    assert main(["run", "a.ipynb"]) == 1
    assert "Code cell 1 of 1 killed the kernel" in capfd.readouterr().err
    assert "last words" in (tmp_path / "reports" / "a.html").read_text()


@pytest.mark.parametrize("seconds", [0, 600])
def test_a_stop_while_output_is_shown_ends_the_kernel_in_order(tmp_path, monkeypatch, seconds):
    shown = []

    def show_and_stop(output):
        shown.append(output)
        if len(shown) == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(kernel, "echo_output", show_and_stop)
    work = f"try:\n    print(os.getpid(), flush=True)\n    time.sleep({seconds})\n"
    cell = f"import os, time\n{work}finally:\n    os.mkdir('saved')"
    save(tmp_path / "a.ipynb", cell, "os.mkdir('went-on')")
    assert main(["run", "a.ipynb"]) == 130
    assert (tmp_path / "saved").exists()
    assert not (tmp_path / "went-on").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int(shown[0].text), 0)


@pytest.mark.parametrize(("name", "stop"), [("a.ipynb", signal.SIGINT), ("a.py", signal.SIGTERM)])
def test_output_is_live_and_a_stop_leaves_a_report_and_no_process(tmp_path, name, stop):
    code = "import os, time\nprint('process', os.getpid())\ntime.sleep(600)"
    save(tmp_path / "a.ipynb", code)
    (tmp_path / "a.py").write_text(code)
    with subprocess.Popen(
        [sys.executable, "-m", "kit", "run", name], stdout=subprocess.PIPE, text=True
    ) as run:
        child = next(int(line.split()[1]) for line in run.stdout if line.startswith("process"))
        run.send_signal(stop)
        assert run.wait(timeout=120) == 130
    assert f"process {child}" in (tmp_path / "reports" / "a.html").read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


def test_a_script_runs_as_main_with_arguments_pictures_and_its_exit_status(tmp_path, capfd):
    code = f"import sys\n{PLOT}\nprint(__name__, sys.argv[1:], 'é')\nsys.exit(3)"
    (tmp_path / "a.py").write_text(code, encoding="utf-8-sig")
    assert main(["run", "a.py", "--", "--full", "a b"]) == 3
    assert "__main__ ['--full', 'a b'] é" in capfd.readouterr().out
    assert 'src="data:image/png;base64,' in (tmp_path / "reports" / "a.html").read_text()


def test_a_failing_script_is_explained(tmp_path, capfd):
    (tmp_path / "a.py").write_text(KNOWN_ERROR)
    assert main(["run", "a.py", "--max-steps", "2"]) == 1
    err = capfd.readouterr().err
    assert err.count("Traceback") == 1
    assert re.search(r"Fix: .*world_size", err)


def test_a_rehearsal_on_eight_xla_cores_prints_the_profile_and_runs_to_the_end(tmp_path, capfd):
    if not importlib.util.find_spec("torch_xla"):
        pytest.skip("needs torch_xla")
    save(tmp_path / "a.ipynb", TRAINING, "print('af' + 'ter')")
    assert main(["run", "a.ipynb", "--device", "xla", "--cores", "8", "--max-steps", "5"]) == 0
    text = "".join(capfd.readouterr())
    assert "cores=8" in text
    assert re.findall(r"begins (\d)", text) == list("12345")
    assert "loss.item()" in text
    assert re.search(r"^after$", text, re.MULTILINE)


def test_a_rehearsal_that_has_to_stop_ends_cleanly(tmp_path, capfd):
    steps = "from kit import rehearsal\nrehearsal.begin()\n"
    save(tmp_path / "a.ipynb", steps + "[rehearsal.count_step() for _ in range(999)]", "print('af' + 'ter')")
    assert main(["run", "a.ipynb", "--max-steps", "5"]) == 0
    text = "".join(capfd.readouterr())
    assert "The code after it was not run" in text
    assert not re.search(r"^after|RehearsalOver|To exit", text, re.MULTILINE)
    assert "RehearsalOver" not in (tmp_path / "reports" / "a.html").read_text()


@pytest.mark.parametrize(("name", "limit", "steps"), [("a.ipynb", 50, 8), ("a.py", 3, 3)])
def test_a_rehearsal_prints_one_profile_whichever_ends_first(tmp_path, capfd, name, limit, steps):
    save(tmp_path / "a.ipynb", TRAINING)
    (tmp_path / "a.py").write_text(TRAINING)
    assert main(["run", name, "--device", "cpu", "--max-steps", str(limit)]) == 0
    out = capfd.readouterr().out
    assert out.count("begins") == steps
    assert out.count(f"Profile of {steps} steps") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.ipynb"], "absent.ipynb does not exist"),
        (["."], "is a folder"),
        (["a.ipynb", "--report", "a.ipynb"], "ends in .html"),
        (["a.ipynb", "--report", "a.ipynb/page.html"], "Cannot write the report"),
        (["a.ipynb", "--", "x"], "Only a script"),
        (["a.ipynb", "--device", "cpu", "--cores", "2"], "--device xla"),
    ],
)
def test_bad_arguments_get_one_line_before_anything_runs(tmp_path, capfd, arguments, message):
    save(tmp_path / "a.ipynb", "1")
    assert main(["run", *arguments]) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize("count", ["0", "-1", "2.5", "many"])
def test_counts_are_positive_whole_numbers(capsys, count):
    with pytest.raises(SystemExit):
        main(["run", "a.ipynb", "--max-steps", count])
    assert "1 or more" in capsys.readouterr().err
