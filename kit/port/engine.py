"""Run a family's rules until they have nothing left to do, then its checks on the result.

Ending at a fixed point makes a second port change nothing. Checking the result, and not the input,
leaves no CUDA-only or removed call without a finding, whichever rule declined it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import libcst as cst

from kit.port import common, gpu, keras, pasted, xla
from kit.port.cell import LINE_END, Cell
from kit.port.common.imports import import_path
from kit.port.installed import Installed
from kit.port.libraries import is_standard
from kit.port.program import Diagnostic, Program, Rule
from kit.port.result import Change
from kit.port.syntax import Node, dotted, find, only_target, root, statements

_MAX_ROUNDS = 12


class Family(NamedTuple):
    """A kind of program. If two of its rules change the same node, the earlier rule wins."""

    name: str
    program: type[Program]
    # These take the family's own kind of program.
    rules: Sequence[Rule[Any]]
    checks: Sequence[Callable[[Any], None]]
    wants_tpu: bool = True


@dataclass
class Outcome:
    family: Family
    cells: list[Cell]
    # A notebook's new first cell. A script has its set-up inside its one cell.
    set_up: Cell | None = None
    changes: list[Change] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)


def port_cells(texts: Sequence[str], is_notebook: bool, folder: Path | None = None) -> Outcome:
    """`folder` is where the program's own modules are looked for."""
    cells = [pasted.repair(Cell(text), is_notebook) for text in texts]
    family = _family_of(Program(cells, is_notebook))
    outcome = Outcome(family, cells)
    if repairs := sum(_changed_lines(text, cell.text) for text, cell in zip(texts, cells, strict=True)):
        outcome.changes.append(Change("pasted", repairs, pasted.SUMMARY))
    program = family.program(cells, is_notebook)
    if lines := program.set_up():
        if is_notebook:
            outcome.set_up = Cell("\n".join(lines))
        else:
            program.edit.insert(_first_real_statement(program), *lines, "")
            outcome.cells = [Cell(program.edit.apply()[cells[0]])]
        outcome.changes.append(
            Change("set_up", 1, "set-up code is added, which prints the device that it finds")
        )
        program = _read(outcome, is_notebook)

    counts: Counter[str] = Counter()
    for _ in range(_MAX_ROUNDS):
        for rule in family.rules:
            program.edit.rule = rule.name
            rule.rewrite(program)
        changed = {
            cell: Cell(text) for cell, text in program.edit.apply().items() if cell is not outcome.set_up
        }
        stuck = [cell for cell, new in changed.items() if not new.tree]
        if len(stuck) == len(changed):
            break
        counts += program.edit.applied
        outcome.cells = [changed[c] if c in changed and changed[c].tree else c for c in outcome.cells]
        program = _read(outcome, is_notebook)
    else:
        stuck = outcome.cells[:1]
    for cell in stuck:
        program.report_text(cell, "", "todo", "not-rewritten", "This code could not be rewritten safely.")

    program.installed = Installed(import_path(program, folder))
    for check in (_check_syntax, *family.checks, *common.CHECKS):
        check(program)
    outcome.diagnostics = program.diagnostics
    for rule in family.rules:
        if count := counts[rule.name]:
            outcome.changes.append(Change(rule.name, count, rule.summary))
    return outcome


def _family_of(program: Program) -> Family:
    if xla.applies(program):
        return Family("xla", xla.XlaProgram, (*xla.RULES, *common.RULES), xla.CHECKS)
    if gpu.applies(program):
        return Family("gpu", gpu.GpuProgram, (*gpu.RULES, *common.RULES), gpu.CHECKS)
    if keras.needs_tensorflow(program):
        return Family("tensorflow", Program, keras.TENSORFLOW_RULES, keras.TENSORFLOW_CHECKS, wants_tpu=False)
    if keras.applies(program):
        return Family("keras", keras.KerasProgram, (*keras.RULES, *common.RULES), keras.CHECKS)
    return Family("none", Program, (), gpu.UNPORTED_CHECKS, wants_tpu=False)


def _check_syntax(program: Program) -> None:
    for cell in program.cells:
        if cell.error:
            message = f"This code was not ported, because it does not parse: {cell.error.reason}."
            problems = {cell.error.line: message} | dict(pasted.invalid_characters(cell.text))
            for line, problem in problems.items():
                advice = f"{problem} Port the file again after the fix."
                program.report_line(cell, line, "todo", "syntax", advice)


def _changed_lines(before: str, after: str) -> int:
    return sum(old != new for old, new in zip(LINE_END.split(before), LINE_END.split(after), strict=True))


def _read(outcome: Outcome, is_notebook: bool) -> Program:
    return outcome.family.program([*filter(None, [outcome.set_up]), *outcome.cells], is_notebook)


def _first_real_statement(program: Program) -> Node:
    """The set-up follows the docstring, standard imports and environment settings, and precedes the rest."""
    body = statements(cst.ensure_type(program.cells[0].tree, cst.Module))
    first = next((statement for statement in body if not _is_preamble(program, statement)), body[-1])
    return first if isinstance(first, cst.BaseCompoundStatement) else program.parents[first]


def _is_preamble(program: Program, statement: Node) -> bool:
    if isinstance(statement, cst.Import):
        return all(is_standard(dotted(alias.name)) for alias in statement.names)
    if isinstance(statement, cst.ImportFrom):
        return is_standard(dotted(statement.module))
    if isinstance(target := only_target(statement), cst.Subscript):
        return program.qualified(root(target)) == "os" and not find(statement, cst.Call)
    return isinstance(statement, cst.Expr) and isinstance(statement.value, cst.SimpleString)
