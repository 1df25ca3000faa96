"""Every PyTorch notebook runs on the second device, passes its checks, and does not read in its steps."""

import ast
import re

import nbformat
import pytest

from kit.notebook.environment import frameworks
from kit.notebook.files import read_notebook
from tests.isolated import ROOT, run_python
from tests.second_device import environment, needs_compiler

pytestmark = needs_compiler
NAMES = [
    path.stem for path in sorted(ROOT.glob("notebooks/*.ipynb")) if "torch" in frameworks(read_notebook(path))
]
# The first does not train, and the second shows programs as they were before their port.
WITHOUT_OUR_LOOPS = ("runtime", "gpu_to_tpu")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", ["gpu", "tpu"])
def test_notebook(device, name, tmp_path, monkeypatch):
    notebook, cell = read_notebook(ROOT / f"notebooks/{name}.ipynb"), nbformat.v4.new_code_cell
    for each in () if name in WITHOUT_OUR_LOOPS else notebook.cells:
        each.source = each.source.replace('"cuda"', '"gpu"')
    checks = (ROOT / f"notebooks/checks/{name}.py").read_text()
    notebook.cells.insert(0, cell("from tests.second_device import watching; watching.start()"))
    notebook.cells += [cell("watching.report()"), cell(checks)]
    monkeypatch.chdir(tmp_path)
    nbformat.write(notebook, "watched.ipynb")
    done = run_python("-m", "kit", "run", "watched.ipynb", **environment(device))
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    steps = ast.literal_eval(re.search("Steps by their number of reads: (.*)", done.stdout)[1])
    if (device, name) == ("gpu", "finetune_text"):
        assert set(steps) == {1}  # transformers reads the attention mask, to see whether it can be dropped.
    elif name not in WITHOUT_OUR_LOOPS:
        # TorchTPU's check of the labels reads once in 200 steps, and after a model's first step.
        assert steps[0] >= sum(steps.values()) * (0.9 if device == "tpu" else 1), steps
