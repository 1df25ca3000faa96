import codecs
import json
import sys

import nbformat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.cli import main
from kit.notebook.first_cell import is_first_cell
from kit.port import port_file, port_source
from kit.port.cell import MAX_NESTING
from kit.port.porting import MAX_CELLS, MAX_CODE_CHARACTERS
from tests.port.porting import GPU, code, notebook, port, port_notebook, rewritten, sources
from tests.port.test_gpu_rules import FINDINGS, REWRITES, UNCHANGED

OUTPUT = [{"name": "stdout", "output_type": "stream", "text": ["結果\n", "ok\n"]}]
MOVE = "import torch\nx = torch.ones(1).cuda()"


def test_a_notebook_gains_set_up_and_keeps_the_rest(tmp_path):
    title = {"cell_type": "markdown", "metadata": {}, "source": ["# 題 `x.cuda()`"]}
    untouched = code("from torch import ones as make  # 作る", outputs=OUTPUT, metadata={"tags": ["a"]})
    result, after = port_notebook(
        tmp_path, notebook(title, untouched, code("make(1).cuda()", outputs=OUTPUT))
    )
    nbformat.validate(after)
    first, get_kit, set_up, second, last = after["cells"]
    assert (first, second) == (title, untouched)
    assert is_first_cell("".join(get_kit["source"]))
    assert 'kit.setup("torch")\n' in set_up["source"]
    assert last == code("make(1).to(acc.device)", execution_count=None)
    assert "cell 5 (ported)" in result.diff


def test_imports_and_kinds_are_followed_across_cells(tmp_path):
    cells = [
        "import torch as t\nfrom torch import cuda as c",
        "m = t.nn.Linear(1, 1)",
        "c.empty_cache()\nm.cuda()",
    ]
    assert sources(port_notebook(tmp_path, notebook(*cells))[1])[-1] == "acc.prepare(m)"


@pytest.mark.parametrize("minor", [0, 4, 5])
def test_porting_twice_changes_nothing(tmp_path, minor):
    ids = {"id": "a"} if minor else {}
    port_notebook(tmp_path, notebook(code(MOVE, **ids), minor=minor))
    nbformat.validate(json.loads((tmp_path / "out.ipynb").read_text()))
    again = port_file(tmp_path / "out.ipynb", output=tmp_path / "again.ipynb")
    assert (again.diff, again.changes) == ("", ())
    assert (tmp_path / "again.ipynb").read_bytes() == (tmp_path / "out.ipynb").read_bytes()


@pytest.mark.parametrize(
    "cell",
    [
        "%%time\n@@",
        "%matplotlib inline\nfiles = !ls 'it's'\nif a:\n    !echo (\n@@\nx.size?",
        "!echo a \\\n  b\n%pip install timm\n@@",
        "%time @@",
        "  a = 1\n  if a:\n      @@\n",
        "a = (1\n% 2\n!= 3)\ntext = '''\n!not a magic\n'''\n@@",
        "if a:\r\n\t@@  # 🙂 é\r\nb = 1\n",
        "if a:\n if a:\n\t\t@@\n\t\tif a:\n\t         @@\n",
        "if a:\n \t\ta = 1\n\t \t@@",
        "%%my_timer first\n@@",
        "s = '😀'; @@\n\x0c\n",
    ],
)
def test_magics_and_layout_survive(tmp_path, cell):
    result, after = port_notebook(
        tmp_path, notebook("import torch\nx = a = 0", code("", source=cell.replace("@@", "x.cuda()")))
    )
    assert sources(after)[-1] == cell.replace("@@", "x.to(acc.device)")
    assert result.complete


def test_comments_inside_replaced_code_are_kept():
    before = 'if a:  # one\n    # two\n    dev = "cuda"\nelse:\n    dev = "cpu"  # three'
    assert rewritten(GPU, before) == "# one\n# two\ndev = acc.device.type  # three"


