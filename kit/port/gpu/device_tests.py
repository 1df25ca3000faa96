from __future__ import annotations

import libcst as cst

from kit.port.gpu.flags import guards_only_cuda_calls
from kit.port.gpu.program import GpuProgram
from kit.port.spellings import named_device
from kit.port.syntax import Node, argument, dotted, is_name, label, receiver

SUMMARY = 'tests for "cuda" are true on any accelerator'


def rewrite(program: GpuProgram) -> None:
    for test in program.every(cst.Comparison):
        operator, sides = test.comparisons[0].operator, (test.left, test.comparisons[0].comparator)
        for device, name in (sides, sides[::-1]):
            if len(test.comparisons) == 1 and named_device(program, name) == "cuda":
                _replace(program, test, device, isinstance(operator, cst.NotEqual | cst.NotIn | cst.IsNot))
    for call in program.methods("startswith"):
        if named_device(program, argument(call, 0)) == "cuda":
            _replace(program, call, receiver(call), is_negated=False)
    for attribute in program.every(cst.Attribute):
        if attribute.attr.value == "is_cuda" and _is_tensor_test(program, attribute):
            program.edit.replace_test(attribute, attribute.value, '.device.type != "cpu"')


def _is_tensor_test(program: GpuProgram, node: cst.Attribute) -> bool:
    return "is_cuda" not in program.fields and not guards_only_cuda_calls(program, node)


def _replace(program: GpuProgram, test: Node, device: Node, is_negated: bool) -> None:
    is_ours = dotted(device) == f"{program.acc}.device.type"
    is_for_pinning = is_name(getattr(program.parents[test], "keyword", None), "pin_memory", "fused")
    if is_ours or is_for_pinning or guards_only_cuda_calls(program, test):
        return
    ending = f'.type {"==" if is_negated else "!="} "cpu"'
    if program.is_device(device) or program.is_configured_device(device):
        program.edit.replace_test(test, f"{program.acc}.device{ending}")
    elif isinstance(device, cst.Attribute) and label(device) == "type" and label(device.value) == "device":
        program.edit.replace_test(test, device.value, ending)
