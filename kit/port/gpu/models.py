from __future__ import annotations

from kit.port.gpu.program import GpuProgram
from kit.port.syntax import method, receiver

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
