"""Rewrite a program's syntax tree for a rehearsal. Line numbers stay, so tracebacks show the user's code.

Each loop goes through `steps.shorten`, and each path that is saved to through `originals.protect`.
"""

from __future__ import annotations

import ast
import importlib
import re
from collections.abc import Iterable

# These compile the function, and cannot call back into Python.
_COMPILERS = re.compile(r"jit|compile|script|function|vectorize|kernel", re.IGNORECASE)
_COLLECTORS = {"append", "extend", "add_batch", "cat", "concat", "concatenate", "stack", "vstack", "hstack"}
# torch, safetensors, h5py, Arrow and OpenCV write from native code, which Python's audit hooks do not see.
_WRITERS = re.compile(r"save|export|imwrite|Checkpoint$|^File$|^to_(parquet|feather|hdf)$")


class Shortener(ast.NodeTransformer):
    def visit_Module(self, node: ast.Module) -> ast.AST:
        # Imported anew for each cell, because a bundle's first cell replaces the kit with its own copy.
        vars(importlib.import_module("kit.rehearsal.steps"))["sees_every_loop"] = True
        return ast.fix_missing_locations(self.generic_visit(node))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any(_COMPILERS.search(ast.unparse(decorator)) for decorator in node.decorator_list)
        return node if is_compiled else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        options = _options(node, header=[node.target, node.iter])
        self.generic_visit(node)
        if options:
            node.iter = _call("steps", "shorten", node.iter, options)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        options = _options(node, header=[node.test])
        self.generic_visit(node)
        if node.orelse or not options:
            return node
        forever = ast.Call(ast.Attribute(_module("itertools", node), "count", ast.Load()), [], [])
        leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        passes = _call("steps", "shorten", ast.copy_location(forever, node.test), options)
        body = [ast.copy_location(leave, node.test), *node.body]
        return ast.copy_location(ast.For(ast.Name("_kit_pass", ast.Store()), passes, body, []), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if _WRITERS.search(_name(node)):
            node.args = [_protected(given) for given in node.args]
            for keyword in node.keywords:
                keyword.value = _protected(keyword.value)
        return node


def _options(loop: ast.For | ast.While, header: Iterable[ast.AST]) -> dict[str, bool]:
    """Return the options for `shorten`, or nothing for a generator's loop or one that cannot train."""
    nodes = [inner for statement in loop.body for inner in ast.walk(statement)]
    called = {_name(node) for node in nodes if isinstance(node, ast.Call)}
    if not called or any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes):
        return {}
    is_over_folds = any("fold" in ast.unparse(part).lower() for part in header)
    # A list that every pass starts afresh carries nothing over to the code after the loop.
    emptied = {
        ast.unparse(statement.targets[0])
        for statement in loop.body
        if isinstance(statement, ast.Assign)
        and isinstance(statement.value, ast.List)
        and not statement.value.elts
    }
    return {
        "keep": is_over_folds or any(_collects(node, emptied) for node in nodes),
        "trains": bool(called & {"backward", "optimizer_step"}),
    }


def _collects(node: ast.AST, emptied: set[str]) -> bool:
    """Whether this is a call such as `rows.append(...)`, or `rows[i] = ...`, or `rows += values.tolist()`."""
    if isinstance(node, ast.Call) and _name(node) in _COLLECTORS:
        is_method = _name(node) in ("append", "extend")
        rows = [node.func.value] if is_method and isinstance(node.func, ast.Attribute) else node.args[:1]
        return not emptied.intersection(map(ast.unparse, rows))
    if isinstance(node, ast.AugAssign):
        return isinstance(node.value, ast.List | ast.ListComp) or _name(node.value) in ("list", "tolist")
    if not (isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Subscript)):
        return False
    # `batch["x"] = ...` and `boxes[:, 2] = ...` replace the same item in every pass.
    return any(isinstance(part, ast.Name) for part in ast.walk(target.slice))


def _name(call: ast.AST) -> str:
    function = getattr(call, "func", None)
    return getattr(function, "attr", getattr(function, "id", ""))


def _protected(given: ast.expr) -> ast.expr:
    return given if isinstance(given, ast.Starred) else _call("originals", "protect", given, {})


def _call(module: str, function: str, value: ast.expr, options: dict[str, bool]) -> ast.expr:
    keywords = [ast.keyword(name, ast.Constant(option)) for name, option in options.items()]
    named = ast.Attribute(_module(f"kit.rehearsal.{module}", value), function, ast.Load())
    return ast.copy_location(ast.Call(named, [value], keywords), value)


def _module(name: str, place: ast.AST) -> ast.expr:
    """An expression that needs no global name, so that a function still works in another process."""
    call = ast.Call(
        ast.Name("__import__", ast.Load()),
        [ast.Constant(name)],
        [ast.keyword("fromlist", ast.Constant(("__name__",)))],  # type: ignore[arg-type]
    )
    return ast.copy_location(call, place)
