from __future__ import annotations

import libcst as cst

from kit.port.gpu.program import GpuProgram
from kit.port.kinds import Kind
from kit.port.syntax import Node, argument, is_called, method, only_target, walk

SUMMARY = "checkpoints are read onto the CPU, since torch.load cannot target a TPU"

_STATE_NAME = r"check_?point|ckpt|state|weights|_dict$|^sd$"


def rewrite(program: GpuProgram) -> None:
    for call in program.calls("torch.load"):
        place = argument(call, 1, "map_location")
        if (place and not targets_device(program, place)) or any(given.star for given in call.args):
            continue
        target = only_target(program.parents[call])
        is_moved = program.is_move(program.method_on(call)) or program.is_acc(
            program.passed_to(call), "prepare"
        )
        if target and program.is_model(target):
            program.edit.replace(call, f"{program.acc}.prepare(", call, ")")
        elif not (is_moved or _is_state(program, call) or _holds_state(program, target)):
            continue
        program.edit.set_argument(call, 1, "map_location", '"cpu"')


def targets_device(program: GpuProgram, place: Node) -> bool:
    """Whether a `map_location` is the training device, or a function that moves each storage there."""
    values = (
        [value for value, _ in program.variable(place).bindings[-5:]] if type(place) is cst.Name else [place]
    )
    moves = any(type(node) is cst.Call and program.is_move(node) for value in values for node in walk(value))
    kinds = program.kinds(place)
    return moves or bool(kinds & Kind.DEVICE) or (kinds is not Kind.CPU and is_called(place, "device"))


def _is_state(program: GpuProgram, node: Node) -> bool:
    """Whether it goes into load_state_dict, which copies to wherever the model is."""
    while isinstance(parent := program.parents[node], cst.Subscript):
        node = parent
    return method(program.passed_to(node)) == "load_state_dict"


def _holds_state(program: GpuProgram, target: Node | None) -> bool:
    reads = program.variable(target).reads[:50] if isinstance(target, cst.Name) else []
    return is_called(target, _STATE_NAME) or any(_is_state(program, read) for read in reads)
