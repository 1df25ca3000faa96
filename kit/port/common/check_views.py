"""Report `q, k, v = x.chunk(3)` followed by `q *= scale`, which old attention layers often have.

Autograd now refuses to change one of several views in place. See `handle_view_on_rebase` in
https://github.com/pytorch/pytorch/blob/v2.9.0/torch/csrc/autograd/variable.cpp.
"""

from __future__ import annotations

import re
from bisect import bisect
from functools import cache

import libcst as cst

from kit.port.cell import Cell
from kit.port.names import Names, Variable
from kit.port.program import Program
from kit.port.syntax import Node, label

_SPLITS = ("chunk", "unbind")
_PROBLEM = "changes a part from `chunk` or `unbind` in place, which autograd no longer allows."
_FIX = "Write `x = x * y` instead of `x *= y`."


def check(program: Program) -> None:
    for change in _changed_views(program):
        program.todo(change, "view-in-place", f"This line {_PROBLEM} {_FIX}")
    lines_in = cache(_lines_in)
    for node, name in program.all_imports():
        for line in lines_in(program.installed.local_source(name)) if name[0] != "." else ():
            module = name.partition(".")[0]
            program.todo(
                program.statement(node),
                "view-in-place",
                f"In the module `{module}`, `{line}` {_PROBLEM} {_FIX}",
            )


def _lines_in(source: str) -> list[str]:
    if not re.search("|".join(_SPLITS), source):
        return []
    names = Names([Cell(source)])
    return [names.text(change) for change in _changed_views(names)]


def _changed_views(names: Names) -> list[cst.AugAssign]:
    @cache
    def in_order(variable: Variable) -> list[Node]:
        return sorted((variable.values()), key=names.order.__getitem__)

    found = []
    for change in names.every(cst.AugAssign):
        function = names.enclosing(change, cst.FunctionDef)
        if function and function.name.value == "forward" and isinstance(change.target, cst.Name):
            values = in_order(names.variable(change.target))
            earlier = bisect(values, names.order[change], key=names.order.__getitem__)
            if earlier and label(getattr(values[earlier - 1], "func", None)) in _SPLITS:
                found.append(change)
    return found
