"""All cells as one tree, indexed by the kind of node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import libcst as cst

from kit.port.cell import Cell
from kit.port.magics import MASK
from kit.port.syntax import Node, method, statements

N = TypeVar("N", bound=cst.CSTNode)


class Tree:
    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = cells
        self.parents: dict[Node, Node] = {}
        self.order: dict[Node, int] = {}
        self._cell_of = {cell.tree: cell for cell in cells if cell.tree}
        self._by_type: dict[type, list[Any]] = defaultdict(list)
        self._by_method: dict[str, list[cst.Call]] = defaultdict(list)
        self._blocks: dict[Node, tuple[list[Node], dict[Node, int]]] = {}
        for cell in cells:
            self.parents.update(cell.parents)
            for node in cell.nodes:
                self.order[node] = len(self.order)
                self._by_type[type(node)].append(node)
        for call in self.every(cst.Call):
            self._by_method[method(call)].append(call)

    def every(self, kind: type[N]) -> list[N]:
        return self._by_type[kind]

    def every_of(self, *kinds: type[Node]) -> list[Any]:
        """For kinds that share the fields that the caller needs."""
        return [node for kind in kinds for node in self._by_type[kind]]

    def methods(self, *names: str) -> list[cst.Call]:
        """Calls of the form `anything.name(...)`."""
        return [call for name in names for call in self._by_method[name]]

    def magics(self) -> Iterator[tuple[Node, str]]:
        """Each `!command` or `%magic`: its statement, and its text."""
        for name in self.every(cst.Name):
            parent = self.parents[name]
            if name.value[0] == MASK and not (isinstance(parent, cst.Attribute) and parent.attr is name):
                statement = self.statement(name)
                yield statement, self.text(statement)

    def ancestors(self, node: Node) -> Iterator[Node]:
        while node in self.parents:
            yield (node := self.parents[node])

    def enclosing(self, node: Node, kind: type[N]) -> N | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, kind)), None)

    def is_inside(self, node: Node, outer: Node) -> bool:
        return node is outer or outer in self.ancestors(node)

    def cell(self, node: Node) -> Cell:
        *_, module = node, *self.ancestors(node)
        return self._cell_of[cst.ensure_type(module, cst.Module)]

    def text(self, node: Node) -> str:
        cell = self.cell(node)
        return cell.text[slice(*cell.span(node))]

    def statement(self, node: Node) -> Node:
        """The innermost statement that holds the node."""
        while not isinstance(node, cst.BaseSmallStatement | cst.BaseCompoundStatement):
            node = self.parents[node]
        return node

    def is_statement(self, node: Node) -> bool:
        """Whether this expression's value is thrown away."""
        return isinstance(self.parents[node], cst.Expr)

    def block(self, statement: Node) -> Node:
        parent = self.parents[statement]
        return self.parents[parent] if isinstance(parent, cst.SimpleStatementLine) else parent

    def neighbours(self, statement: Node, step: int) -> Iterator[Node]:
        """The next statements of the same block, forwards or backwards. Far ones are of no interest."""
        block = self.block(statement)
        if isinstance(block, cst.If):  # an `elif`
            return
        if block not in self._blocks:
            inner = statements(block)
            self._blocks[block] = inner, {node: index for index, node in enumerate(inner)}
        inner, places = self._blocks[block]
        for index in range(places[statement] + step, places[statement] + 30 * step, step):
            if 0 <= index < len(inner):
                yield inner[index]

    def call_of(self, function: Node) -> cst.Call | None:
        parent = self.parents[function]
        return parent if isinstance(parent, cst.Call) and parent.func is function else None

    def attribute_of(self, node: Node) -> cst.Attribute | None:
        parent = self.parents[node]
        return parent if type(parent) is cst.Attribute and parent.value is node else None

    def method_on(self, node: Node) -> cst.Call | None:
        """The call `node.anything(...)`."""
        attribute = self.attribute_of(node)
        return self.call_of(attribute) if attribute else None

    def passed_to(self, node: Node) -> cst.Call | None:
        parent = self.parents[node]
        call = self.parents[parent] if isinstance(parent, cst.Arg) else None
        return call if isinstance(call, cst.Call) else None

    def conditions(self, node: Node) -> Iterator[tuple[cst.BaseExpression, bool]]:
        """The tests that the node lies under, and whether it is on their true side."""
        for outer in self.ancestors(node):
            if isinstance(outer, cst.If | cst.IfExp) and node is not outer.test:
                yield outer.test, node is outer.body
            elif isinstance(outer, cst.BooleanOperation) and node is outer.right:
                yield outer.left, isinstance(outer.operator, cst.And)
            node = outer
