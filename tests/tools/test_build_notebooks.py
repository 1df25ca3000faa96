import re
import shutil

import pytest
from nbformat.v4 import new_output
from nbval.plugin import get_sanitize_patterns

from kit.notebook import catalog, first_cell
from kit.notebook.files import read_notebook, write_notebook
from kit.notebook.outputs import tidy
from tests.notebook.helpers import ROOT, call, notebook_of
from tools.build_notebooks import build, checks_of, from_script, is_stale, problems

SCRIPT = """\
# ---
# jupyter:
#   kit: {device: cpu, cores: 3, accelerator: tpu}
# ---

# %% [markdown]
# # Title

# %%
import os
import random

for _ in range(random.randint(1, 9)):
    print("[progress] on the clock")
os.write(2, b"native noise")
print(os.environ["CPU_NUM_DEVICES"], os.listdir(), os.path.abspath("result"), f"{random.random():.4f}")

# %%
print("7 right")
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "a.py").write_text(SCRIPT)
    return tmp_path / "a.py"


def test_every_script_has_a_notebook_and_every_notebook_a_script():
    assert catalog.names() == sorted(script.stem for script in catalog.SCRIPTS.glob("*.py"))
    assert "cnn_pytorch_xla" in catalog.names()


@pytest.mark.parametrize("name", catalog.names())
def test_our_notebook_is_current_and_fit_to_publish(name):
    notebook = read_notebook(catalog.NOTEBOOKS / f"{name}.ipynb")
    assert not is_stale(notebook, catalog.SCRIPTS / f"{name}.py"), f"python -m tools.build_notebooks {name}"
    assert problems(notebook) == []
    assert "assert" in checks_of(catalog.NOTEBOOKS / f"{name}.ipynb").read_text("utf-8")


def test_a_built_notebook_passes_nbval_and_a_changed_count_does_not(tmp_path, script):
    target = tmp_path / "a.ipynb"
    assert build(script, target) == []
    notebook = read_notebook(target)
    assert notebook.cells[1].source == first_cell.source()
    assert notebook.metadata.accelerator == "TPU"
    (output,) = notebook.cells[2].outputs
    assert re.fullmatch(r"3 \[\] result \d\.\d{4}\n", output.text)

    script.write_text(SCRIPT.replace("Title", "New title"))
    assert is_stale(notebook, script)
    assert build(script, target, keep_outputs=True) == []
    notebook = read_notebook(target)
    assert not is_stale(notebook, script)
    assert notebook.cells[2].outputs == [output]

    notebook.cells[3].outputs[0].text = "8 right\n"
    write_notebook(notebook, target)
    for name in ("conftest.py", "nbval.cfg"):
        shutil.copy(ROOT / "notebooks" / name, tmp_path)
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks" / "a.py").write_text("assert os.environ['CPU_NUM_DEVICES'] == '4', f'{6 * 7} cores'")
    done = call("-m", "pytest", "--nbval", "-q", cwd=tmp_path, PYTHONPATH=str(ROOT), PYTEST_ADDOPTS="")
    assert "2 failed, 2 passed" in done.stdout
    assert "FAILED a.ipynb::Checks" in done.stdout
    assert "42 cores" in done.stdout
    assert "FAILED a.ipynb::Cell 2" in done.stdout

    before = target.read_bytes()
    assert "AssertionError" in build(script, target)[0]
    script.write_text(SCRIPT + "1 / 0\n")
    with pytest.raises(ValueError, match="code has changed"):
        build(script, target, keep_outputs=True)
    assert "ZeroDivisionError" in build(script, target)[0]
    assert target.read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new"), [("7 right", "8 right"), ("cores: 3", "cores: 4"), ("# %%\npr", '# %% tags=["a"]\npr')]
)
def test_any_change_to_the_script_makes_the_notebook_stale(script, old, new):
    notebook = from_script(script)
    script.write_text(SCRIPT.replace(old, new))
    assert is_stale(notebook, script)


def test_the_header_may_be_flat_but_not_misspelt(script):
    nested = from_script(script)
    script.write_text(SCRIPT.replace("# jupyter:\n#   kit", "# kit"))
    assert from_script(script) == nested
    script.write_text(SCRIPT.replace("cores", "core"))
    with pytest.raises(ValueError, match="core"):
        from_script(script)


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        (new_output("stream", text="saved to /home/me/result"), "/home/me/result"),
        (new_output("display_data", {"text/html": "<td>/tmp/x</td>"}), "/tmp/x"),
        (new_output("stream", text="/x/site-packages/a.py:1: UserWarning"), "site-packages"),
        (new_output("error", ename="KeyError", evalue="", traceback=[]), "KeyError"),
        (new_output("display_data", {"image/png": "A" * 1_000_000}), "1 MB"),
        (new_output("stream", text="/kaggle/working and result/tmp/a are fine"), None),
    ],
)
def test_problems(output, problem):
    notebook = notebook_of("1")
    assert problems(notebook) == ["code cell 1 was not run"]
    notebook.cells[0].update(outputs=[output], execution_count=1)
    assert [problem in found for found in problems(notebook)] == ([True] if problem else [])


def test_a_link_that_an_upload_breaks_and_an_assertion_are_problems():
    notebook = notebook_of(
        "# [a](../docs/a.md), [b](#b) and [c](https://example.invalid)", "if 1:\n  assert 1"
    )
    notebook.cells[1].execution_count = 1
    link, assertion = problems(notebook)
    assert "../docs/a.md" in link
    assert "code cell 1 asserts" in assertion


def test_tidying_drops_noise_and_keeps_warnings():
    noise = "I0000 00:00:1798189703.960000    4242 port.cc:153] oneDNN is on\n"
    streams = [("stdout", "a\n[prog"), ("stdout", "ress] 5%\n"), ("stderr", noise), ("stdout", "1%\r2%\n")]
    outputs = [
        new_output("stream", name=name, text=text) for name, text in [*streams, ("stderr", "Careful\n")]
    ]
    assert [output.text for output in tidy(outputs)] == ["a\n2%\n", "Careful\n"]


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("loss  0.1234 in 59.0 s", "loss -1.23e-04 in 1 min 3 s", True),
        ("bf16, 45,000 examples/s", "fp32, 950.5 examples/s", True),
        ("8 cores", "1 cores", False),
        ("5 steps", "6 steps", False),
        ("1,199,882 parameters.", "1,199,883 parameters.", False),
        ("on xla", "on cpu", False),
        ("loss 0.1", "loss nan", False),
    ],
)
def test_the_sanitiser_hides_noise_and_nothing_else(one, other, alike):
    for pattern, replacement in get_sanitize_patterns((ROOT / "notebooks" / "nbval.cfg").read_text()):
        one, other = re.sub(pattern, replacement, one), re.sub(pattern, replacement, other)
    assert (one == other) == alike
