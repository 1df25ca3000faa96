"""Changes as splices into a cell's own text, so that whatever no rule touches stays as it was typed."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import libcst as cst

from kit.port.cell import Cell, children
from kit.port.syntax import Node, Tree, find_argument, label, statements, walk

# Text, or a node that stands for its own source with the changes made inside it.
Part = str | Node

_HARMLESS_CALLS = ("is_available", "device_count", "get", "getenv", "str", "len", "keys")


class Splice(NamedTuple):
    start: int
    end: int
    node: Node
    parts: Sequence[Part | range]  # A range stands for that part of the cell's text.
    rule: str


class Edits:
    """The first change to a node wins. Rules run until none has more to do, so a loser gets its turn."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.rule = ""
        self.applied: Counter[str] = Counter()
        self._splices: dict[Cell, list[Splice]] = defaultdict(list)
        self._claimed: set[Node] = set()
        self._removed: dict[Node, str] = {}

    @property
    def is_busy(self) -> bool:
        """Whether a rule has asked for a change in this round."""
        return bool(self._splices or self._removed)

    def _add(self, node: Node, span: tuple[int, int], parts: Sequence[Part | range]) -> None:
        self._splices[self._tree.cell(node)].append(Splice(*span, node, parts, self.rule))

    def _claim(self, node: Node) -> bool:
        is_free = node not in self._claimed
        self._claimed.add(node)
        return is_free

    def replace(self, node: Node, *parts: Part) -> None:
        if parts != (self._tree.text(node),) and self._claim(node):
            self._add(node, self._tree.cell(node).span(node), parts)

    def wrap(self, node: Node, function: str) -> None:
        """Pass the node to a call of this function."""
        self.replace(node, f"{function}(", node, ")")

    def replace_test(self, node: Node, *parts: Part) -> None:
        """Put a comparison in the node's place, in brackets where it would otherwise bind wrongly."""
        tight = (cst.Comparison, cst.ComparisonTarget, cst.BinaryOperation, cst.UnaryOperation, cst.Attribute)
        is_tight = isinstance(self._tree.parents[node], tight) and not getattr(node, "lpar", ())
        if parts != (self._tree.text(node),):
            self.replace(node, *(("(", *parts, ")") if is_tight else parts))

    def replace_lines(self, statement: Node, lines: Sequence[str]) -> None:
        if not lines:
            return self.remove(statement)
        return self.replace(statement, self.separator(statement).join(lines))

    def separator(self, statement: Node) -> str:
        """The text that separates two statements in this one's place."""
        cell = self._tree.cell(statement)
        return cell.newline + cell.indent_of(statement) if self.has_own_line(statement) else "; "

    def operand(self, node: Node) -> list[Part]:
        """The node in a form that can be followed by `.name`, or stand anywhere in an expression."""
        is_plain = isinstance(node, cst.Name | cst.Attribute | cst.Call | cst.Subscript)
        is_safe = getattr(node, "lpar", ()) or (is_plain and len(self._tree.text(node).splitlines()) == 1)
        return [node] if is_safe else ["(", node, ")"]

    def has_own_line(self, statement: Node) -> bool:
        line = self._tree.parents[statement]
        is_alone = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
        return is_alone or isinstance(statement, cst.BaseStatement)

    def insert(self, statement: Node, *lines: str, after: bool = False) -> None:
        cell = self._tree.cell(statement)
        if not self.has_own_line(statement):
            text = "; ".join(lines)
            return self.replace(statement, *((statement, f"; {text}") if after else (f"{text}; ", statement)))
        decorators = getattr(statement, "decorators", ())
        start, end = cell.line_span(decorators[0] if decorators else statement)
        at = end if after else start
        text = "".join(f"{cell.indent_of(statement)}{line}".rstrip() + cell.newline for line in lines)
        if at and cell.text[at - 1] not in "\r\n":
            text = cell.newline + text.removesuffix(cell.newline)
        return self._add(statement, (at, at), [text])

    def outline(
        self, body: Sequence[Node], *, before: Node, head: Sequence[str], tail: Sequence[str], call: str
    ) -> None:
        """Move statements of the loop `before`, with their comments, into a function above that loop."""
        cell = self._tree.cell(before)
        line = cell.line_of(body[0])
        while cell.line(line - 1).lstrip().startswith("#"):
            line -= 1
        start, end = cell.line_starts[line - 1], cell.line_span(body[-1])[1]
        outer, inner, newline = cell.indent_of(before), cell.indent_of(body[0]), cell.newline
        opening = "".join(outer + text + newline for text in head)
        closing = "".join(inner + text + newline for text in tail)
        if cell.text[end - 1] not in "\r\n":
            closing = newline + closing
        at = cell.line_span(before)[0]
        self._add(before, (at, at), [opening, range(start, end), closing + newline])
        self._splices[cell].append(Splice(start, end, body[0], [inner + call + newline], ""))

    def remove(self, statement: Node) -> None:
        if self._claim(statement):
            self._removed[statement] = self.rule

    def set_argument(self, call: cst.Call, position: int | None, keyword: str, *value: Part) -> None:
        if given := find_argument(call, position, keyword):
            self.replace(given.value, *value)
        elif call.args:
            if isinstance(call.args[-1].value, cst.GeneratorExp):
                return
            self.replace(call.args[-1], call.args[-1], f", {keyword}=", *value)
        else:
            self.replace(call, call.func, f"({keyword}=", *value, ")")

    def drop(self, item: Node, items: Sequence[Node]) -> None:
        """Take one argument out of a call, or one name out of an import. One a round, to keep the commas."""
        if self._claim(self._tree.parents[item]):
            cell, index = self._tree.cell(item), items.index(item)
            start, end = cell.span(item)
            if index + 1 < len(items):
                end = cell.span(items[index + 1])[0]
            elif index:
                start = cell.span(items[index - 1])[1]
            elif cell.text[end : end + 1] == ",":
                end += 1
            self._add(item, (start, end), [])

    def drop_import(self, alias: cst.ImportAlias) -> None:
        statement = self._tree.parents[alias]
        names = [node for node in children(statement) if isinstance(node, cst.ImportAlias)]
        if len(names) == 1:
            self.remove(statement)
        else:
            self.drop(alias, names)

    def _plan_removals(self) -> None:
        tree, pending = self._tree, list(self._removed)
        left: dict[Node, int] = {}
        for statement in pending:
            self.rule, block = self._removed[statement], tree.block(statement)
            left[block] = (left[block] if block in left else len(statements(block))) - 1
            is_last = not left[block] and not isinstance(block, cst.Module)
            if is_last and self._is_idle(owner := tree.parents[block]) and self._claim(owner):
                self._removed[owner] = self.rule
                pending.append(owner)
            cell = tree.cell(statement)
            if is_last or not self.has_own_line(statement):
                self._add(statement, cell.span(statement), ["pass"])
            else:
                self._add(statement, cell.line_span(statement), [])

    def _is_idle(self, statement: Node) -> bool:
        """Whether this is an `if` that has no effect once its body is gone."""
        if not isinstance(statement, cst.If) or statement.orelse:
            return False
        calls = [label(node.func) for node in walk(statement.test) if isinstance(node, cst.Call)]
        return not isinstance(self._tree.parents[statement], cst.If) and set(calls) <= set(_HARMLESS_CALLS)

    def apply(self) -> dict[Cell, str]:
        """The new text of each changed cell."""
        self._plan_removals()
        texts = {}
        for cell, splices in self._splices.items():
            writer = _Writer(self._tree, cell, splices)
            if rescued := writer.lost_comments():
                writer = _Writer(self._tree, cell, rescued + splices)
            if writer.text != cell.text:
                texts[cell] = writer.text
                self.applied.update(splice.rule for splice in writer.used.values() if splice.rule)
        return texts


