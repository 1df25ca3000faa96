"""Keep a checked program from installing or removing packages.

A program can reach pip through a magic, a shell script, `subprocess` or a library. So the installers
themselves are hidden, behind stand-ins that only note their command.
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

_COMMANDS = ("pip", "pip3", "pip{}.{}".format(*sys.version_info), "uv", "conda", "mamba", "micromamba")
_SYSTEM_COMMANDS = ("apt", "apt-get", "dpkg", "sudo")
_SCRIPT = '#!/bin/sh\necho "${0##*/} $*" >> "$KIT_SKIPPED_INSTALLS"\n'
_MODULE = """\
import os, sys

def main(args=None):
    with open(os.environ["KIT_SKIPPED_INSTALLS"], "a", encoding="utf-8") as log:
        print(__name__, *(sys.argv[1:] if args is None else args), file=log)
    return 0
"""


def disable(environment: dict[str, str], folder: Path) -> Path:
    """Put the stand-ins first on the environment's paths. Return the file that lists their calls."""
    for name in ("pip", "uv"):
        (package := folder / "modules" / name).mkdir(parents=True)
        (package / "__init__.py").write_text(_MODULE)
        (package / "__main__.py").write_text("from . import main\nmain()\n")
    for name in (*_COMMANDS, *_SYSTEM_COMMANDS):
        (folder / name).write_text(_SCRIPT)
        (folder / name).chmod(0o755)
    for variable, first in (("PATH", folder), ("PYTHONPATH", folder / "modules")):
        environment[variable] = os.pathsep.join(filter(None, [str(first), environment.get(variable)]))
    (log := folder / "log").touch()
    environment["KIT_SKIPPED_INSTALLS"] = str(log)
    return log


def redirected(code: str) -> str:
    """Lead to the stand-ins what would bypass them: conda's magics, which use a full path, and setup.py."""
    code = re.sub(r"(?m)(?:^([ \t]*)%|\A(?=conda +[a-z]))(?=(conda|mamba|micromamba) )", r"\1!", code)
    return re.sub(r"\bpython[\d.]* +\S*setup\.py\b[\w =-]*? (install|develop)\b", "pip install .", code)


def describe(log: Path) -> str:
    commands = dict.fromkeys(log.read_text("utf-8", "replace").splitlines())
    heading = (
        "\nThe check changes no packages, so it skipped these commands. Run those that it needs yourself:"
    )
    return "\n    ".join([heading, *commands]) if commands else ""
