"""Arguments whose names or values have changed in Keras 3, and the optimizers of `tf.train`."""

from __future__ import annotations

import re

import libcst as cst

from kit.port.edits import Part
from kit.port.keras.analysis import KerasProgram, activation
from kit.port.libraries import ARGUMENTS
from kit.port.program import rule
from kit.port.syntax import argument, find_argument, is_name, label, string

_REDUCTIONS = {"AUTO": "sum_over_batch_size", "SUM_OVER_BATCH_SIZE": "sum_over_batch_size"}
_REDUCTIONS |= {"NONE": "none", "SUM": "sum"}
# Keras's name; then, in tf.train's order, each argument's old name, new name and old default if that differs.
_RATE = ("learning_rate", "learning_rate", "")
_OPTIMIZERS = {
    "GradientDescent": ("SGD", [_RATE]),
    "Momentum": ("SGD", [_RATE, ("momentum", "momentum", "")]),
    "Adam": (
        "Adam",
        [_RATE, ("beta1", "beta_1", ""), ("beta2", "beta_2", ""), ("epsilon", "epsilon", "1e-8")],
    ),
    "RMSProp": (
        "RMSprop",
        [_RATE, ("decay", "rho", ""), ("momentum", "momentum", ""), ("epsilon", "epsilon", "1e-10")],
    ),
    "Adagrad": ("Adagrad", [_RATE, ("initial_accumulator_value", "initial_accumulator_value", "")]),
    "Adadelta": ("Adadelta", [_RATE, ("rho", "rho", ""), ("epsilon", "epsilon", "1e-8")]),
}
_OLD_OPTIMIZER = re.compile(rf"tensorflow\.(compat\.v1\.)?train\.({'|'.join(_OPTIMIZERS)})Optimizer$")


@rule("arguments get their Keras 3 names and values")
def rewrite_arguments(program: KerasProgram) -> None:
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


@rule("tf.train optimizers become Keras's own, with the defaults that they had")
def rewrite_optimizers(program: KerasProgram) -> None:
    for call in program.calls_like(_OLD_OPTIMIZER):
        name, known = _OPTIMIZERS[program.callee(call).rpartition(".")[2].removesuffix("Optimizer")]
        values = [argument(call, position, old) for position, (old, _, _) in enumerate(known)]
        if name == "SGD" and label(call.args[-1].keyword if call.args else None) == "use_nesterov":
            known, values = [*known, ("use_nesterov", "nesterov", "")], [*values, call.args[-1].value]
        if len(list(filter(None, values))) == len(call.args):
            parts: list[Part] = []
            for (_, new, default), value in zip(known, values, strict=True):
                if value or default:
                    parts += [", ", f"{new}=", value or default]
            program.edit.replace(call, f"{program.keras}.optimizers.{name}(", *parts[1:], ")")
