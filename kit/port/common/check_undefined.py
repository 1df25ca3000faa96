"""Report names that the program reads but never defines, or reads before it defines them."""

from __future__ import annotations

import builtins
import re

import libcst as cst

from kit.port.cell import MASK
from kit.port.common.imports import is_guarded
from kit.port.libraries import REMOVED
from kit.port.names import Variable
from kit.port.program import Program
from kit.port.syntax import LOOPS, Node, is_name, label, walk, words

# IPython adds names to `builtins` while it runs, so the result would depend on where the porter is called.
_IPYTHON = re.compile(r"get_ipython|display|In|Out|_{1,3}|_i{1,3}|_i?\d+|_[iod]h")
_PYTHON = {name for name in dir(builtins) if not _IPYTHON.fullmatch(name)} | {
    *("exit", "quit", "help", "ExceptionGroup", "BaseExceptionGroup", "WindowsError"),
    *("__builtins__", "__annotations__", "__class__", "__module__", "__qualname__"),
}
_DEFINES_NAMES = re.compile(r"%(run|pylab|load|store +-r)\b")
_CONDITIONAL = (*LOOPS, cst.If, cst.IfExp, cst.BooleanOperation, cst.Try, cst.Match, cst.Annotation)


def check(program: Program) -> None:
    known = _PYTHON | _bound_in_other_ways(program)
    runs_in_ipython = program.is_notebook or any(program.magics())
    if not program.is_notebook:
        known |= {"__file__", "__path__"}
    stars = list(dict.fromkeys(module for _, module in program.star_imports))
    hidden_source = _hidden_source(program)
    for name in program.global_names():
        variable = program.global_named(name)
        if name in known or name[0] == MASK or (runs_in_ipython and _IPYTHON.fullmatch(name)):
            continue
        is_bound = bool(variable.bindings or variable.imports)
        early = _read_too_early(program, variable) if is_bound else variable.reads
        reads = [read for read in early if not _is_expected_to_fail(program, read)]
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


def _bound_in_other_ways(program: Program) -> set[str]:
    """Names that `Names` does not follow. Their scope is ignored, so a misuse of one goes unreported."""
    targets: list[Node | None] = [
        handler.name.name
        for handler in program.every_of(cst.ExceptHandler, cst.ExceptStarHandler)
        if handler.name
    ]
    binders = (cst.MatchAs, cst.MatchStar, cst.TypeAlias, cst.TypeVar, cst.TypeVarTuple, cst.ParamSpec)
    targets += [node.name for node in program.every_of(*binders)]
    targets += [node.rest for node in program.every(cst.MatchMapping)]
    targets += [node.target for node in program.every(cst.NamedExpr)]
    # A cell that does not parse has its own finding. `%%capture out` and `%%bash --out text` bind a name.
    texts = [cell.text for cell in program.cells if cell.error]
    texts += [line[0] for cell in program.cells if (line := re.match(r"\s*%%.*", cell.text))]
    return {*map(label, targets), *re.findall(r"\w+", " ".join(texts))}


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


def _read_too_early(program: Program, variable: Variable) -> list[cst.Name]:
    """The first read that is sure to run before anything has defined the name."""
    places = variable.values() + [entry.node for entry in variable.imports]
    first = min(program.order[place] for place in places)
    for read in variable.reads:
        if program.order[read] > first:
            break
        if program.is_global_code(read) and not any(
            isinstance(outer, _CONDITIONAL) for outer in program.ancestors(read)
        ):
            return [read]
    return []


def _is_expected_to_fail(program: Program, read: cst.Name) -> bool:
    parent = program.parents[read]
    is_label = isinstance(parent, cst.NameItem | cst.MatchKeywordElement) or (
        isinstance(parent, cst.AnnAssign) and parent.target is read
    )
    is_tested = any(
        read.value in words(test) and any(is_name(n, "globals", "locals", "dir", "vars") for n in walk(test))
        for test, _ in program.conditions(read)
    )
    return (
        is_label or is_tested or _is_class_attribute(program, read) or is_guarded(program, read, "NameError")
    )


def _is_class_attribute(program: Program, read: cst.Name) -> bool:
    """In a class body, a comprehension reads its iterable from the class's scope."""
    loop = program.enclosing(read, cst.CompFor)
    return loop is not None and program.is_inside(read, loop.iter) and read.value in program.fields
