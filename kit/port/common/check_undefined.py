"""Report names that the program reads but never defines, or reads before it defines them."""

from __future__ import annotations

import json
import os
import re
import subprocess
from bisect import bisect_left
from collections import defaultdict
from functools import cache
from itertools import accumulate

import libcst as cst
from ruff.__main__ import find_ruff_bin

from kit.errors import KitError
from kit.port.cell import MASK, Cell
from kit.port.common.imports import is_guarded
from kit.port.libraries import REMOVED
from kit.port.names import Variable
from kit.port.program import Program
from kit.port.syntax import LOOPS, is_name, label, walk, words

# Where the program has a star import, ruff gives F405 instead of F821.
_CODES = ("F821", "F405")
_RUFF_OPTIONS = (
    *("--isolated", "--no-cache", "--ignore-noqa", "--exit-zero", "--target-version=py311"),
    *(f"--select={','.join(_CODES)}", "--output-format=json"),
)
_IPYTHON = re.compile(r"get_ipython|display|In|Out|_{1,3}|_i{1,3}|_i?\d+|_[iod]h")
_DEFINES_NAMES = re.compile(r"%(run|pylab|load|store +-r)\b")
_CONDITIONAL = (*LOOPS, cst.If, cst.IfExp, cst.BooleanOperation, cst.Try, cst.Match, cst.Annotation)


def check(program: Program) -> None:
    known = _bound_outside_python(program)
    if not program.is_notebook:
        known |= {"__file__", "__path__"}
    runs_in_ipython = program.is_notebook or any(program.magics())
    stars = list(dict.fromkeys(module for _, module in program.star_imports))
    hidden_source = _hidden_source(program)
    for variable, reads in _undefined_reads(program).items():
        name, is_bound = reads[0].value, bool(variable.bindings or variable.imports)
        if name in known or name[0] == MASK or (runs_in_ipython and _IPYTHON.fullmatch(name)):
            continue
        if is_bound:
            reads = _too_early(program, variable, reads)[:1]
        reads = [read for read in reads if not _is_expected_to_fail(program, read)]
        given = {module: program.installed.star_may_bind(module, name) for module in stars if reads}
        if not reads or any(given.values()):
            continue
        unread = next((f"`from {module} import *`" for module in given if given[module] is None), "")
        if source := unread or hidden_source:
            program.warn(
                reads[0],
                "unchecked-name",
                f"`{name}` is not defined before this line. "
                f"It may come from {source}, which could not be read.",
            )
            continue
        for read in reads:
            program.todo(read, "undefined-name", _message(name, is_bound))


def _undefined_reads(program: Program) -> dict[Variable, list[cst.Name]]:
    """Give ruff all cells as one script, and find the names that it reports."""
    cells = [cell for cell in program.cells if cell.tree]
    starts = [0, *accumulate(len(cell.masked.lines) for cell in cells)]
    names_in = cache(_names_by_position)
    found: dict[Variable, list[cst.Name]] = defaultdict(list)
    for line, column in _run_ruff("".join(f"{line}\n" for cell in cells for line in cell.masked.lines)):
        index = bisect_left(starts, line) - 1
        # A name inside a quoted annotation has no node, and is never evaluated.
        if name := names_in(cells[index]).get((line - starts[index], column)):
            found[program.variable(name)].append(name)
    # ruff assumes that `__file__` exists, and every name in a `global` statement.
    assumed = {label(item.name) for statement in program.every(cst.Global) for item in statement.names}
    for variable in map(program.global_named, assumed | {"__file__"}):
        if not (variable.bindings or variable.imports):
            found[variable] = [read for read in variable.reads if not program.enclosing(read, cst.Global)]
    return {variable: reads for variable, reads in found.items() if reads}


def _run_ruff(source: str) -> list[tuple[int, int]]:
    """The line, from 1, and the column, from 0, of each undefined name."""
    done = subprocess.run(
        [find_ruff_bin(), "check", *_RUFF_OPTIONS, "-"],
        input=source.encode(),
        capture_output=True,
        # `--isolated` ignores configuration files, but not variables such as RUFF_OUTPUT_FILE.
        env={name: value for name, value in os.environ.items() if not name.startswith("RUFF_")},
    )
    if done.returncode:
        raise KitError(f"ruff could not check the program's names: {done.stderr.decode(errors='replace')}")
    places = [entry["location"] for entry in json.loads(done.stdout) if entry["code"] in _CODES]
    return [(place["row"], place["column"] - 1) for place in places]


def _names_by_position(cell: Cell) -> dict[tuple[int, int], cst.Name]:
    return {cell.position_of(node): node for node in cell.nodes if type(node) is cst.Name}


def _message(name: str, is_bound: bool) -> str:
    if is_bound:
        return f"`{name}` is defined only further down, so running from the top fails here. Move it up."
    if name in REMOVED.builtins:
        return f"`{name}` belongs to Python 2. Use `{REMOVED.builtins[name]}`."
    if name == "__file__":
        return "A notebook has no `__file__`. Use the working directory, `Path.cwd()`."
    if name == "display":
        return "`display` is built in only in a notebook. Import it from `IPython.display`."
    return f"`{name}` is never defined or imported. Define it, import it, or remove the code that uses it."


def _bound_outside_python(program: Program) -> set[str]:
    """Names that may be bound in text that ruff does not see."""
    # A cell that does not parse has its own finding. `%%capture out` and `%prun x = f()` bind a name.
    texts = [cell.text for cell in program.cells if not (cell.tree or cell.is_foreign)]
    texts += [line[0] for cell in program.cells if (line := re.match(r"\s*%%.*", cell.text))]
    texts += [text.rpartition("=")[0] for _, text in program.magics() if text.startswith("%")]
    return set(re.findall(r"\w+", " ".join(texts)))


def _hidden_source(program: Program) -> str:
    """Something in the program that can define any global name."""
    for _, text in program.magics():
        if magic := _DEFINES_NAMES.match(text):
            return f"`{magic[0]}`"
    for call in program.every(cst.Call):
        outer = program.parents[call]
        is_written = isinstance(outer, cst.Subscript) and not program.is_read(outer)
        if is_name(call.func, "globals", "locals", "vars") and (is_written or label(outer) == "update"):
            return f"`{label(call.func)}()`"
        if is_name(call.func, "exec"):
            return "`exec`"
    return ""


def _too_early(program: Program, variable: Variable, reads: list[cst.Name]) -> list[cst.Name]:
    """The reads that are sure to run before anything has defined the name.

    ruff also reports a name that an earlier pass of a loop defines, or that is deleted further down.
    """
    places = [*variable.values(), *(entry.node for entry in variable.imports)]
    first = min(program.order[place] for place in places)
    early = (read for read in reads if program.order[read] < first and program.is_global_code(read))
    return [read for read in early if not program.enclosing(read, *_CONDITIONAL)]


def _is_expected_to_fail(program: Program, read: cst.Name) -> bool:
    is_tested = any(
        read.value in words(test) and any(is_name(n, "globals", "locals", "dir", "vars") for n in walk(test))
        for test, _ in program.conditions(read)
    )
    return is_tested or is_guarded(program, read, "NameError")
