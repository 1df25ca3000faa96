"""The first cell of every notebook, which finds or installs the kit. It uses only the standard library."""

from __future__ import annotations

import json

TITLE = "# @title Get the kit: installed, in a checkout, as an uploaded wheel, or from git"
# This metadata collapses a cell to its title in Colab, JupyterLab and Kaggle.
FOLDED = {"cellView": "form", "jupyter": {"source_hidden": True}, "_kg_hide-input": True}

# Do not move this file. Published notebooks look for it to tell this kit from the unrelated `kit` on PyPI.
_BODY = """\
import importlib.util, io, os, pathlib, subprocess, sys, zipfile  # noqa: E401

_found, _here = getattr(importlib.util.find_spec("kit"), "origin", None), pathlib.Path.cwd()
if not (_found and pathlib.Path(_found).parent.joinpath("notebook/first_cell.py").exists()):
    sys.modules.pop("kit", None)
    _mark, _upload = "kit/notebook/first_cell.py", _here / "kit-upload"
    _layouts = ("*", "datasets/*/*", "notebooks/*/*")
    _inputs = [at for layout in _layouts for at in pathlib.Path("/kaggle/input").glob(layout)]
    _wheels = [wheel for at in (_here, *_inputs) for wheel in at.glob("tpu_notebook_kit-*-any.whl")]
    _homes = [at for at in (_here, *_here.parents, _upload, *_upload.glob("*")) if (at / _mark).exists()]
    _in_colab = "google.colab" in sys.modules and "KAGGLE_KERNEL_RUN_TYPE" not in os.environ
    if _in_colab and not (_homes or _found or _wheels or KIT_GIT_URL.strip()):
        print("The kit is not here yet. Upload the project's zip or its wheel.")
        for _file in map(io.BytesIO, importlib.import_module("google.colab.files").upload().values()):
            if zipfile.is_zipfile(_file):
                zipfile.ZipFile(_file).extractall(_upload)
        _homes = [at for at in (_upload, *_upload.glob("*")) if (at / _mark).exists()]
    if _homes:
        sys.path.insert(0, str(_homes[0]))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.getenv("PYTHONPATH")]))
    elif _found:
        raise ImportError(f"Another `kit` is in the way: {_found}. Uninstall or rename it, then restart.")
    else:
        if not _wheels and not KIT_GIT_URL.strip():
            raise ImportError("Set KIT_GIT_URL here, or upload the kit's wheel (`pip wheel --no-deps .`).")
        _from = max(_wheels, key=os.path.getmtime, default="git+" + KIT_GIT_URL.strip().removeprefix("git+"))
        _pip = [sys.executable, "-m", "pip", "install", "--retries=1", _from]
        if (_done := subprocess.run(_pip, capture_output=True, text=True)).returncode:
            raise ImportError(f"pip could not install the kit. Is the internet on?\\n{_done.stderr}")
        importlib.invalidate_caches()
import kit"""


def source(git_url: str = "") -> str:
    """The cell's code, with `git_url` in its form field."""
    return f'{TITLE}\nKIT_GIT_URL = {json.dumps(git_url)}  # @param {{type:"string"}}\n{_BODY}'


def is_first_cell(code: str) -> bool:
    """Whether `code` is this cell, of any release, whatever its form field holds."""
    return code.lstrip().startswith(TITLE)


def added_code(code: str) -> str:
    """Return what a user added at the end of this cell or of a bundle's cell. Both end with `import kit`."""
    return code.partition("\nimport kit\n")[2].strip("\n")
