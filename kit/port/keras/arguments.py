"""Arguments whose names or values have changed in Keras 3."""

from __future__ import annotations

import libcst as cst

from kit.port.keras.program import KerasProgram
from kit.port.keras.spellings import activation
from kit.port.libraries import ARGUMENTS
from kit.port.syntax import argument, find_argument, is_name, string

SUMMARY = "arguments get their Keras 3 names and values"

_REDUCTIONS = {"AUTO": "sum_over_batch_size", "SUM_OVER_BATCH_SIZE": "sum_over_batch_size"}
_REDUCTIONS |= {"NONE": "none", "SUM": "sum"}


def rewrite(program: KerasProgram) -> None:
    for given in program.every(cst.Arg):
        if given.keyword and given.keyword.value in ARGUMENTS.keras_renamed:
            program.edit.replace(given.keyword, ARGUMENTS.keras_renamed[given.keyword.value])
        elif name := activation(program, given.value):
            program.edit.replace(given.value, f'"{name}"')
    for old, new in _REDUCTIONS.items():
        for node in program.keras_uses(rf"keras\.losses\.Reduction\.{old}"):
            program.edit.replace(node, f'"{new}"')
    for call in program.keras_calls(r"keras\.losses\.\w+"):
        if (reduction := argument(call, None, "reduction")) and string(reduction) == "auto":
            program.edit.replace(reduction, f'"{_REDUCTIONS["AUTO"]}"')
    for call in program.keras_calls(r"keras\.optimizers\.\w+"):
        # None used to stand for 1e-7, which is now the default.
        if (epsilon := find_argument(call, None, "epsilon")) and is_name(epsilon.value, "None"):
            program.edit.drop(epsilon, call.args)
        if isinstance(rate := argument(call, 0, "learning_rate"), cst.Integer):
            program.edit.replace(rate, f"{rate.evaluated_value}.0")
