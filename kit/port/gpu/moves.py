"""Code that moves tensors, models and optimizers to the GPU."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from kit.port.dataflow import Kind
from kit.port.gpu.analysis import CUDA_TENSOR, DATA_PARALLEL, GpuProgram
from kit.port.gpu.steps import is_inside_optimizer
from kit.port.names import Variable
from kit.port.program import rule
from kit.port.syntax import (
    Node,
    argument,
    dotted,
    find_argument,
    joined,
    method,
    only_target,
    receiver,
    string,
)


@rule(".cuda() becomes a move to the Accelerator's device")
def rewrite_moves(program: GpuProgram) -> None:
    for move in program.moves:
        options = [given for given in move.args if given is not find_argument(move, 0, "device")]
        if method(move) == "cuda" and all(given.keyword for given in options):
            program.edit.replace(move, receiver(move), f".to({program.acc}.device", *joined(options), ")")


@rule("models are moved by prepare, which keeps tied weights and earlier optimizers attached")
def rewrite_models(program: GpuProgram) -> None:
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
            program.prepare(model, replacing=move if is_all else None)
        else:
            for given in _models_given(program, model):
                program.prepare(given)


def _models_given(program: GpuProgram, moved: Node, depth: int = 0) -> Iterator[Node]:
    """The models among the arguments of a helper such as `to_device(anything, device)`."""
    for value in program.values_of(moved) if depth < 3 and not program.is_up_to_callers(moved) else ():
        for given in filter(None, program.kinds.given_for(value) if isinstance(value, cst.Param) else ()):
            call = program.passed_to(given)
            is_returned = call and program.kinds(given) is Kind.UNKNOWN and program.is_model(call)
            if not (is_returned or program.is_model(given)):
                yield from _models_given(program, given, depth + 1)
            elif not program.is_acc(given, "prepare"):
                yield given


@rule("optimizers are prepared, so that they follow their model to the device")
def rewrite_optimizers(program: GpuProgram) -> None:
    for node, _ in program.uses_under("torch.optim"):
        call = program.call_of(node)
        is_kept = call and isinstance(program.parents[call], cst.Assign | cst.Return)
        if (
            call
            and is_kept
            and program.kinds(call) is Kind.OPTIMIZER
            and not is_inside_optimizer(program, call)
        ):
            program.prepare(call)


@rule('DataParallel was removed, so the keys of saved weights no longer start with "module."')
def rewrite_data_parallel(program: GpuProgram) -> None:
    wrappers = [
        (call, model) for call in program.calls(*DATA_PARALLEL) if (model := argument(call, 0, "module"))
    ]
    for call, model in wrappers:
        # DataParallel also moved its model to the GPU.
        program.prepare(model, replacing=call)
    wrapped = {dotted(only_target(program.statement(call))) for call, _ in wrappers}
    for attribute in program.every(cst.Attribute) if wrappers and "module" not in program.fields else ():
        is_wrapped = dotted(attribute.value) in wrapped - {""} or program.is_model(attribute.value)
        if attribute.attr.value == "module" and is_wrapped:
            program.edit.replace(attribute, attribute.value)
    for call in program.calls("torch.nn.parallel.data_parallel"):
        module, inputs = argument(call, 0, "module"), argument(call, 1, "inputs")
        if module and isinstance(inputs, cst.Name) and len(call.args) <= 3:
            program.edit.replace(call, *program.edit.operand(module), "(", inputs, ")")


@rule("CUDA tensor types become plain ones, moved to the device")
def rewrite_tensor_types(program: GpuProgram) -> None:
    torch = program.module_name("torch")
    strings = [(node, string(node) or "") for node in program.every(cst.SimpleString)]
    for node, name in (*program.uses_under("torch.cuda"), *strings):
        match = CUDA_TENSOR.fullmatch(name)
        if not (match and torch):
            continue
        plain = f"{torch}.{match[1]}"
        if _is_rewritable(program, node):
            _rewrite_tensor_type(program, node, plain)
        elif (alias := _alias(program, node)) and all(_is_rewritable(program, read) for read in alias.reads):
            parent = program.parents[node]
            program.edit.replace(parent if isinstance(parent, cst.IfExp) else node, plain)
            for read in alias.reads:
                _rewrite_tensor_type(program, read, read.value)


def _alias(program: GpuProgram, node: Node) -> Variable | None:
    """The name in `Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor`."""
    parent = program.parents[node]
    target = only_target(program.parents[parent] if isinstance(parent, cst.IfExp) else parent)
    return (
        program.variable(target) if type(target) is cst.Name and not program.is_up_to_callers(node) else None
    )


def _is_rewritable(program: GpuProgram, node: Node) -> bool:
    cast = program.passed_to(node)
    if call := program.call_of(node):
        return argument(call, None, "device") is None
    return cast is not None and method(cast) == "type" and len(cast.args) == 1


def _rewrite_tensor_type(program: GpuProgram, node: Node, plain: str) -> None:
    if call := program.call_of(node):
        program.edit.replace(node, plain)
        program.edit.replace(call, call, f".to({program.acc}.device)")
    elif cast := program.passed_to(node):
        program.edit.replace(cast, receiver(cast), f".to({program.acc}.device, {plain}.dtype)")
