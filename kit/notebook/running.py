"""`kit run`: execute a notebook or script, say how it ended, and write the report."""

from __future__ import annotations

import html
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from nbconvert import HTMLExporter
from nbformat import NotebookNode, v4
from pygments.formatters import HtmlFormatter

from kit._atomic import write_text
from kit._extras import require_extra
from kit._signals import sigterm_as_interrupt
from kit.notebook import catalog
from kit.notebook.bundle import gets_the_kit, is_bundle_cell
from kit.notebook.endings import INTERRUPTED
from kit.notebook.environment import RunOptions, frameworks, require_fields, run_environment
from kit.notebook.files import read_notebook
from kit.notebook.kernel import execute
from kit.notebook.outputs import tidy
from kit.notebook.script import execute_script, read_script
from kit.notebook.terminal import echo
from kit.rehearsal import supervisor

_ANNOUNCED = ("KIT_DEVICE", "CPU_NUM_DEVICES", "KIT_FULL", "KIT_MAX_STEPS")
# Outputs can hold any HTML, so the browser is told to run no script and to fetch nothing.
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'; form-action 'none'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1f2328; max-width: 60rem; margin: 2rem auto;
       padding: 0 1rem }
pre { font: 13px/1.4 ui-monospace, monospace; margin: 0; padding: .6rem .8rem; overflow-x: auto }
img { max-width: 100%; height: auto }
table { border-collapse: collapse }
td, th { border: 1px solid #d1d9e0; padding: .2rem .6rem; text-align: left }
.anchor-link, .prompt { display: none }
.input { border: 1px solid #d1d9e0; margin-top: 1rem }
.output_stderr, .output_error { background: #fff5f5 }
.verdict { white-space: pre-wrap; background: #e6f6ea; border-left: 4px solid #1a7f37 }
.verdict.failed { background: #ffebe9; border-color: #cf222e }
"""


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
    require_fields(notebook, options.settings, path)
    if then:
        if is_script:
            raise ValueError(f"--then adds a cell to a notebook, and {path.name} is a script.")
        notebook.cells += read_script(then).cells
    ours = path.resolve().parent == catalog.NOTEBOOKS
    if ours:
        for framework in frameworks(notebook):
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
        echo(f"\n{failure.describe(with_details=not failure.shown)}{caveat}\n", sys.stderr)
        verdict = failure.describe() + caveat
    else:
        verdict = f"{'The rehearsal ended' if options.max_steps else 'Finished'} in {seconds:.1f} s."
        if options.max_steps and not notes.trained:
            verdict += " No training step was seen, so no loop was shortened."
        echo(f"\n{verdict}\n")
    page = _render_report(notebook, source=path, verdict=f"{described}\n{verdict}", failed=bool(failure))
    write_text(report, page)
    echo(f"Report: {report}\n")
    return failure.exit_status if failure else 0


def _check_writable(report: Path) -> None:
    """Check that the report can be written before hours of training are spent."""
    if report.is_dir() or report.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--report takes the name of a file that ends in .html, not {report}.")
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=report.parent).close()
    except OSError as error:
        raise OSError(f"Cannot write the report {report} ({error}). Name another with --report.") from None


def _render_report(notebook: NotebookNode, *, source: Path, verdict: str, failed: bool) -> str:
    """Render an executed notebook as one HTML file that needs no network."""
    exporter = HTMLExporter(template_name="basic", embed_images=True)
    shown = v4.new_notebook()
    shown.cells = [_fresh_copy(cell) for cell in notebook.cells if _is_shown(cell)]
    body, _ = exporter.from_notebook_node(shown, {"metadata": {"path": str(source.parent)}})
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(source.name)}</title>\n"
        f"<style>{HtmlFormatter().get_style_defs('.highlight')}{_STYLE}</style>\n</head>\n<body>\n"
        f'<pre class="verdict{" failed" if failed else ""}">{html.escape(verdict)}</pre>\n'
        f"{body}\n</body>\n</html>\n"
    )


def _is_shown(cell: NotebookNode) -> bool:
    if cell.cell_type != "code":
        return bool(cell.cell_type == "markdown")
    return bool(cell.outputs) or not gets_the_kit(cell.source)


def _fresh_copy(cell: NotebookNode) -> NotebookNode:
    """Copy only a cell's content, because nbconvert rejects the invalid metadata that some editors leave.

    See `Exporter._validate_preprocessor` in
    https://github.com/jupyter/nbconvert/blob/v7.18.0/nbconvert/exporters/exporter.py
    """
    copy: NotebookNode
    if cell.cell_type == "markdown":
        copy = v4.new_markdown_cell(cell.source)
        copy.attachments = cell.get("attachments") or {}
    else:
        copy = v4.new_code_cell("# The bundled kit" if is_bundle_cell(cell.source) else cell.source)
        copy.outputs = tidy(cell.outputs)
    return copy
