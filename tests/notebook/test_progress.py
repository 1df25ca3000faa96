import os

from nbformat.v4 import new_code_cell, new_notebook

from kit.notebook.kernel import execute
from kit.notebook.script import execute_script

BAR = r"""
print("before", flush=True)
for n in range(300):
    print(f"\r{n}%", end="", flush=True)
print("\nafter")
"""
KEPT = "before\n\r299%\nafter\n"


def test_a_notebook_records_the_last_state_of_a_bar(tmp_path, capfd):
    notebook = new_notebook(cells=[new_code_cell(BAR)])
    assert execute(notebook, environment=os.environ, folder=tmp_path) is None
    assert "".join(output.text for output in notebook.cells[0].outputs) == KEPT
    assert capfd.readouterr().out.count("%") == 300


def test_a_script_records_few_states_of_a_bar(tmp_path, capfd):
    (tmp_path / "bar.py").write_text(BAR)
    cell = new_code_cell()
    assert execute_script(tmp_path / "bar.py", [], record=cell, environment=os.environ) is None
    # The state that arrives together with the line before it stays too.
    assert cell.outputs[0].text.count("%") <= 2
    assert cell.outputs[0].text.endswith("\r299%\nafter\n")
    assert capfd.readouterr().out.count("%") == 300
