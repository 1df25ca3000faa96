"""`kit run`: execute a notebook or script, say how it ended, and write the report."""

from __future__ import annotations

import re
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from nbformat import NotebookNode

import kit
from kit._atomic import write_text
from kit._extras import require_extra
from kit._signals import sigterm_as_interrupt
from kit.notebook import catalog
from kit.notebook.endings import INTERRUPTED, Failure
from kit.notebook.environment import RunOptions, frameworks, run_environment
from kit.notebook.files import code_cells, read_notebook
from kit.notebook.kernel import execute
from kit.notebook.report import render_report
from kit.notebook.script import execute_script, read_script
from kit.notebook.terminal import echo
from kit.rehearsal import supervisor

_ANNOUNCED = ("KIT_DEVICE", "CPU_NUM_DEVICES", "KIT_FULL", "KIT_MAX_STEPS")


def run_file(
    path: Path, options: RunOptions, *, report: Path, arguments: Sequence[str] = (), then: Path | None = None
) -> int:
    """Run the file without changing it, and return the exit status."""
    is_script = path.suffix == ".py"
    if arguments and not is_script:
        raise ValueError(
            f"Only a script takes arguments, and {path.name} is a notebook: {' '.join(arguments)}"
        )
    notebook = read_script(path) if is_script else read_notebook(path)
    _require_fields(notebook, options.settings, path)
    if then and is_script:
        raise ValueError(f"--then adds a cell to a notebook, and {path.name} is a script.")
    notebook.cells += read_script(then).cells if then else []
    ours = path.resolve().parent == catalog.NOTEBOOKS
    for framework in frameworks(notebook) if ours else ():
        require_extra(framework)
    environment = run_environment(notebook, options)
    _check_writable(report)

    settings = " ".join(f"{name}={environment[name]}" for name in _ANNOUNCED if environment.get(name))
    described = f"{path.name} with {settings}" if settings else path.name
    echo(f"Running {described}\n")

    # A user's notebook expects its own folder, as in Jupyter. Ours may be installed read-only.
    folder = Path.cwd() if ours or is_script else path.parent
    started = time.monotonic()
    with sigterm_as_interrupt(), supervisor.supervised(environment, folder, echo) as notes:
        if is_script:
            failure = execute_script(path, arguments, record=notebook.cells[0], environment=environment)
        else:
            failure = execute(notebook, environment=environment, folder=folder)
    seconds = time.monotonic() - started

    if failure:
        caveat = f"\n\n{supervisor.CAVEAT}" if notes.trained and failure is not INTERRUPTED else ""
        echo(f"\n{_describe(failure, with_details=not failure.shown)}{caveat}\n", sys.stderr)
        verdict = _describe(failure, with_details=True) + caveat
    else:
        verdict = f"{'The rehearsal ended' if options.max_steps else 'Finished'} in {seconds:.1f} s."
        if options.max_steps and not notes.trained:
            verdict += " No training step was seen, so no loop was shortened."
        echo(f"\n{verdict}\n")
    page = render_report(notebook, source=path, verdict=f"{described}\n{verdict}", failed=bool(failure))
    write_text(report, page)
    echo(f"Report: {report}\n")
    return failure.exit_status if failure else 0


def _require_fields(notebook: NotebookNode, names: Iterable[str], path: Path) -> None:
    """Refuse a misspelt `--set` name, which would train with the default. The forms check the values."""
    forms = "\n".join(cell.source for cell in code_cells(notebook) if "settings_form(" in cell.source)
    for name in names:
        if not (re.search(rf"[(,]\s*(#.*\s*)*{name}\s*=", forms) or "settings_form()" in forms):
            raise ValueError(f"--set {name}: no settings_form in {path.name} has a field of that name.")


def _check_writable(report: Path) -> None:
    """Check that the report can be written before hours of training are spent."""
    if report.is_dir() or report.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--report takes the name of a file that ends in .html, not {report}.")
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=report.parent).close()
    except OSError as error:
        raise OSError(f"Cannot write the report {report} ({error}). Name another with --report.") from None


def _describe(failure: Failure, *, with_details: bool) -> str:
    parts = [f"{failure.summary}."]
    if failure.code:
        parts.append(textwrap.indent(failure.code[:4000], "    "))
    if with_details:
        parts.append(failure.details.strip())
    if failure.details and (explanation := kit.explain(failure.details[-100_000:])):
        parts.append(str(explanation))
    return "\n\n".join(filter(None, parts))
