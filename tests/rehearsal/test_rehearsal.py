"""Which loops a rehearsal shortens, and which files it keeps."""

import ast
import os

import pytest

from kit.cli import main
from kit.rehearsal import steps as rehearsal
from kit.rehearsal.rewriting import Shortener

TRAIN = "def train():\n    for batch in range(50):\n        step()\n"


@pytest.fixture
def rehearse(monkeypatch):
    """Run a program whose `step()` and `batch()` count as the frameworks do, and return its `seen`."""
    monkeypatch.setenv("KIT_MAX_STEPS", "3")
    monkeypatch.setattr(rehearsal, "_counts", rehearsal._Counts())
    for name in ("sees_every_loop", "_is_counted_by_the_kit", "_limit"):
        monkeypatch.setattr(rehearsal, name, False)

    def run(source, counted=True):
        seen = []
        names = {
            "seen": seen,
            "step": lambda: (seen.append("s"), rehearsal.count_step()),
            "batch": lambda: (seen.append("b"), rehearsal.count_batch()),
            "gradient": rehearsal.count_backward_pass,
            "backward": lambda: seen.append("g"),
            "mark": seen.append,
        }
        if counted:
            rehearsal.begin()
        exec(compile(Shortener().visit(ast.parse(source)), "program", "exec"), names)
        return "".join(seen)

    return run


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"{TRAIN}for epoch in range(90):\n    train()\n    mark('e')\nmark('.')", "sssessse."),
        ("while True:\n    step()\nmark('.')", "sss."),
        ("n = 0\nwhile n < 2:\n    n += 1\n    step()\n    continue\nmark('.')", "ss."),
        ("for _ in range(9):\n    batch()", "bbb"),
        ("rows = []\nfor _ in range(9):\n    rows.append(batch())", "b" * 9),
        ("rows = [0] * 9\nfor i in range(9):\n    rows[i] = batch()", "b" * 9),
        ("rows = [0]\nfor i in range(9):\n    rows[0] = batch()", "bbb"),
        ("for _ in range(9):\n    mark('x')", "x" * 9),
        ("def rows():\n    for _ in range(9):\n        yield batch()\nlist(rows())", "b" * 9),
        (
            "for i in range(99):\n    batch()\n    gradient()\n    if i % 4 == 3:\n        step()",
            "bbbbs" * 3,
        ),
        (f"{TRAIN}for fold in range(4):\n    train()\n    mark('f')", "sssfsssfsfsf"),
        (f"{TRAIN}for epoch in range(9):\n    rows = []\n    rows.append(train())", "s" * 6),
        (f"{TRAIN}rows = []\nfor epoch in range(9):\n    rows.append(train())", "s" * 13),
        ("for epoch in range(90):\n    for _ in range(1):\n        step()", "sss"),
    ],
)
def test_loops_are_shortened_by_what_they_do(rehearse, source, expected):
    assert rehearse(source) == expected


def test_a_program_that_does_not_use_the_kit_is_shortened_by_its_backward_calls(rehearse):
    source = "for epoch in range(9):\n    for _ in range(9):\n        backward()\n    mark('e')"
    assert rehearse(source, counted=False) == "gggeggge"


def test_a_loop_that_cannot_be_shortened_ends_the_rehearsal_and_says_so(rehearse, capsys):
    with pytest.raises(SystemExit):
        rehearse("try:\n    [step() for _ in range(10_000)]\nexcept Exception:\n    pass")
    assert "cannot be shortened" in capsys.readouterr().out


def test_a_compiled_function_is_left_as_it_is(rehearse):
    source = "@numba.njit\ndef f(rows):\n    for row in rows:\n        g(row)"
    assert ast.unparse(Shortener().visit(ast.parse(source))) == source


def test_a_rehearsal_restores_the_files_that_it_replaced_or_deleted(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    names = ("written", "replaced", "deleted", "old/inner", "native", "log")
    (tmp_path / "old").mkdir()
    for name in names:
        (tmp_path / name).write_text("real")
    (tmp_path / "helper.py").write_text(
        "import os\ndef save(path):\n    os.system(f'echo x > {path}')\ndef end():\n    save('native')"
    )
    (tmp_path / "a.py").write_text(
        "import os, shutil, helper\nfrom pathlib import Path\n"
        "Path('written').write_text('x')\nPath('written').write_text('y')\n"
        "Path('new').write_text('x')\nshutil.copy('new', 'part')\nos.replace('part', 'replaced')\n"
        "os.remove('deleted')\nshutil.rmtree('old')\nhelper.end()\nopen('log', 'a').write('+')\n"
        "assert Path('native').read_text() == 'x\\n'\nraise ValueError('the end')"
    )
    assert main(["run", "a.py", "--max-steps", "2"]) == 1
    out, err = capfd.readouterr()
    assert "ValueError: the end" in err
    assert [(tmp_path / name).read_text() for name in names] == ["real"] * 5 + ["real+"]
    assert f"should not start from: {os.path.realpath('new')}.\n" in out
    assert not (tmp_path / "__pycache__").exists()
