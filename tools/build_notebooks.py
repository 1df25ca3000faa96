"""Turn notebooks/scripts/NAME.py into notebooks/NAME.ipynb, with the outputs of a real run.

Run it as `python -m tools.build_notebooks NAME...`.
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jupytext
import nbformat
import yaml
from nbformat import NotebookNode

from kit.notebook import catalog, first_cell
from kit.notebook.endings import INTERRUPTED
from kit.notebook.environment import RunOptions, run_environment
from kit.notebook.files import (
    KAGGLE_LIMIT_BYTES,
    KERNELSPEC,
    code_cells,
    notebook_text,
    read_notebook,
    write_notebook,
)
from kit.notebook.kernel import execute
from kit.notebook.metadata import preselect, section
from kit.notebook.outputs import tidy

# Paths that are the same for every user, such as /kaggle/working, may be printed.
_LOCAL_PATH = re.compile(
    r"(?<![\w./~-])/(?:home|Users|root|tmp|work|workspace|private|opt|usr|mnt|srv|var/folders)/[^\s'\"<]*"
    r"|\S*/site-packages/\S*"
)
# A notebook is uploaded without its repository, so it can link only to full URLs and to its own headings.
_RELATIVE_LINK = re.compile(r"\]\((?!https://|#)([^)]*)\)")


def checks_of(notebook: Path) -> Path:
    """Return the path of the assertions that run in a notebook's kernel after its last cell."""
    return notebook.parent / "checks" / f"{notebook.stem}.py"


def from_script(script: Path) -> NotebookNode:
    """Convert a script to a notebook without running it, and insert the shared first cell after the title."""
    parsed = jupytext.reads(script.read_text(encoding="utf-8-sig"), fmt="py:percent")
    cells, options = parsed.cells, section(parsed.metadata, "kit")
    if cells and cells[0].cell_type == "raw":
        # Jupytext puts the header keys that are outside `jupyter:` into a raw cell. See
        # `header_to_metadata_and_cell` in
        # https://github.com/mwouts/jupytext/blob/v1.19.8/src/jupytext/header.py
        options |= section(yaml.safe_load(cells.pop(0).source.strip("-\n")), "kit")
    if unknown := set(options) - {"accelerator", "cores", "device"}:
        raise ValueError(
            f"{script.name}: unknown header keys {sorted(unknown)}. Use accelerator, cores, device."
        )
    if not cells or cells[0].cell_type != "markdown":
        raise ValueError(f"{script.name} must begin with a title cell: `# %% [markdown]`.")
    cells.insert(1, nbformat.v4.new_code_cell(first_cell.source(), metadata=first_cell.FOLDED))
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"
        cell.metadata.pop("lines_to_next_cell", None)
    metadata = {"kernelspec": KERNELSPEC, "language_info": {"name": "python"}, "kit": options}
    preselect(metadata, options.get("accelerator"))
    notebook: NotebookNode = nbformat.v4.new_notebook(cells=cells, metadata=metadata)
    return notebook


def is_stale(notebook: NotebookNode, script: Path) -> bool:
    def written(version: NotebookNode) -> object:
        return version.metadata, [(cell.cell_type, cell.source, cell.metadata) for cell in version.cells]

    return written(notebook) != written(from_script(script))


def problems(notebook: NotebookNode) -> list[str]:
    """Return the problems that must be fixed before a built notebook is published."""
    found = []
    if (size := len(notebook_text(notebook).encode())) >= KAGGLE_LIMIT_BYTES:
        found.append(
            f"it has {size:,} bytes, and Kaggle refuses 1 MB or more: draw fewer or smaller pictures"
        )
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    found += [
        f"its link to {link} will be dead once the notebook is uploaded: use a full URL"
        for link in _RELATIVE_LINK.findall(prose)
    ]
    for number, cell in enumerate(code_cells(notebook), 1):
        if re.search(r"(?m)^\s*assert\b", cell.source):
            found.append(f"code cell {number} asserts: move that to notebooks/checks")
        if cell.execution_count is None and cell.source.strip():
            found.append(f"code cell {number} was not run")
        for output in cell.outputs:
            if output.output_type == "error":
                found.append(f"code cell {number} stores an error: {output.ename}")
            elif path := _LOCAL_PATH.search("\n".join(_texts(output))):
                found.append(f"code cell {number} shows a path of this machine: {path.group()}")
    return found


def _texts(output: NotebookNode) -> Iterator[str]:
    """Everything in an output that a reader sees as text."""
    if output.output_type == "stream":
        yield output.text
    yield from output.get("traceback", [])
    yield from (value for kind, value in output.get("data", {}).items() if kind.startswith("text/"))


def build(script: Path, target: Path, *, keep_outputs: bool = False) -> list[str]:
    """Run a script, write it to `target`, and return its problems.

    If the run or the notebook's checks fail, the old file is left unchanged.
    """
    notebook = from_script(script)
    if keep_outputs:
        _copy_outputs(read_notebook(target), notebook)
    else:
        with tempfile.TemporaryDirectory(prefix="kit-") as scratch:
            folder, checks = Path(scratch).resolve(), checks_of(target)
            notebook.cells.append(
                nbformat.v4.new_code_cell(checks.read_text("utf-8") if checks.exists() else "")
            )
            if failure := execute(
                notebook, environment=run_environment(notebook, RunOptions()), folder=folder
            ):
                if failure is INTERRUPTED:
                    raise KeyboardInterrupt
                return [f"{failure.summary}\n{failure.details}"]
        notebook.cells.pop()
        for cell in code_cells(notebook):
            cell.outputs = tidy(cell.outputs, folder)
    write_notebook(notebook, target)
    return problems(notebook)


def _copy_outputs(old: NotebookNode, new: NotebookNode) -> None:
    old_cells, new_cells = code_cells(old), code_cells(new)
    # The shared first cell has no output, so a change to it needs no run.
    if [cell.source for cell in old_cells[1:]] != [cell.source for cell in new_cells[1:]]:
        raise ValueError("The code has changed, so the outputs cannot be kept. Leave out --keep-outputs.")
    for old_cell, new_cell in zip(old_cells, new_cells, strict=True):
        new_cell.outputs, new_cell.execution_count = old_cell.outputs, old_cell.execution_count


def main(argv: list[str] | None = None) -> int:
    known = sorted(script.stem for script in catalog.SCRIPTS.glob("*.py"))
    parser = argparse.ArgumentParser(
        prog="python -m tools.build_notebooks", description=__doc__.split("\n")[0]
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(known)}")
    parser.add_argument(
        "--keep-outputs",
        action="store_true",
        help="keep the stored outputs instead of running, if only the text has changed",
    )
    options = parser.parse_args(argv)
    names = [Path(name).stem for name in options.names] or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no notebooks/scripts/{unknown[0]}.py")
    status = 0
    for name in names:
        target = catalog.NOTEBOOKS / f"{name}.ipynb"
        try:
            found = build(catalog.SCRIPTS / f"{name}.py", target, keep_outputs=options.keep_outputs)
        except (OSError, ValueError) as error:
            found = [str(error)]
        for problem in found:
            print(f"{name}: {problem}", file=sys.stderr)
            status = 1
        if not found:
            print(f"Wrote notebooks/{target.name} ({target.stat().st_size // 1000} kB)")
    return status


if __name__ == "__main__":
    sys.exit(main())
