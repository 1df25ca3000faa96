"""Parse a cell, magics included, and find where each node lies in the cell's own text."""

from __future__ import annotations

import ast
import dataclasses
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

import libcst as cst
from libcst.metadata import CodePosition, CodeRange, MetadataWrapper, PositionProvider

# The parsers are recursive.
MAX_NESTING = 100
_LAYOUT = re.compile(
    r"whitespace|lines|comma|semicolon|[lr](par|bracket|brace)$|header|footer|dot$|equal|colon|operator"
)
_DEFINITIONS = (cst.FunctionDef, cst.Lambda, cst.ClassDef)
COMPREHENSIONS = (cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp)
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
# A letter that looks like "!": a run of it is a valid name, which stands in for a magic.
MASK = "\u01c3"
LINE_END = re.compile(r"\r\n|\r|\n")

# These hold another language or another file. Any other cell magic holds Python if its cell parses.
_FOREIGN_MAGIC = re.compile(
    r"(write)?file|bash|sh|shell|script|sx|system|cmd|python[23]?|pypy|perl|ruby|R"
    r"|html|HTML|js|javascript|latex|markdown|svg|SVG"
)
_PYTHON_MAGICS = ("time", "timeit", "capture", "prun")
_TIMED = re.compile(r"%time +(?=[A-Za-z_])")
_BARE_COMMAND = re.compile(
    r"""(?:pip3?|conda|ls|cd|mkdir|cat|cp|mv|rm)\s+(?!(?:in|is|if|and|or|not)\b)(?:[\w"'~$]|[-./]+\w|\.\.)"""
)
_MAGIC = re.compile(rf"[!%?]|[\w.*]+\?\??\s*$|{_BARE_COMMAND.pattern}")
_CAPTURE = re.compile(r"[\w.]+(?:\s*,\s*[\w.]+)*\s*=\s*(?=!|%[A-Za-z])")
_TOKEN = re.compile(r"""\\.?|\"\"\"|'''|["'#()\[\]{}]""")


class ParseError(Exception):
    def __init__(self, line: int, reason: str) -> None:
        self.line, self.reason = line, reason


class Cell:
    """A script is one cell. `tree` is None for another language, and for code that does not parse."""

    def __init__(self, text: str) -> None:
        self.text = text
        # The name of the cell magic that makes this cell something other than Python.
        magic = re.match(r"\s*%%(\w+)", text)
        self.magic = magic[1] if magic and magic[1] not in _PYTHON_MAGICS else None
        self.tree: cst.Module | None = None
        self.error: ParseError | None = None
        self.nodes: list[cst.CSTNode] = []
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        # The function, class or comprehension in which each node's names are looked up first.
        self.scopes: dict[cst.CSTNode, cst.CSTNode | None] = {}
        ends = list(LINE_END.finditer(text))
        self.newline = ends[0][0] if ends else "\n"
        self.line_starts = [0, *(end.end() for end in ends)]
        self.is_foreign = bool(_FOREIGN_MAGIC.fullmatch(self.magic or ""))
        if not self.is_foreign:
            self.masked = mask(text)
            try:
                self._parse()
                self.magic = None
            except ParseError as error:
                self.error, self.nodes, self.parents = None if self.magic else error, [], {}

    def _parse(self) -> None:
        code = "\n".join(self.masked.lines) + "\n"
        if self.masked.deepest_bracket > MAX_NESTING:
            raise ParseError(1, _TOO_DEEP)
        # Python's own parser goes first: its messages are better, and libcst's can overflow the stack.
        _require_valid(code, self.masked.lines)
        # libcst needs a block's indentation to begin with its parent's. Python does not, and accepts a
        # mixture of tabs and spaces only if the blocks are the same with a tab of one column.
        code = re.sub(r"(?m)^[ \t]+", lambda indent: " " * len(indent[0]), code)
        try:
            tree = cst.parse_module(code)
        except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError) as error:
            raise ParseError(getattr(error, "raw_line", 1), "libcst cannot read its syntax") from None
        stack: list[tuple[cst.CSTNode, int]] = [(tree, 0)]
        while stack:
            node, depth = stack.pop()
            if depth > 2 * MAX_NESTING:  # libcst has about two nodes for each of Python's
                raise ParseError(1, _TOO_DEEP)
            self.nodes.append(node)
            scope, kind = self.scopes.get(node), type(node)
            body = getattr(node, "body", None) if kind in _DEFINITIONS else None
            for child in reversed(list(children(node))):
                self.parents[child] = node
                self.scopes[child] = node if child is body or kind in COMPREHENSIONS else scope
                stack.append((child, depth + 1))
        self.tree = tree

    @cached_property
    def _positions(self) -> Mapping[cst.CSTNode, CodeRange]:
        assert self.tree is not None
        return MetadataWrapper(self.tree, unsafe_skip_copy=True).resolve(PositionProvider)

    def _offset(self, position: CodePosition) -> int:
        index = position.line - 1
        if index >= len(self.line_starts):
            return len(self.text)
        return self.line_starts[index] + self.masked.shifts[index] + position.column

    def span(self, node: cst.CSTNode, *, parentheses: bool = False) -> tuple[int, int]:
        first = last = node
        if parentheses and isinstance(node, cst.BaseExpression) and node.lpar:
            first, last = node.lpar[0], node.rpar[-1]
        return self._offset(self._positions[first].start), self._offset(self._positions[last].end)

    def line_of(self, node: cst.CSTNode) -> int:
        return self._positions[node].start.line

    def position_of(self, node: cst.CSTNode) -> tuple[int, int]:
        """The node's line, from 1, and its column in the masked line, from 0."""
        start = self._positions[node].start
        return start.line, start.column

    def line_span(self, node: cst.CSTNode) -> tuple[int, int]:
        """The whole lines that the node touches, with the last one's line end."""
        last = self._positions[node].end.line
        end = self.line_starts[last] if last < len(self.line_starts) else len(self.text)
        return self.line_starts[self.line_of(node) - 1], end

    def line(self, number: int) -> str:
        starts = self.line_starts[number - 1 : number + 1]
        return self.text[starts[0] : starts[1] if starts[1:] else None].rstrip("\r\n") if starts else ""

    def indent_of(self, node: cst.CSTNode) -> str:
        line = self.line(self.line_of(node))
        return line[: len(line) - len(line.lstrip(" \t"))]

    def comments(self) -> Iterator[tuple[int, str]]:
        for index, column in self.masked.comments:
            column += self.masked.shifts[index]
            yield self.line_starts[index] + column, self.line(index + 1)[column:]


