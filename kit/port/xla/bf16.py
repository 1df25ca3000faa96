from __future__ import annotations

from kit.port.common.environment import settings
from kit.port.xla.program import XlaProgram

SUMMARY = (
    "XLA_USE_BF16, which rounds even weights and running sums, is dropped; for bf16 put the forward pass "
    'under torch.autocast("xla", dtype=torch.bfloat16)'
)


def rewrite(program: XlaProgram) -> None:
    for statement, name, _ in settings(program):
        if name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
            program.edit.remove(statement)
