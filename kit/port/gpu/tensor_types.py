from __future__ import annotations

import libcst as cst

from kit.port.gpu.program import GpuProgram
from kit.port.names import Variable
from kit.port.spellings import CUDA_TENSOR
from kit.port.syntax import Node, argument, method, only_target, receiver, string

SUMMARY = "CUDA tensor types become plain ones, moved to the device"


def rewrite(program: GpuProgram) -> None:
    torch = program.module_name("torch")
    named = [
        *program.uses_under("torch.cuda"),
        *((n, string(n) or "") for n in program.every(cst.SimpleString)),
    ]
    for node, name in named:
        match = CUDA_TENSOR.fullmatch(name)
        if not (match and torch):
            continue
        plain = f"{torch}.{match[1]}"
        if _is_rewritable(program, node):
            _rewrite_use(program, node, plain)
        elif (alias := _alias(program, node)) and all(_is_rewritable(program, read) for read in alias.reads):
            parent = program.parents[node]
            program.edit.replace(parent if isinstance(parent, cst.IfExp) else node, plain)
            for read in alias.reads:
                _rewrite_use(program, read, read.value)


def _alias(program: GpuProgram, node: Node) -> Variable | None:
    """The name in `Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor`."""
    parent = program.parents[node]
    target = only_target(program.parents[parent] if isinstance(parent, cst.IfExp) else parent)
    return program.variable(target) if isinstance(target, cst.Name) else None


def _is_rewritable(program: GpuProgram, node: Node) -> bool:
    cast = program.passed_to(node)
    if call := program.call_of(node):
        return argument(call, None, "device") is None
    return cast is not None and method(cast) == "type" and len(cast.args) == 1


def _rewrite_use(program: GpuProgram, node: Node, plain: str) -> None:
    if call := program.call_of(node):
        program.edit.replace(node, plain)
        program.edit.replace(call, call, f".to({program.acc}.device)")
    elif cast := program.passed_to(node):
        program.edit.replace(cast, receiver(cast), f".to({program.acc}.device, {plain}.dtype)")
