from __future__ import annotations

import libcst as cst

from kit.port.gpu.program import GpuProgram
from kit.port.names import Variable
from kit.port.syntax import Node, argument, label, method, receiver

SUMMARY = "outputs of autocast become float32 before .numpy(), since NumPy has no bf16"

_KEEP_THE_TYPE = ("detach", "cpu", "to", "sigmoid", "softmax", "squeeze", "view", "reshape", "flatten")


def rewrite(program: GpuProgram) -> None:
    seen: dict[Variable, bool] = {}
    for call in program.methods("numpy") if program.may_scale_loss else ():
        if isinstance(name := _source(program, receiver(call)), cst.Name):
            variable = program.variable(name)
            if variable not in seen:
                seen[variable] = any(_is_model_output(program, value) for value, _ in variable.bindings)
            if seen[variable]:
                program.edit.replace(call.func, receiver(call), ".float().numpy")


def _source(program: GpuProgram, node: Node | None) -> Node | None:
    while isinstance(node, cst.Call) and method(node) in _KEEP_THE_TYPE:
        node = argument(node, 0) if program.called(node) else receiver(node)
    return node


def _is_model_output(program: GpuProgram, value: Node) -> bool:
    call = _source(program, value)
    if not isinstance(call, cst.Call) or not (program.is_model(call.func) or label(call.func) == "model"):
        return False
    blocks = [outer for outer in program.ancestors(value) if isinstance(outer, cst.With)]
    return any(program.is_acc(item.item, "autocast") for block in blocks for item in block.items)
