from __future__ import annotations

import libcst as cst

from kit.port.gpu.program import GpuProgram
from kit.port.gpu.step import is_inside_optimizer
from kit.port.kinds import Kind

SUMMARY = "optimizers are prepared, so that they follow their model to the device"


def rewrite(program: GpuProgram) -> None:
    for node, _ in program.uses_under("torch.optim"):
        call = program.call_of(node)
        is_kept = call is not None and isinstance(program.parents[call], cst.Assign | cst.Return)
        if (
            call
            and is_kept
            and program.kinds(call) is Kind.OPTIMIZER
            and not is_inside_optimizer(program, call)
        ):
            program.edit.replace(call, f"{program.acc}.prepare(", call, ")")
