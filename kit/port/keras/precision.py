from __future__ import annotations

from kit.port.keras.program import KerasProgram
from kit.port.syntax import label

SUMMARY = "the runtime chooses the mixed precision that suits the device"


def rewrite(program: KerasProgram) -> None:
    for call in program.mixed_precision_calls:
        if label(call.func) != "Policy" and program.is_statement(call):
            program.edit.remove(program.parents[call])
