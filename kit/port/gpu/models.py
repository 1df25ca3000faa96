from __future__ import annotations

import libcst as cst

from kit.port.gpu.program import GpuProgram
from kit.port.kinds import Kind
from kit.port.syntax import Node, argument, is_name, method, receiver

SUMMARY = "models are moved by prepare, which keeps tied weights and earlier optimizers attached"


def rewrite(program: GpuProgram) -> None:
    for call in program.acc_calls("prepare"):
        if len(call.args) == 1 and program.is_acc(call.args[0].value, "prepare"):
            program.edit.replace(call, call.args[0].value)
    for move in program.moves:
        model = receiver(move)
        if program.is_acc(model, "prepare"):
            if program.is_plain_move(move):
                program.edit.replace(move, model)
        elif program.is_model(model):
            is_all = method(move) == "cuda" or program.is_plain_move(move)
            program.edit.replace(move if is_all else model, f"{program.acc}.prepare(", model, ")")
        else:
            for given in _models_given(program, move):
                program.edit.replace(given, f"{program.acc}.prepare(", given, ")")


def _models_given(program: GpuProgram, move: cst.Call) -> list[Node]:
    """The models among the arguments of a helper such as `to_device(anything, device)`."""
    moved, function = receiver(move), program.enclosing(move, cst.FunctionDef)
    names = [parameter.name.value for parameter in function.params.params] if function else []
    if not function or not is_name(moved, *names[:1]):
        return []
    given = [argument(call, 0, names[0]) for call in program.kinds.callers[function]]
    return [
        node
        for node in given
        if node and program.kinds(node) is Kind.MODEL and not program.is_acc(node, "prepare")
    ]
