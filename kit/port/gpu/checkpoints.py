"""`torch.save` and `torch.load`."""

from __future__ import annotations

import libcst as cst

from kit.port.dataflow import Kind
from kit.port.gpu.analysis import GpuProgram
from kit.port.program import rule
from kit.port.syntax import Node, argument, find, has_star, method, name_matches, only_target

_STATE_NAME = r"check_?point|ckpt|state|weights|_dict$|^sd$"


@rule("saved files hold CPU tensors, which load on any machine; NumPy arrays in them become tensors")
def rewrite_save(program: GpuProgram) -> None:
    for call in program.calls("torch.save"):
        value, path = argument(call, 0, "obj"), argument(call, 1, "f")
        is_file = program.kinds(path) & Kind.FILE or name_matches(path, r"^(f|fp|fh|buf|buffer|stream)$")
        if value and path and not is_file and len(call.args) == 2:
            is_in_order = not any(given.keyword for given in call.args)
            if is_in_order:
                program.edit.replace(call.func, f"{program.acc}.save")
            else:
                program.edit.replace(call, f"{program.acc}.save(", value, ", ", path, ")")


@rule("checkpoints are read onto the CPU, since torch.load cannot target a TPU")
def rewrite_load(program: GpuProgram) -> None:
    for call in program.calls("torch.load"):
        place = argument(call, 1, "map_location")
        if (place and not _targets_device(program, place)) or has_star(call):
            continue
        target = only_target(program.parents[call])
        is_moved = program.is_move(program.method_on(call)) or program.is_acc(
            program.passed_to(call), "prepare"
        )
        if target and program.is_model(target):
            program.prepare(call)
        elif not (is_moved or _is_state(program, call) or _holds_state(program, target)):
            continue
        program.edit.set_argument(call, 1, "map_location", '"cpu"')


def _targets_device(program: GpuProgram, place: Node) -> bool:
    """Whether a `map_location` is the training device, or a function that moves each storage there."""
    values = program.variable(place).values(5) if type(place) is cst.Name else [place]
    moves = any(program.is_move(call) for value in values for call in find(value, cst.Call))
    kinds = program.kinds(place)
    return moves or bool(kinds & Kind.DEVICE) or (kinds is not Kind.CPU and name_matches(place, "device"))


def _is_state(program: GpuProgram, node: Node) -> bool:
    """Whether it goes into load_state_dict, which copies to wherever the model is."""
    while isinstance(parent := program.parents[node], cst.Subscript):
        node = parent
    return method(program.passed_to(node)) == "load_state_dict"


def _holds_state(program: GpuProgram, target: Node | None) -> bool:
    reads = program.variable(target).reads[:50] if isinstance(target, cst.Name) else []
    return name_matches(target, _STATE_NAME) or any(_is_state(program, read) for read in reads)


def check(program: GpuProgram) -> None:
    for call in program.calls("torch.save"):
        program.warn(
            call,
            "save",
            "XLA tensors saved this way cannot be loaded without torch_xla. Use "
            f"`{program.acc}.save(value, path)`, or move them to the CPU first.",
        )
    for call in program.calls("torch.load"):
        place = argument(call, 1, "map_location")
        if place and _targets_device(program, place):
            program.todo(
                call,
                "load",
                'torch.load cannot target a TPU. Use `map_location="cpu"`, then move what it gives.',
            )
        elif place is None:
            program.warn(
                call,
                "load",
                "Tensors saved on a GPU do not load here, and those from "
                f'`{program.acc}.save` arrive on the CPU. Add `map_location="cpu"`, then move what needs it.',
            )
        if program.is_acc(program.passed_to(call), "prepare") and not argument(call, None, "weights_only"):
            program.todo(
                call,
                "load",
                "Since PyTorch 2.6 a whole model loads only with `weights_only=False`, "
                "which runs code from the file. Add that if you trust it, or save the `state_dict()`. "
                f"If the code below gives this model CPU tensors, also remove `{program.acc}.prepare`.",
            )
