from __future__ import annotations

from kit.port.common.environment import settings
from kit.port.xla.program import XlaProgram
from kit.runtime.removed import BF16_VARIABLES

SUMMARY = (
    "XLA_USE_BF16, which rounds even weights and running sums, is dropped; for bf16 put the forward pass "
    'under torch.autocast("xla", dtype=torch.bfloat16)'
)


def rewrite(program: XlaProgram) -> None:
    for statement, name, _ in settings(program):
        if name in BF16_VARIABLES:
            program.edit.remove(statement)