class _Writer:
    def __init__(self, tree: Tree, cell: Cell, splices: list[Splice]) -> None:
        self._tree, self._cell = tree, cell
        self._splices = sorted(splices, key=self._rank)
        self._starts = [splice.start for splice in self._splices]
        self._copied: list[tuple[int, int]] = []
        self.used: dict[int, Splice] = {}
        self.text = self._write(0, len(cell.text), 0, frozenset())
        if not cell.text.endswith(("\r", "\n")):
            self.text = self.text.removesuffix(cell.newline)

    def _rank(self, splice: Splice) -> tuple[int, ...]:
        """At one place come the insertions as they were asked for, then the widest and outermost change."""
        if splice.start == splice.end:
            return (splice.start,)
        return splice.start, -splice.end, self._tree.order[splice.node]

    def _write(self, start: int, end: int, first_node: int, active: frozenset[int]) -> str:
        pieces = []
        for index in range(bisect_left(self._starts, start), bisect_right(self._starts, end)):
            splice = self._splices[index]
            is_within = (
                start <= splice.start and splice.end <= end and not (active and splice.start == splice.end)
            )
            if is_within and index not in active and self._tree.order[splice.node] >= first_node:
                self.used[index] = splice
                pieces.append(self._copy(start, splice.start))
                pieces += [self._part(part, splice, active | {index}) for part in splice.parts]
                start = splice.end
        return "".join([*pieces, self._copy(start, end)])

    def _part(self, part: Part | range, splice: Splice, active: frozenset[int]) -> str:
        if isinstance(part, str):
            return part
        if isinstance(part, range):
            return self._copy(part.start, part.stop)
        start, end = self._cell.span(part, parentheses=part is not splice.node)
        return self._write(start, end, self._tree.order[part], active)

    def _copy(self, start: int, end: int) -> str:
        self._copied.append((start, end))
        return self._cell.text[start:end]

    def lost_comments(self) -> list[Splice]:
        """Insertions that put the comments from inside replaced code on lines above it."""
        cell, rescued = self._cell, []
        copied = sorted(span for span in self._copied if span[0] < span[1])
        used = [splice for _, splice in sorted(self.used.items())]
        starts = [splice.start for splice in used]
        for offset, comment in cell.comments():
            index = bisect_left(copied, (offset + 1,))
            if not index or copied[index - 1][1] <= offset:
                before = (used[i] for i in range(bisect_right(starts, offset) - 1, -1, -1))
                statement = self._tree.statement(next(s for s in before if s.end > offset).node)
                at = cell.line_span(statement)[0]
                rescued.append(
                    Splice(at, at, statement, [cell.indent_of(statement) + comment + cell.newline], "")
                )
        return rescued
