"""Which rules and checks a program gets."""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

from kit.port import common, gpu, keras, xla
from kit.port.program import Program


class Family(NamedTuple):
    name: str
    program: type[Program]
    # A rule is a module with SUMMARY and rewrite(program); a check is one with check(program).
    rules: tuple[ModuleType, ...]
    checks: tuple[ModuleType, ...]
    wants_tpu: bool = True


GPU = Family("gpu", gpu.GpuProgram, gpu.RULES + common.RULES, gpu.CHECKS + common.CHECKS)
XLA = Family("xla", xla.XlaProgram, xla.RULES + common.RULES, xla.CHECKS + common.CHECKS)
KERAS = Family("keras", keras.KerasProgram, keras.RULES + common.RULES, keras.CHECKS + common.CHECKS)
TENSORFLOW = Family(
    "tensorflow", Program, keras.TENSORFLOW_RULES, keras.TENSORFLOW_CHECKS + common.CHECKS, False
)
NONE = Family("none", Program, (), gpu.UNPORTED_CHECKS + common.CHECKS, False)


def family_of(program: Program) -> Family:
    if xla.applies(program):
        return XLA
    if gpu.applies(program):
        return GPU
    if keras.needs_tensorflow(program):
        return TENSORFLOW
    return KERAS if keras.applies(program) else NONE