@pytest.mark.parametrize(
    ("cell", "line", "cause"),
    [
        ("a = 1\nx.cuda(a\u3001 a)", 2, "U+3001 (ideographic comma)"),
        ("if x:\n  if a:\n    x.cuda()\n\u3000b = 1", 4, "full-width space"),
        ("a = 1\nif a:\n\tb = 1\n        x.cuda()", 4, "tabs and spaces"),
        ("print 'old'", 1, "Missing parentheses"),
        ("x = " + "[" * 101 + "]" * 101, 1, "nested"),
        ("x = " + "1 + " * 5000 + "1", 1, "nested"),
        ("x = " + "a or " * 5000 + "a", 1, "nested"),
    ],
    ids=range(7),
)
def test_a_cell_that_does_not_parse_is_left_and_reported(tmp_path, cell, line, cause):
    result, after = port_notebook(tmp_path, notebook(cell, MOVE))
    (finding,) = result.findings
    assert sources(after)[finding.cell - 1] == cell
    assert finding.line == line
    assert cause in finding.message
    assert "acc.device" in sources(after)[-1]
    assert not result.complete


def test_nesting_just_inside_the_limit_is_ported():
    depth = MAX_NESTING // 2 - 5
    assert "acc.device" in rewritten(GPU, "f(" * depth + "x.cuda()" + ")" * depth)
    assert "cuda" not in rewritten(GPU, "x" + ".cuda()" * depth)
    assert "cuda" not in rewritten(GPU, "if a: x.cuda()\n" + "elif b: x.cuda()\n" * (MAX_NESTING - 10))


def test_code_written_to_another_file_is_reported(tmp_path):
    result, _ = port_notebook(tmp_path, notebook(MOVE, "%%writefile train.py\nnet.cuda()"))
    assert [(f.code, f.cell, f.line) for f in result.findings] == [("cell-magic", 4, 2)]


@pytest.mark.parametrize(
    ("cell", "is_defined"),
    [
        ("%%my_timer\nimport os as a\nb = 1", True),
        ("%%my_language\nlet a, b := 1", True),
        ("%prun a, b = 1, 2", True),
        ("%%writefile other.py\na = b = 1", False),
        ("%%bash\na=1\nb=2", False),
        ("%%my_timer\na = 1", False),
    ],
)
def test_names_from_under_a_magic_are_defined_if_it_may_run_python(tmp_path, cell, is_defined):
    result, _ = port_notebook(tmp_path, notebook(MOVE, cell, "print(a, b)"))
    assert [finding.code for finding in result.findings][:1] == ([] if is_defined else ["undefined-name"])


def test_metadata_is_repaired(tmp_path):
    kind = "application/vnd.jupyter.widget-state+json"
    widget = {"abc": {"model_name": "HBoxModel", "state": {}}}
    kaggle = {"accelerator": "gpu", "dockerImageVersionId": 30000, "isInternetEnabled": True}
    _, after = port_notebook(
        tmp_path, notebook(MOVE, accelerator="GPU", kaggle=kaggle, widgets={kind: widget})
    )
    assert after["metadata"]["accelerator"] == "TPU"
    assert after["metadata"]["kaggle"] == {
        "accelerator": "tpuV5e8",
        "isInternetEnabled": True,
        "isGpuEnabled": False,
    }
    assert after["metadata"]["widgets"][kind]["state"] == widget


def test_one_line_json_with_string_sources_stays_so(tmp_path):
    path = tmp_path / "in.ipynb"
    path.write_bytes(codecs.BOM_UTF8 + json.dumps(notebook(code("", source=MOVE))).encode())
    text = port_file(path).text
    assert "\n" not in text
    assert json.loads(text)["cells"][-1]["source"].endswith("to(acc.device)")


