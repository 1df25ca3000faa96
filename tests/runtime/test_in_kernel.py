"""What a notebook shows, in a real kernel."""

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

CELLS = {
    "before": "{}['COLAB_TPU_ADDR']",
    "setup": "import kit, os\nos.environ['KIT_DEVICE'] = 'cpu'\nkit.setup('torch')",
    "setup again": "kit.setup('torch')",
    "lose the hints": "from kit.runtime import hints\nfolder = hints.FOLDER\nhints.FOLDER /= 'lost'",
    "unreadable": "{}['COLAB_TPU_ADDR']",
    "find the hints": "hints.FOLDER = folder",
    "known": "{}['COLAB_TPU_ADDR']",
    "unknown": "1 / 0",
    "doctor": "kit.doctor()",
    "kept": "report = kit.doctor(show=False)",
    "shown later": "report",
    "frameworks": "import sys\nprint({'torch', 'jax', 'keras', 'tensorflow'} & set(sys.modules))",
}


@pytest.fixture(scope="module")
def outputs():
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(source) for source in CELLS.values()]
    )
    nbclient.NotebookClient(notebook, allow_errors=True, timeout=300, startup_timeout=300).execute()
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def test_setup_prints_one_line(outputs):
    assert "".join(output.text for output in outputs["setup"]) == "torch: nothing to install\n"


def test_one_hint_appears_under_the_unchanged_traceback(outputs):
    (before,), (error, hint) = outputs["before"], outputs["known"]
    assert (error.evalue, len(error.traceback)) == (before.evalue, len(before.traceback))
    assert error.traceback[-1] == before.traceback[-1]
    assert "TPU Node" in hint.data["text/plain"]
    assert "<code>kit.doctor()</code>" in hint.data["text/html"]


def test_an_unknown_error_stands_alone(outputs):
    assert [output.output_type for output in outputs["unknown"]] == ["error"]


def test_hints_that_cannot_be_read_add_no_second_error(outputs):
    assert [output.get("ename") for output in outputs["unreadable"]] == ["KeyError"]


def test_the_report_is_one_table(outputs):
    assert outputs["kept"] == []
    for name in ("doctor", "shown later"):
        (table,) = outputs[name]
        assert table.data["text/html"].startswith("<table")


def test_no_framework_is_imported(outputs):
    assert "".join(output.text for output in outputs["frameworks"]) == "set()\n"
