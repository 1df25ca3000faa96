"""Report imports that nothing provides.

A port is often made on one machine and run on another. A package counts as available if it is installed
here, lies beside the file, is installed or written by the program, or comes with Colab's or Kaggle's TPU
runtime.
"""

from __future__ import annotations

import re
import sys
import tomllib
from pathlib import Path

from kit.port.common.imports import added_paths, is_optional
from kit.port.common.shell import shell_code
from kit.port.program import Program
from kit.port.syntax import Node

_PACKAGES = tomllib.loads(Path(__file__).with_name("packages.toml").read_text("utf-8"))
# Commands that bring files whose names the program does not spell out.
_FETCHES_CODE = re.compile(r"\bgit clone|\binstall\b.* (-r|-e|git\+)")
_NEEDS_CUDA = re.compile(r"""\.cuda\(|\.to\(\s*["']cuda|device\s*=\s*["']cuda|torch\.cuda\.\w+Tensor""")


def check(program: Program) -> None:
    commands = [text for _, text in shell_code(program)]
    commands += [
        c.text.lstrip().partition("\n")[0] if "file" in c.magic else c.text for c in program.cells if c.magic
    ]
    mentioned = set(re.findall(r"\w+", _normal(" ".join(commands))))
    fetches_code = any(map(_FETCHES_CODE.search, commands))
    paths = _normal(" ".join(added_paths(program)))
    reported = program.lines_with("removed", "gpu-library")
    seen = {"kit", "__main__", *sys.stdlib_module_names}
    for node, name in sorted(program.all_imports(), key=lambda pair: program.order[pair[0]]):
        package, cell = name.partition(".")[0], program.cell(node)
        if not package:
            _check_relative(program, node)
        elif _NEEDS_CUDA.search(program.installed.local_source(name)):
            program.todo(
                node,
                "other-file",
                f"The module `{package}` beside this file moves tensors to CUDA itself, and only the given "
                "file is ported. Port that module too, and put the result in its place.",
            )
        if not package or package in seen or is_optional(program, node):
            continue
        seen.add(package)
        if program.installed.has(package) or {_normal(package), _normal(_pip_name(package))} & mentioned:
            continue
        if (cell, cell.line_of(node)) not in reported:
            _report_absent(program, node, package, fetches_code or _normal(package) in paths)


def _normal(text: str) -> str:
    return re.sub(r"(?<=\w)-(?=[a-z])", "_", text.lower())


def _pip_name(package: str) -> str:
    return _PACKAGES["pip_names"].get(package, package)


def _check_relative(program: Program, node: Node) -> None:
    if program.is_notebook:
        program.todo(
            node, "missing-module", "A notebook cannot import relative to a package. Remove the dot."
        )
    else:
        program.warn(node, "unchecked-import", "This import is relative to a package, and was not checked.")


def _report_absent(program: Program, node: Node, package: str, may_be_fetched: bool) -> None:
    install = f"`{'%' if program.is_notebook else ''}pip install {_pip_name(package)}`"
    absent = f"`{package}` is not installed on this machine, so its names were not checked."
    if package in _PACKAGES["both"]:
        program.note(node, "unchecked-import", f"{absent} The TPU runtimes of Kaggle and Colab have it.")
    elif package in _PACKAGES["kaggle"] or package in _PACKAGES["colab"]:
        place = "Kaggle" if package in _PACKAGES["kaggle"] else "Colab"
        is_on_pypi = not package.startswith(("kaggle_", "google"))
        elsewhere = f"elsewhere, run {install}" if is_on_pypi else "elsewhere, remove the code that uses it"
        program.warn(node, "unchecked-import", f"{absent} {place}'s TPU runtime has it; {elsewhere}.")
    elif may_be_fetched:
        program.warn(
            node,
            "unchecked-import",
            f"{absent} The program fetches code or changes the import path, which may provide it.",
        )
    else:
        program.todo(
            node,
            "missing-module",
            f"`{package}` is not installed on this machine, does not lie beside this file, and is not known "
            "to come with the TPU runtime of Colab or Kaggle. If it is your own module, put it beside this "
            "file. If it is a package, install it with pip; in a notebook, add a `%pip install` line for it.",
        )
