import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import nbformat
from jupyter_core.paths import jupyter_path
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

ROOT = Path(__file__).resolve().parents[2]


def notebook_of(*sources, **metadata):
    """A source that begins with "# " is a markdown cell, unless it is a Colab form."""
    cells = [
        new_markdown_cell(source) if source[:2] == "# " and source[2] != "@" else new_code_cell(source)
        for source in sources
    ]
    return new_notebook(cells=cells, metadata=metadata)


def save(path, *sources, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook_of(*sources, **metadata), path)
    return path


def python_without_kit(folder, *, lacking=()):
    """A new environment with this one's libraries, but not the kit nor those named. Nothing is downloaded."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for source in site.getsitepackages():
        for entry in Path(source).glob("*"):
            ours = "tpu_notebook_kit" in entry.name or entry.name == "kit"
            hidden = ours or entry.name.split("-")[0] in (*lacking, "__pycache__")
            if not hidden and not (packages / entry.name).exists():
                (packages / entry.name).symlink_to(entry)
    (folder / "share" / "jupyter").mkdir(parents=True)
    templates = next(filter(os.path.isdir, jupyter_path("nbconvert")))
    (folder / "share" / "jupyter" / "nbconvert").symlink_to(templates)
    return folder / "bin" / "python"


def call(*arguments, cwd, python=sys.executable, **variables):
    """Run an interpreter that inherits no path to the checkout, and whose pip stays offline."""
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "PIP_"))
    }
    # Despite their names, the last two hold the values of pip's `build_isolation` and `compile` settings.
    pip = {
        "PIP_NO_INDEX": "1",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_BUILD_ISOLATION": "0",
        "PIP_NO_COMPILE": "0",
    }
    return subprocess.run(
        [python, *arguments],
        cwd=cwd,
        env=inherited | pip | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
