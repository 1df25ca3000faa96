"""What a rule is, and what it is handed: the indexed program, with ways to change it and to report on it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Generic, Literal, NamedTuple, TypeVar

import libcst as cst

from kit.port.cell import Cell
from kit.port.edits import Edits
from kit.port.installed import Installed
from kit.port.names import Import, Names
from kit.port.syntax import Node, dotted, only_target, root
from kit.runtime.removed import XM, XR

Level = Literal["todo", "warning", "note"]

_SHORT_NAMES = {XM: "xm", XR: "xr", "torch_xla.distributed.parallel_loader": "pl"}


class Diagnostic(NamedTuple):
    """What a check reports. It becomes a `Finding` when its cell's number is known."""

    cell: Cell
    line: int
    level: Level
    code: str
    message: str


class Program(Names):
    def __init__(self, cells: Sequence[Cell], is_notebook: bool) -> None:
        super().__init__(cells)
        self.is_notebook = is_notebook
        self.edit = Edits(self)
        self.diagnostics: list[Diagnostic] = []
        self.installed = Installed()
        # The imports added in this round: the function that got each one (None if global), and the module.
        self._added: set[tuple[Node | None, str]] = set()
        self.references  # noqa: B018 (aliases resolve only in source order)

    def set_up(self) -> list[str]:
        """The lines to put before the program; none if it has them."""
        return []

    def report(self, node: Node, level: Level, code: str, message: str) -> None:
        cell = self.cell(node)
        self.report_line(cell, cell.line_of(node), level, code, message)

    def report_line(self, cell: Cell, line: int, level: Level, code: str, message: str) -> None:
        self.diagnostics.append(Diagnostic(cell, line, level, code, message))

    def todo(self, node: Node, code: str, message: str) -> None:
        self.report(node, "todo", code, message)

    def warn(self, node: Node, code: str, message: str) -> None:
        self.report(node, "warning", code, message)

    def note(self, node: Node, code: str, message: str) -> None:
        self.report(node, "note", code, message)

    def report_text(self, cell: Cell, pattern: str, level: Level, code: str, message: str) -> None:
        """Report the first line of the cell's raw text that matches."""
        if match := re.search(pattern, cell.text):
            self.report_line(cell, cell.text.count("\n", 0, match.start()) + 1, level, code, message)

    def lines_with(self, *codes: str) -> set[tuple[Cell, int]]:
        """The cells and lines that already have a finding with one of these codes."""
        return {
            (diagnostic.cell, diagnostic.line) for diagnostic in self.diagnostics if diagnostic.code in codes
        }

    @cached_property
    def _global_imports(self) -> dict[str, Import]:
        """The first import of each module under a global name that nothing else is assigned to."""
        found: dict[str, Import] = {}
        for entry in self.imports:
            variable = self.global_named(entry.name)
            if variable is self.variable_of(entry) and not variable.bindings:
                found.setdefault(entry.meaning, entry)
        return found

    def module_name(self, module: str) -> str | None:
        """The global name under which the program imports this module."""
        entry = self._global_imports.get(module)
        return entry.name if entry else None

    def name_assigned_from(self, *factories: str) -> str | None:
        """The name that is given the result of one of these calls."""
        targets = (only_target(self.parents[call]) for call in self.calls(*factories))
        return next((dotted(target) for target in targets if isinstance(target, cst.Name)), None)

    def kit_lines(self, framework: str) -> tuple[str, list[str]]:
        """The kit's name in this program, and the lines that import it and install the framework."""
        name = self.module_name("kit") or self.free_name("kit", "notebook_kit")
        return name, [f"import {aliased('kit', name)}", "", f'{name}.setup("{framework}")']

    @cached_property
    def _block_imports(self) -> dict[tuple[Node, str], Import]:
        """The first import of each module in each block."""
        return {(self._block_of(entry), entry.meaning): entry for entry in reversed(self.imports)}

    def _block_of(self, entry: Import) -> Node:
        return self.block(self.parents[entry.node])

    def name_for(self, module: str, beside: Node) -> str | None:
        """The module's name at `beside`. A missing import is added next to the import that `beside` uses."""
        start = root(beside)
        if not (imports := self.imports_behind(start)):
            return None
        function = self.enclosing(imports[0].node, cst.FunctionDef)
        if self._added & {(None, module), (function, module)}:
            return None  # The next round will show whether that import also serves this place.
        earlier = self._global_imports.get(module)
        if earlier and self.order[earlier.node] <= self.order[imports[0].node]:
            return earlier.name
        if name := self._imported_above(module, start):
            return name
        near = self._block_imports.get((self._block_of(imports[0]), module))
        if near and self.order[near.node] < self.order[start]:
            return near.name
        name, line = self._new_import(module, function)
        firsts = {self._block_of(entry): self.parents[entry.node] for entry in reversed(imports)}
        for statement in firsts.values():
            self.edit.insert(statement, line, after=True)
        return name

    def name_above(self, module: str, node: Node) -> str | None:
        """The module's name at `node`. A missing import is added above the node's outermost statement."""
        if (name := self._imported_above(module, node)) or (None, module) in self._added:
            return name
        name, line = self._new_import(module, None)
        *_, statement, _ = self.ancestors(node)
        self.edit.insert(statement, line)
        return name

    def _imported_above(self, module: str, node: Node) -> str | None:
        """The name from an import that is sure to have run before the node."""
        entry = self._unconditional_imports.get(module)
        is_above = entry and self.order[entry.node] < self.order[node]
        is_visible = entry and self.variable_at(entry.name, node) is self.variable_of(entry)
        return entry.name if entry and is_above and is_visible else None

    @cached_property
    def _unconditional_imports(self) -> dict[str, Import]:
        entries = (entry for entry in reversed(self.imports) if type(self._block_of(entry)) is cst.Module)
        return {entry.meaning: entry for entry in entries if not self.variable_of(entry).bindings}

    def _new_import(self, module: str, function: Node | None) -> tuple[str, str]:
        """The name for a module that the caller is about to import, and the line that does it."""
        self._added.add((function, module))
        name = self.module_name(module) or self.free_name(_SHORT_NAMES.get(module, module.replace(".", "_")))
        return name, f"import {aliased(module, name)}"


def aliased(imported: str, name: str) -> str:
    """The part of an import statement that binds `imported` to this name."""
    return imported if imported == name else f"{imported} as {name}"


P = TypeVar("P", bound=Program, contravariant=True)


class Rule(NamedTuple, Generic[P]):
    name: str
    summary: str
    rewrite: Callable[[P], None]


def rule(summary: str) -> Callable[[Callable[[P], None]], Rule[P]]:
    """Make the function `rewrite_NAME` a rule. NAME appears in the JSON report, so it must not change."""
    return lambda rewrite: Rule(rewrite.__name__.removeprefix("rewrite_"), summary, rewrite)
