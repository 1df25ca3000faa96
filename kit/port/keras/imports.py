"""The old packages and modules of Keras."""

from __future__ import annotations

import libcst as cst

from kit.port.common.imports import move_imports
from kit.port.keras.analysis import KerasProgram
from kit.port.libraries import in_keras_3, is_keras_2_only
from kit.port.names import Import
from kit.port.program import rule
from kit.port.syntax import dotted, root


@rule("tf.keras, np_utils and other old modules are replaced by Keras 3, which runs on JAX")
def rewrite_imports(program: KerasProgram) -> None:
    for node, name in program.uses_under("tensorflow", "keras", "keras_preprocessing"):
        start = root(node)
        base = program.qualified(start)
        new, new_base = in_keras_3(name), in_keras_3(base)
        # Where moving the import is enough, the use stays as it is.
        is_right = new_base and new == new_base + name[len(base) :] and not base.endswith("_utils")
        if node is start and isinstance(node, cst.Name) and not program.imports_behind(node):
            is_right = new.endswith(f".{node.value}")  # It comes from a star import.
        if new and not is_right and not is_keras_2_only(name):
            program.edit.replace(node, program.keras + new.removeprefix("keras"))
        elif (
            base == "keras" and is_keras_2_only(name) and (tensorflow := program.name_for("tensorflow", node))
        ):
            program.edit.replace(node, f"{tensorflow}.{new}")  # tf.keras keeps some of Keras 2.
    for statement in program.every(cst.ImportFrom):
        if isinstance(statement.names, cst.ImportStar) and statement.module:
            old = dotted(statement.module)
            if in_keras_3(old) not in ("", old) and not is_keras_2_only(f"{old}.*"):
                program.edit.replace(statement.module, in_keras_3(old))
    move_imports(program, lambda entry: "" if _is_dead(program, entry) else _new_name(program, entry))


def _is_dead(program: KerasProgram, entry: Import) -> bool:
    is_missing = is_keras_2_only(entry.full) or (in_keras_3(entry.full) and entry.full.endswith("_utils"))
    return bool(is_missing) and not program.is_used(entry.name, program.variable_of(entry))


def _new_name(program: KerasProgram, entry: Import) -> str:
    new = in_keras_3(entry.full)
    if not new or entry.full.endswith("_utils") or (entry.name == "tensorflow" and not entry.node.asname):
        return entry.full
    reads = program.variable_of(entry).reads
    names = [entry.full, *(program.qualified(program.attribute_of(read)) for read in reads)]
    if any(map(is_keras_2_only, names)) and new != "keras":
        return f"tensorflow.{new}"  # tf.keras keeps some of Keras 2
    return new
