"""Questions about one node, and an index of the nodes of all cells."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import libcst as cst

from kit.port.cell import MASK, Cell, children

Node = cst.CSTNode
LOOPS = (cst.For, cst.While)
N = TypeVar("N", bound=cst.CSTNode)


def walk(node: Node) -> Iterator[Node]:
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(list(children(node))))


def find(node: Node, kind: type[N]) -> list[N]:
    """The nodes of this kind at any depth inside the node, and the node itself if it is one."""
    return [inner for inner in walk(node) if isinstance(inner, kind)]


def elements(node: Node | None) -> list[cst.BaseExpression]:
    """The values in a tuple or a list; none for any other node."""
    return [element.value for element in node.elements] if isinstance(node, cst.Tuple | cst.List) else []


def string(node: Node | None) -> str | None:
    if not isinstance(node, cst.SimpleString):
        return None
    if "\\" not in node.value:
        return node.raw_value
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        value = node.evaluated_value
    return value if isinstance(value, str) else None


def integer(node: Node | None) -> int | None:
    return node.evaluated_value if isinstance(node, cst.Integer) else None


def is_name(node: Node | None, *names: str) -> bool:
    return isinstance(node, cst.Name) and node.value in names


def subscript_key(node: cst.Subscript) -> cst.BaseExpression | None:
    index = node.slice[0].slice
    return index.value if len(node.slice) == 1 and isinstance(index, cst.Index) else None


def label(node: Node | None) -> str:
    """What a value is called: "device" for `device`, `self.device` and `config["device"]`."""
    if type(node) is cst.Name:
        return node.value
    if type(node) is cst.Attribute:
        return node.attr.value
    if type(node) is cst.Subscript:
        return string(subscript_key(node)) or ""
    return ""


def name_matches(node: Node | None, pattern: str) -> bool:
    return bool(re.search(pattern, label(node), re.IGNORECASE))


def dotted(node: Node | None) -> str:
    """`a.b.c` as written; empty for any other expression."""
    if isinstance(node, cst.Attribute):
        return (base := dotted(node.value)) and f"{base}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else ""


def root(node: Node) -> Node:
    """Where a chain of attributes, subscripts and calls starts."""
    while isinstance(node, cst.Attribute | cst.Subscript | cst.Call):
        node = node.func if isinstance(node, cst.Call) else node.value
    return node


def method(node: Node | None) -> str:
    """ "name" for the call `anything.name(...)`."""
    return label(node.func) if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) else ""


def receiver(call: cst.Call) -> cst.BaseExpression:
    return cst.ensure_type(call.func, cst.Attribute).value


def find_argument(call: cst.Call, position: int | None, *keywords: str) -> cst.Arg | None:
    for index, given in enumerate(call.args):
        if is_name(given.keyword, *keywords) or (index == position and not given.keyword and not given.star):
            return given
    return None


def argument(call: cst.Call, position: int | None, *keywords: str) -> cst.BaseExpression | None:
    given = find_argument(call, position, *keywords)
    return given.value if given else None


def has_star(call: cst.Call) -> bool:
    """Whether the call unpacks `*args` or `**kwargs`, which may hold any argument."""
    return any(given.star for given in call.args)


def joined(nodes: Sequence[Node]) -> list[Node | str]:
    """The nodes as further arguments of a call."""
    return [part for node in nodes for part in (", ", node)]


def statements(block: Node) -> list[Node]:
    """A block's own statements, with each line's small statements in the line's place."""
    body = getattr(block, "body", ())
    return [s for line in body for s in (line.body if isinstance(line, cst.SimpleStatementLine) else [line])]


def branches(statement: cst.If | cst.Try) -> list[cst.BaseSuite]:
    if isinstance(statement, cst.Try):
        clauses = [statement, *statement.handlers, statement.orelse, statement.finalbody]
        return [clause.body for clause in clauses if clause]
    rest = statement.orelse
    return [statement.body, *(branches(rest) if isinstance(rest, cst.If) else [rest.body] if rest else [])]


def leaves(statement: Node) -> list[Node]:
    """The statements inside any nesting of `if` and `try`."""
    if not isinstance(statement, cst.If | cst.Try):
        return [statement]
    return [leaf for block in branches(statement) for inner in statements(block) for leaf in leaves(inner)]


def is_print(statement: Node) -> bool:
    call = statement.value if isinstance(statement, cst.Expr) else None
    return isinstance(call, cst.Call) and label(call.func) in ("print", "pprint", "info", "warning", "warn")


def only_target(statement: Node | None) -> cst.BaseExpression | None:
    if isinstance(statement, cst.Assign) and len(statement.targets) == 1:
        return statement.targets[0].target
    return statement.target if isinstance(statement, cst.AnnAssign) else None


def words(node: Node) -> str:
    """The names and strings in an expression, for telling what it is about."""
    kinds = (cst.Name, cst.SimpleString, cst.FormattedStringText)
    return " ".join(inner.value for inner in walk(node) if isinstance(inner, kinds))


def is_under(name: str, *packages: str) -> bool:
    return any(name == package or name.startswith(package + ".") for package in packages)


class Tree:
    """All cells as one tree, indexed by the kind of node."""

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

    def enclosing(self, node: Node, *kinds: type[N]) -> N | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, kinds)), None)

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

    def siblings(self, statement: Node, step: int) -> Iterator[Node]:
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
