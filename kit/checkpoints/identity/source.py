"""Read a function's source: what its code says, and which outer variables it reads and changes.

The syntax tree is used, because bytecode differs between Python versions and text differs by formatting.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import CodeType
from typing import Any, NamedTuple

from kit.checkpoints.identity.hashing import digest

# A variable, followed by the attributes and constant keys that are read from it: ("cfg", ".lr", "['a']").
Chain = tuple[str, ...]

# The methods with which Python's own containers are changed. PyTorch's end in an underscore.
_MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert", "move_to_end"),
    *("pop", "popitem", "popleft", "remove", "reverse", "setdefault", "sort", "update"),
}
_NOT_BEHAVIOUR = ("annotation", "returns", "type_comment", "kind", "ctx", "decorator_list")


class Code(NamedTuple):
    digest: str
    reads: frozenset[Chain]
    writes: frozenset[Chain]

    def changes(self, chain: Chain) -> bool:
        return any(chain[:length] in self.writes for length in range(1, len(chain) + 1))


def read_code(*nodes: ast.AST) -> Code:
    reads: set[Chain] = set()
    writes: set[Chain] = set()
    inner: set[ast.AST] = set()
    aliases: dict[str, Chain] = {}
    for node in (each for top in nodes for each in ast.walk(top)):
        if node not in inner and (chain := _chain(node)):
            reads.add(chain)
        if isinstance(node, ast.Attribute | ast.Subscript) and _chain(node):
            inner.add(node.value)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and _chain(node.value):
            aliases[node.targets[0].id] = _chain(node.value)
        for target in _changed_by(node):
            chain = _base(target)
            writes.update([chain] if chain else [])
            # After `cache = self.cache`, a change inside `cache` is one of `self.cache`.
            is_rebinding = isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store)
            if chain and chain[0] in aliases and not is_rebinding:
                writes.add(aliases[chain[0]] + chain[1:])
    return Code(digest(repr(_essence(list(nodes)))), frozenset(reads), frozenset(writes))


def _chain(node: ast.AST) -> Chain:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) if start := _chain(owner):
            return (*start, f".{name}")
        case ast.Subscript(owner, ast.Constant(str(key))) if start := _chain(owner):
            return (*start, f"[{key!r}]")
    return ()


def _base(node: ast.AST) -> Chain:
    """Return the chain that an expression such as `self.cache[index]` starts with."""
    while not _chain(node) and isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return _chain(node)


def _changed_by(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return [node]
        case ast.Call(ast.Attribute(_, "shuffle") | ast.Name("shuffle"), [items, *_]):
            return [items]
        case ast.Call(ast.Attribute(owner, name)) if name in _MUTATORS or _is_in_place(name):
            return [owner]
    return []


def _is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.endswith("__")


def _essence(node: Any) -> Any:
    """Return a syntax tree as nested lists, without what differs between Python versions or has no effect."""
    match node:
        case ast.Expr(ast.Constant(str())):
            return None
        case ast.Constant(str(text)) if is_absolute_path(text):
            return f"path {PurePath(text).name}"
        case ast.Constant(value):
            # Python 3.12 adds empty strings to f-strings.
            return ascii(value) if value != "" else None
        case ast.JoinedStr(parts):
            return ["JoinedStr", *filter(None, map(_essence, parts))]
        case list():
            return [_essence(item) for item in node if not isinstance(item, ast.Expr) or _essence(item)]
        case ast.AST():
            fields = [(name, _essence(value)) for name, value in ast.iter_fields(node)]
            return [type(node).__name__, *((n, v) for n, v in fields if v and n not in _NOT_BEHAVIOUR)]
    return node


def is_absolute_path(text: str) -> bool:
    return os.path.isabs(text) and text.count(os.sep) > 1 and "\n" not in text  # noqa: PTH117


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> set[str]:
    steps = (step for each in nested_code(code) for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def bytecode_digest(code: CodeType) -> str:
    def constants(code: CodeType) -> list[str]:
        plain = [each for each in code.co_consts if not isinstance(each, CodeType)]
        return [repr(sorted(map(repr, each)) if isinstance(each, frozenset) else each) for each in plain]

    return digest(repr([(each.co_code, each.co_names, constants(each)) for each in nested_code(code)]))


@functools.lru_cache(maxsize=128)
def _parsed(text: str, is_file: bool) -> tuple[list[ast.AST], set[CodeType]]:
    try:
        compiled = set(nested_code(compile(text, "", "exec", dont_inherit=True))) if is_file else set()
        return list(ast.walk(ast.parse(text))), compiled
    except SyntaxError:
        return [], set()


def nodes_around(code: CodeType, file: str) -> list[ast.AST]:
    """Return the syntax nodes of the file or cell that `code` was compiled from, or none if it is gone."""
    is_file = Path(file).is_file()
    for _ in range(2):
        nodes, compiled = _parsed("".join(linecache.getlines(file)), is_file)
        # A file may have been edited since it was imported, and then it is not what Python runs.
        if not is_file or code in compiled:
            return nodes
        linecache.checkcache(file)
    return []


def _has_constants(node: ast.Lambda, code: CodeType) -> bool:
    _, own, *_ = nested_code(compile(ast.Expression(node), "", "eval"))
    return (own.co_consts, own.co_code) == (code.co_consts, code.co_code)


@functools.lru_cache(maxsize=4096)
def code_of(code: CodeType, file: str) -> Code | None:
    """Read a function. `file` is part of the cache's key, because code objects compare without it."""
    places = [(line, start) for line, _, start, end in code.co_positions() if line and start != end and end]
    found: list[ast.FunctionDef | ast.Lambda] = []
    for node in nodes_around(code, file):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno:
                found.append(node)
        elif (
            isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno
        ):
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            # In Python 3.12, a lambda that only returns a constant has no positions.
            if all(start <= place < end for place in places) if places else _has_constants(node, code):
                found.append(node)
    if not found:
        return None
    # `ast.walk` reaches the innermost of nested lambdas last. Default values are described as values.
    body = found[-1].body
    read = read_code(*(body if isinstance(body, list) else [body]))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return read._replace(digest=digest(repr((arguments, read.digest))))
