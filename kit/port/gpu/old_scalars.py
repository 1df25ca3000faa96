from __future__ import annotations

import libcst as cst

from kit.port.gpu.program import GpuProgram
from kit.port.syntax import Node, integer, is_called, label, method, receiver, subscript_key

SUMMARY = "loss.data[0], an error since PyTorch 0.5, becomes loss.item()"


def rewrite(program: GpuProgram) -> None:
    for node in program.every(cst.Subscript):
        data = node.value
        is_first = (
            isinstance(data, cst.Attribute) and label(data) == "data" and integer(subscript_key(node)) == 0
        )
        if isinstance(data, cst.Attribute) and is_first and program.is_read(node) and _is_scalar(data.value):
            program.edit.replace(node, data.value, ".item()")


def _is_scalar(node: Node) -> bool:
    if isinstance(node, cst.Call) and method(node) in ("cpu", "float", "double"):
        return _is_scalar(receiver(node))
    if isinstance(node, cst.Call):
        is_reduced = method(node) in ("sum", "mean") and not node.args
        return is_reduced or is_called(node.func, "loss|criterion")
    return is_called(node, r"loss(?!es)|cost|^err|error$|^(kld|bce|mse)$")
