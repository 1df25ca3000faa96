"""Imports that have moved or are no longer needed, and questions about imports."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import libcst as cst

from kit.port.libraries import OLD_NAMES, advice, moved
from kit.port.names import Import
from kit.port.program import Program, aliased, rule
from kit.port.syntax import Node, find, find_argument, has_star, label, root, string, walk, words

_REPLACED = (
    *("torch.cuda", "torch.amp", "torch.autocast", "torch.autograd.Variable", "torch.nn.DataParallel"),
    *("torch_xla.core.xla_model", "torch_xla.distributed.xla_multiprocessing", "torch_xla.experimental.pjrt"),
    *("torch_xla.utils.serialization", "apex", "tensorflow"),
)


@rule("imports that only the old code needed are dropped")
def rewrite_unused_imports(program: Program) -> None:
    for entry in program.imported(*_REPLACED):
        is_from_keras = "keras" in entry.full and entry.name != "tensorflow"  # those move instead
        if not is_from_keras and not program.is_used(entry.name, program.variable_of(entry)):
            program.edit.drop_import(entry.node)


@rule("names that a library has moved are updated, and unused imports of removed names are dropped")
def rewrite_moved_names(program: Program) -> None:
    waiting = {name for name, old in OLD_NAMES.items() if old.defaults and _add_old_defaults(program, name)}
    move_imports(program, lambda entry: entry.full if entry.full in waiting else _new_name(program, entry))
    for name, nodes in program.references.items():
        if name not in OLD_NAMES or not OLD_NAMES[name].new or name in waiting:
            continue
        if not all(map(program.is_read, nodes)):
            continue  # The program puts the name back itself, as in `np.float = float`.
        for node in nodes:
            # The chain may also start at an alias, such as `layers = tf.layers`.
            is_import_moved = moved(program.qualified(root(node))) and program.imports_behind(node)
            if not is_import_moved and (new := _spelling(program, node, OLD_NAMES[name].new)):
                program.edit.replace(node, new)


def _add_old_defaults(program: Program, name: str) -> bool:
    """Whether some use must still get the old defaults before the name can move."""
    is_waiting, defaults = False, OLD_NAMES[name].defaults
    for node in program.uses(name):
        call = program.call_of(node)
        if not call or not call.args or has_star(call):
            is_waiting = True  # The check reports it.
        elif added := [f", {k}={v}" for at, k, v in defaults if not find_argument(call, at, k)]:
            program.edit.replace(call.args[-1], call.args[-1], *added)
            is_waiting = True
    return is_waiting


def _new_name(program: Program, entry: Import) -> str:
    if not advice(entry.full) or is_optional(program, entry.node):
        return entry.full
    if not program.is_used(entry.name, program.variable_of(entry)):
        return ""
    is_bare = entry.meaning != entry.full  # `import a.b` binds `a`, which other lines may need.
    return entry.full if is_bare else moved(entry.full) or entry.full


def _spelling(program: Program, node: Node, new: str) -> str | None:
    """How to write the new name here with the imports that the program has. A missing import is added."""
    module, _, last = new.rpartition(".")
    if module == "builtins":
        variable = program.variable_at(last, node)
        return None if variable.bindings or variable.imports else last
    start = root(node)
    if not (imports := program.imports_behind(start)):
        return None
    if f"{new}.".startswith(f"{program.qualified(start)}."):
        return label(start) + new[len(program.qualified(start)) :]
    name = program.name_for(module or new, node) if not is_optional(program, imports[0].node) else None
    return f"{name}.{last}" if name and module else name


def is_guarded(program: Program, node: Node, error: str) -> bool:
    """Whether the node is in the body of a `try` that would catch an error of this name."""
    for outer in program.ancestors(node):
        if isinstance(outer, cst.FunctionDef):
            break
        if isinstance(outer, cst.Try) and node is outer.body:
            caught = [words(handler.type) if handler.type else "Exception" for handler in outer.handlers]
            if re.search(rf"\b({error}|(Base)?Exception)\b", " ".join(caught)):
                return True
        node = outer
    return False


def is_optional(program: Program, node: Node) -> bool:
    """Whether the program goes on when this import fails, or never runs it."""
    is_for_types = any("TYPE_CHECKING" in words(test) and side for test, side in program.conditions(node))
    return is_for_types or is_guarded(program, node, "ImportError|ModuleNotFoundError")


def added_paths(program: Program) -> list[str]:
    """The folders that the program adds to `sys.path`, as far as it spells them out."""
    statements = [program.statement(node) for node in program.uses("sys.path")]
    values = [value for s in statements for node in walk(s) for value in program.values_of(node)]
    return list(dict.fromkeys(filter(None, map(string, values))))


def import_path(program: Program, folder: Path | None) -> list[Path]:
    """The folders on this machine in which the program's own modules may lie."""
    if folder is None:
        return []
    return [folder, *filter(os.path.isdir, (folder / path for path in added_paths(program)))]


def move_imports(program: Program, new_name: Callable[[Import], str]) -> None:
    """Import each name from the dotted name that `new_name` gives for it. An empty one drops the import."""
    by_statement: dict[Node, list[Import]] = defaultdict(list)
    for entry in program.imports:
        by_statement[program.parents[entry.node]].append(entry)
    for statement, entries in by_statement.items():
        targets = {entry: new_name(entry) for entry in entries}
        dropped = [entry for entry in entries if not targets[entry]]
        if len(dropped) == 1:
            program.edit.drop_import(dropped[0].node)  # This keeps the layout of a long import.
        elif any(target != entry.full for entry, target in targets.items()):
            _rewrite_import(
                program, statement, {entry: target for entry, target in targets.items() if target}
            )


def _rewrite_import(program: Program, statement: Node, targets: dict[Import, str]) -> None:
    lines: list[str] = []
    by_module: dict[str, list[str]] = defaultdict(list)
    for entry, target in targets.items():
        module, _, name = target.rpartition(".")
        is_bare = isinstance(statement, cst.Import) and not entry.node.asname
        if is_bare and target.partition(".")[0] == entry.name:
            lines.append(f"import {target}")
        elif module and (target != entry.full or isinstance(statement, cst.ImportFrom)):
            by_module[module].append(aliased(name, entry.name))
        else:
            lines.append(f"import {aliased(target, entry.name)}")
    if isinstance(statement, cst.ImportFrom) and statement.module and len(by_module) == 1 and not lines:
        ((module, names),) = by_module.items()
        is_only_module = all(
            target.rpartition(".")[2] == entry.full.rpartition(".")[2] for entry, target in targets.items()
        )
        if is_only_module and len(names) == len(find(statement, cst.ImportAlias)):
            return program.edit.replace(statement.module, module)
    lines += [f"from {module} import {', '.join(names)}" for module, names in by_module.items()]
    return program.edit.replace_lines(statement, lines)
