from __future__ import annotations

import libcst as cst

from kit.port.edits import Part
from kit.port.gpu.program import GpuProgram
from kit.port.spellings import AUTOCASTS, named_device
from kit.port.syntax import argument, is_name, label

SUMMARY = "autocast uses the Accelerator's precision: bf16 on a TPU or a recent GPU, fp16 on an older one"


def rewrite(program: GpuProgram) -> None:
    for call in program.calls(*AUTOCASTS):
        is_for_cuda = ".cuda." in program.called(call)
        device = "cuda" if is_for_cuda else named_device(program, argument(call, 0, "device_type"))
        enabled = argument(call, 0 if is_for_cuda else 2, "enabled")
        if device == "cpu" or any(given.star for given in call.args):
            continue
        switches: list[Part] = [] if enabled is None or is_name(enabled, "True") else _operand(enabled)
        if is_name(enabled, "False") or label(argument(call, 1, "dtype")) in ("float32", "float"):
            switches = ["False"]
        elif device == "cuda":
            # CUDA's autocast does nothing on a CPU, where the Accelerator's might choose bf16.
            switches = [f"{program.acc}.accelerated", *([" and ", *switches] if switches else [])]
        program.edit.replace(call, f"{program.acc}.autocast(", "enabled=" * bool(switches), *switches, ")")


def _operand(node: cst.BaseExpression) -> list[Part]:
    return (
        ["(", node, ")"] if isinstance(node, cst.BooleanOperation | cst.IfExp) and not node.lpar else [node]
    )