@cache
def _code_fields(kind: type[cst.CSTNode]) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if not _LAYOUT.search(field.name))


def children(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Like `node.children` without punctuation and white space, and several times as fast."""
    for name in _code_fields(type(node)):
        value = getattr(node, name)
        if type(value) in (tuple, list):
            yield from value
        elif hasattr(value, "deep_clone"):
            yield value


def _require_valid(code: str, lines: list[str]) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(code)
    except SyntaxError as error:
        line = min(error.lineno or 1, len(lines))
        raise ParseError(line, error.msg) from None
    except ValueError as error:
        raise ParseError(1, str(error)) from None
    except (RecursionError, MemoryError):
        raise ParseError(1, _TOO_DEEP) from None
    stack: list[tuple[ast.AST, int]] = [(tree, 0)]
    while stack:
        node, depth = stack.pop()
        depth += len(node.values) if isinstance(node, ast.BoolOp) else 1
        if depth > MAX_NESTING:
            raise ParseError(getattr(node, "lineno", 1), _TOO_DEEP)
        stack.extend((child, depth) for child in ast.iter_child_nodes(node))


@dataclass
class Masked:
    lines: list[str] = field(default_factory=list)
    # Characters dropped from the start of each line: IPython accepts a wholly indented cell.
    shifts: list[int] = field(default_factory=list)
    comments: list[tuple[int, int]] = field(default_factory=list)
    deepest_bracket: int = 0
    # The indices of lines that begin inside a string, and of commands that have no `%` or `!`.
    inside_strings: set[int] = field(default_factory=set)
    bare_commands: set[int] = field(default_factory=set)


def is_magic(code: str) -> bool:
    """Whether this line, without its indentation, holds a magic whose text is not Python."""
    return not _TIMED.match(code) and bool(_MAGIC.match(code) or _CAPTURE.match(code))


def mask(text: str) -> Masked:
    """Turn a cell into plain Python in which everything keeps its line and column."""
    lines = LINE_END.split(text.replace("\f", " "))
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith(("#", "%%"))), "")
    indent = first[: len(first) - len(first.lstrip(" \t"))]
    masked = Masked()
    quote, depth, continued, in_magic = "", 0, False, False
    for number, line in enumerate(lines):
        shift = len(indent) if line.startswith(indent) else 0
        line = line[shift:]
        if quote:
            masked.inside_strings.add(number)
        elif in_magic:
            line = _cover(line, ".")
        elif not (depth or continued):
            if _BARE_COMMAND.match(line.lstrip(" \t")):
                masked.bare_commands.add(number)
            line = _mask_line(line)
        in_magic = line.endswith(MASK + "\\")
        continued = False
        for token in _TOKEN.finditer(line):
            found = token[0]
            if found[0] == "\\":
                continued = len(found) == 1
            elif quote:
                quote = "" if found.startswith(quote) else quote
            elif found == "#":
                masked.comments.append((number, token.start()))
                break
            elif found[0] in "\"'":
                quote = found
            else:
                depth = max(0, depth + (1 if found in "([{" else -1))
                masked.deepest_bracket = max(masked.deepest_bracket, depth)
        if len(quote) == 1 and not continued:
            quote = ""
        masked.lines.append(line)
        masked.shifts.append(shift)
    return masked


def _mask_line(line: str) -> str:
    code = line.lstrip(" \t")
    start = len(line) - len(code)
    if timed := _TIMED.match(code):
        return line[:start] + MASK * (timed.end() - 1) + ";" + code[timed.end() :]
    if capture := _CAPTURE.match(code):
        start += capture.end()
    elif not _MAGIC.match(code):
        return line
    return line[:start] + _cover(line[start:])


def _cover(text: str, prefix: str = "") -> str:
    end = "\\" if text.endswith("\\") else ""
    return prefix + MASK * max(1, len(text) - len(prefix) - len(end)) + end
