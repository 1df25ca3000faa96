"""Idioms of early PyTorch that no longer work on any device."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from kit.port.dataflow import Kind
from kit.port.gpu.analysis import RESHAPES, GpuProgram
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    has_star,
    integer,
    is_name,
    label,
    method,
    name_matches,
    only_target,
    receiver,
    subscript_key,
)

_FACTORIES = ("zeros", "ones", "rand", "randn", "randint", "full", "arange", "from_numpy", "tensor")
_LOSSES = (
    *(f"torch.nn.{name}Loss" for name in ("BCE", "BCEWithLogits", "MSE")),
    *(f"torch.nn.functional.{name}" for name in ("binary_cross_entropy", "binary_cross_entropy_with_logits")),
    "torch.nn.functional.mse_loss",
)


@rule("Variable was removed, because tensors have replaced it since PyTorch 0.4")
def rewrite_variables(program: GpuProgram) -> None:
    for call in program.calls("torch.autograd.Variable", "torch.autograd.variable.Variable"):
        tensor, wants_gradient = argument(call, 0, "data"), argument(call, 1, "requires_grad")
        if tensor is None or has_star(call):
            continue
        # Variable(x) also detached x from the autograd graph.
        parts = [*program.edit.operand(tensor), "" if _has_no_history(program, tensor) else ".detach()"]
        if wants_gradient and not is_name(wants_gradient, "False"):
            parts[-1:] = [".detach().requires_grad_(", wants_gradient, ")"]
        target = only_target(program.parents[call])
        if target and target.deep_equals(tensor) and not parts[-1]:
            program.edit.remove(program.parents[call])
        else:
            program.edit.replace(call, *parts)


def _has_no_history(program: GpuProgram, node: Node) -> bool:
    if program.kinds(node) is Kind.BATCH or label(node) == "data":
        return True
    if not isinstance(node, cst.Call):
        return False
    name = label(node.func)
    if name.endswith("Tensor") or (name in _FACTORIES and program.callee(node)):
        return argument(node, None, "requires_grad") is None
    keeps_it = method(node) in RESHAPES - {"requires_grad_"} or name in ("to", "cuda", "type", "fill_")
    return bool(method(node)) and keeps_it and _has_no_history(program, receiver(node))


@rule("loss.data[0], an error since PyTorch 0.5, becomes loss.item()")
def rewrite_old_scalars(program: GpuProgram) -> None:
    for node, tensor in _first_elements(program):
        values = program.values_of(tensor)
        if _is_scalar(tensor) or (values and all(map(_is_scalar, values))):
            program.edit.replace(node, tensor, ".item()")


def _first_elements(program: GpuProgram) -> Iterator[tuple[Node, Node]]:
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
        if method(node) in ("sum", "mean"):  # An axis among the arguments would leave several numbers.
            return len(node.args) == (1 if is_name(receiver(node), "torch") else 0)
        return name_matches(node.func, "loss|criterion")
    return name_matches(node, r"loss(?!es)|cost|^err|error$|^(kld|bce|mse)$")


@rule("targets from torch.full become floats, which the loss needs")
def rewrite_float_targets(program: GpuProgram) -> None:
    """Keep a GAN's labels in floating point. Early versions of `torch.full` gave floats for an integer too.

    It now infers the type from the value: https://docs.pytorch.org/docs/2.9/generated/torch.full.html
    """
    if not program.uses("torch.full"):
        return
    targets = (
        argument(call, 1, "target") for call in program.every(cst.Call) if _is_loss(program, call.func)
    )
    values = (value for target in targets if target for value in program.values_of(target))
    for made in dict.fromkeys(_without_moves(program, value) for value in values):
        if isinstance(made, cst.Call) and program.callee(made) == "torch.full":
            fill = argument(made, 1, "fill_value")
            is_whole = fill and {integer(value) for value in program.values_of(fill)} & {0, 1}
            if is_whole and not argument(made, None, "dtype") and (torch := program.name_for("torch", made)):
                program.edit.set_argument(made, None, "dtype", f"{torch}.float")


def _is_loss(program: GpuProgram, function: Node) -> bool:
    made = (program.callee(_without_moves(program, value)) for value in program.values_of(function))
    return any(name in _LOSSES for name in (program.qualified(function), *made))


def _without_moves(program: GpuProgram, node: Node) -> Node:
    return receiver(node) if isinstance(node, cst.Call) and program.is_move(node) else node


def check(program: GpuProgram) -> None:
    for element, _ in _first_elements(program):
        program.warn(
            element, "old-scalar", "If this tensor is a single number, `.data[0]` fails. Use `.item()`."
        )
