from __future__ import annotations

import re

from kit.port.edits import Part
from kit.port.keras.program import KerasProgram
from kit.port.syntax import argument, label

SUMMARY = "tf.train optimizers become Keras's own, with the defaults that they had"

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
_OLD = re.compile(rf"tensorflow\.(compat\.v1\.)?train\.({'|'.join(_OPTIMIZERS)})Optimizer$")


def rewrite(program: KerasProgram) -> None:
    for call in program.calls_like(_OLD):
        name, known = _OPTIMIZERS[program.called(call).rpartition(".")[2].removesuffix("Optimizer")]
        values = [argument(call, position, old) for position, (old, _, _) in enumerate(known)]
        if name == "SGD" and label(call.args[-1].keyword if call.args else None) == "use_nesterov":
            known, values = [*known, ("use_nesterov", "nesterov", "")], [*values, call.args[-1].value]
        if len(list(filter(None, values))) == len(call.args):
            parts: list[Part] = []
            for (_, new, default), value in zip(known, values, strict=True):
                parts += [", " * bool(parts), f"{new}=", value or default] if value or default else []
            program.edit.replace(call, f"{program.keras}.optimizers.{name}(", *parts, ")")