@pytest.mark.parametrize(
    ("start", "encoding", "end"),
    [
        ("", "utf-8", "\r\n"),
        ("", "utf-8-sig", "\n"),
        ("", "utf-16", "\r\n"),
        ("", "cp1252", "\r"),
        ("# coding: latin-1\n", "latin-1", "\n"),
    ],
)
def test_a_script_keeps_its_encoding_and_line_ends(tmp_path, start, encoding, end):
    source = f"{start}{MOVE}  # café\n"
    (tmp_path / "in.py").write_bytes(source.replace("\n", end).encode(encoding))
    port_file(tmp_path / "in.py", output=tmp_path / "out.py")
    assert (tmp_path / "out.py").read_bytes() == port_source(source).text.replace("\n", end).encode(encoding)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ipynb", "", "empty"),
        ("a.ipynb", "<html>", "web page"),
        ("a.ipynb", "[1]", "not a notebook"),
        ("a.ipynb", "[" * 100_000, "not a notebook"),
        ("a.ipynb", json.dumps(notebook(kernelspec={"language": "R"})), "Only Python"),
        ("a.ipynb", json.dumps(notebook(*["a"] * (MAX_CELLS + 1))), "code cells"),
        ("a.py", "a\n" * MAX_CODE_CHARACTERS, "characters"),
        ("a.py", json.dumps(notebook()), "holds a notebook"),
        ("a.py", "\0\1", "not a text file"),
        ("a.csv", "a,b", "must end in"),
    ],
    ids=range(10),
)
def test_what_cannot_be_read_is_a_clear_error(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_text(content)
    assert main(["port", str(tmp_path / name), "-o", str(tmp_path / f"out-{name}")]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_input_is_neither_changed_nor_run(tmp_path, capsys):
    path, link = tmp_path / "in.py", tmp_path / "link.py"
    source = f"{MOVE}\nopen({str(tmp_path / 'ran')!r}, 'w')  # \x1b[2J\ntorch.cuda.Stream()\n"
    path.write_text(source)
    link.symlink_to(path)
    assert main(["port", str(path), "-o", str(link)]) == 2
    assert main(["port", str(path)]) == 3
    shown = capsys.readouterr().out
    assert "+x = torch.ones(1).to(acc.device)" in shown
    assert "NOT complete: 1 place" in shown
    assert "\x1b" not in shown
    assert path.read_text() == source
    assert sorted(tmp_path.iterdir()) == [path, link]


def test_json_report(tmp_path, capsys):
    (tmp_path / "in.py").write_text(f"{MOVE}\ntorch.cuda.Stream()\n")
    assert main(["port", str(tmp_path / "in.py"), "--json", "-o", str(tmp_path / "out.py")]) == 3
    report = json.loads(capsys.readouterr().out)
    (finding,) = report["findings"]
    assert (report["version"], report["complete"], report["family"]) == (1, False, "gpu")
    assert (tmp_path / "out.py").read_text().splitlines()[finding["line"] - 1] == finding["source"]


def test_work_grows_in_step_with_the_cells(tmp_path):
    cell = (
        "net = nn.Linear(1, 1).cuda()\noptimizer = torch.optim.SGD(net.parameters())\n"
        "for x in loader:\n    loss = net(x.to(device))\n    loss.backward()\n    optimizer.step()"
    )

    def calls_for(cells):
        count = 0

        def tally(*_):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            port_notebook(tmp_path, notebook(GPU, *[cell] * cells))
        finally:
            sys.setprofile(None)
        return count

    assert calls_for(50) < 10.5 * calls_for(5)


PIECES = [before for before, _ in REWRITES + FINDINGS] + UNCHANGED


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.sampled_from(PIECES), min_size=2, max_size=6))
def test_any_mixture_settles_and_keeps_its_comments(pieces):
    result = port(GPU, "\n".join(f"{piece}\n# piece {index}" for index, piece in enumerate(pieces)))
    assert not {"syntax", "not-rewritten"} & {finding.code for finding in result.findings}
    assert all(f"# piece {index}" in result.text for index in range(len(pieces)))
