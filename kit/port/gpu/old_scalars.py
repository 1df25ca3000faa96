from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from kit.port.gpu.program import GpuProgram
from kit.port.syntax import Node, integer, is_called, is_name, label, method, receiver, subscript_key

SUMMARY = "loss.data[0], an error since PyTorch 0.5, becomes loss.item()"


def rewrite(program: GpuProgram) -> None:
    for node, tensor in first_elements(program):
        values = (
            [value for value, _ in program.variable(tensor).bindings[-10:]]
            if type(tensor) is cst.Name
            else []
        )
        if _is_scalar(tensor) or (values and all(map(_is_scalar, values))):
            program.edit.replace(node, tensor, ".item()")


def first_elements(program: GpuProgram) -> Iterator[tuple[Node, Node]]:
    """Each `tensor.data[0]`, with its tensor."""
    for node in program.every(cst.Subscript):
        data = node.value
        if isinstance(data, cst.Attribute) and label(data) == "data" and integer(subscript_key(node)) == 0:
            is_field = is_name(data.value, "self") or isinstance(program.parents[node], cst.Subscript)
            if program.is_read(node) and not is_field:
                yield node, data.value


def _is_scalar(node: Node) -> bool:
    if isinstance(node, cst.Call) and method(node) in ("cpu", "float", "double"):
        return _is_scalar(receiver(node))
    if isinstance(node, cst.Call):
        is_reduced = method(node) in ("sum", "mean") and len(node.args) == is_name(receiver(node), "torch")
        return is_reduced or is_called(node.func, "loss|criterion")
    return is_called(node, r"loss(?!es)|cost|^err|error$|^(kld|bce|mse)$")
