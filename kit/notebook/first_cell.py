"""The cell that opens every notebook and leaves `kit` imported. Standard library only."""

from __future__ import annotations

import json

TITLE = "# @title Get the kit: installed, in a checkout, as an uploaded wheel, or from git"

# Published notebooks recognise the kit by this file's path, so the file must never move.
_BODY = """\
KIT_GIT_URL = {git_url}  # @param {{type:"string"}}


def get_kit():
    import importlib.util
    import os
    import subprocess
    import sys
    from pathlib import Path

    marker = "notebook/first_cell.py"  # an unrelated package on PyPI is also called kit
    spec = importlib.util.find_spec("kit")
    other = spec and spec.origin
    if other and (Path(other).parent / marker).exists():
        return
    sys.modules.pop("kit", None)
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "kit" / marker).exists():
            sys.path.insert(0, str(folder))
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))
            return
    if other:
        raise ImportError(f"Another `kit` is in the way: {{other}}. Uninstall or rename it, then restart.")
    layouts = ("*", "datasets/*/*", "notebooks/*/*")
    folders = [Path.cwd(), *(folder for layout in layouts for folder in Path("/kaggle/input").glob(layout))]
    wheels = [wheel for folder in folders for wheel in folder.glob("tpu_notebook_kit-*-any.whl")]
    if not wheels and not KIT_GIT_URL.strip():
        raise ImportError(
            "The kit is not here. Put its git URL in KIT_GIT_URL above, or upload its wheel (made by "
            "`pip wheel --no-deps .` in a checkout) or attach it as a Kaggle data set. Then run this again."
        )
    origin = max(wheels, key=os.path.getmtime, default="git+" + KIT_GIT_URL.strip().removeprefix("git+"))
    pip = [sys.executable, "-m", "pip", "install", "--retries=1", origin]
    done = subprocess.run(pip, capture_output=True, text=True)
    if done.returncode:
        raise ImportError(f"pip could not install the kit. Is the internet on?\\n{{done.stderr}}")
    importlib.invalidate_caches()


get_kit()
import kit"""


def source(git_url: str = "") -> str:
    """The cell's code, with `git_url` in its form field."""
    return f"{TITLE}\n{_BODY.format(git_url=json.dumps(git_url))}"


def is_first_cell(code: str) -> bool:
    """Whether `code` is this cell, whatever its form field holds."""
    return code.lstrip().startswith(TITLE)


def added_code(code: str) -> str:
    """What a user wrote below the end of this cell, or of a bundle's, which ends alike."""
    return code.partition("\nget_kit()\nimport kit\n")[2].strip("\n")
