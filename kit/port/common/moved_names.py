from __future__ import annotations

import libcst as cst

from kit.port.common.imports import is_optional, move_imports
from kit.port.libraries import OLD_NAMES, advice, moved
from kit.port.names import Import
from kit.port.program import Program
from kit.port.syntax import Node, find_argument, root

SUMMARY = "names that a library has moved are updated, and unused imports of removed names are dropped"


def rewrite(program: Program) -> None:
    waiting = {name for name, old in OLD_NAMES.items() if old.defaults and _add_old_defaults(program, name)}
    move_imports(program, lambda entry: entry.full if entry.full in waiting else _new_home(program, entry))
    for name, nodes in program.references.items():
        if name not in OLD_NAMES or not OLD_NAMES[name].new or name in waiting:
            continue
        if not all(map(program.is_read, nodes)):
            continue  # The program puts the name back itself, as in `np.float = float`.
        for node in nodes:
            is_import_moved = moved(program.qualified(root(node))) and not _is_bare(program, node)
            if not is_import_moved and (new := _spelling(program, node, OLD_NAMES[name].new)):
                program.edit.replace(node, new)


def _add_old_defaults(program: Program, name: str) -> bool:
    """Whether some use must still get the old defaults before the name can move."""
    is_waiting, defaults = False, OLD_NAMES[name].defaults
    for node in program.uses(name):
        call = program.call_of(node)
        if not call or not call.args or any(given.star for given in call.args):
            is_waiting = True  # The check reports it.
        elif added := [f", {k}={v}" for at, k, v in defaults if not find_argument(call, at, k)]:
            program.edit.replace(call.args[-1], call.args[-1], *added)
            is_waiting = True
    return is_waiting


def _new_home(program: Program, entry: Import) -> str:
    if not advice(entry.full) or is_optional(program, entry.node):
        return entry.full
    if not program.is_used(entry.name, program.variable_of(entry)):
        return ""
    is_bare = entry.meaning != entry.full  # `import a.b` binds `a`, which other lines may need.
    return entry.full if is_bare else moved(entry.full) or entry.full


def _is_bare(program: Program, node: Node) -> bool:
    """Whether the chain starts at an alias such as `layers = tf.layers` and not at an import."""
    start = root(node)
    return isinstance(start, cst.Name) and not program.variable(start).imports


def _spelling(program: Program, node: Node, new: str) -> str | None:
    """How to write the new name here with the imports that the program has. A missing import is added."""
    module, _, last = new.rpartition(".")
    if module == "builtins":
        variable = program.variable_at(last, node)
        return None if variable.bindings or variable.imports else last
    start = root(node)
    if not isinstance(start, cst.Name) or not (imports := program.variable(start).imports):
        return None
    if f"{new}.".startswith(f"{program.qualified(start)}."):
        return start.value + new[len(program.qualified(start)) :]
    name = program.name_for(module or new, node) if not is_optional(program, imports[0].node) else None
    return name and name + f".{last}" * bool(module)
