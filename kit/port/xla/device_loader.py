from __future__ import annotations

import libcst as cst

from kit.port.syntax import Node, argument, is_name, method, only_target, receiver
from kit.port.xla.program import LOADERS, XlaProgram

SUMMARY = "ParallelLoader(...).per_device_loader(...) becomes MpDeviceLoader"


def rewrite(program: XlaProgram) -> None:
    # The old object is an iterator and the new one is not.
    if program.methods("next") or any(_is_bare_next(call) for call in program.every(cst.Call)):
        return
    old = {
        call
        for call in program.calls(f"{LOADERS}.ParallelLoader")
        if _only_device(call) and len(call.args) == 2
    }
    for call in sorted(old, key=program.order.__getitem__):
        target = only_target(program.parents[call])
        variable = program.variable(target) if isinstance(target, cst.Name) else None
        uses = [program.method_on(node) for node in (variable.reads if variable else [call])]
        is_all_old = variable is None or all(value in old for value, _ in variable.bindings)
        if not (is_all_old and all(method(use) == "per_device_loader" for use in uses)):
            continue
        if (name := program.name_for(LOADERS, call)) and (device := _only_device(call)):
            program.edit.replace(call, f"{name}.MpDeviceLoader(", call.args[0].value, ", ", device, ")")
            for use in filter(None, uses):
                program.edit.replace(use, receiver(use))


def _is_bare_next(call: cst.Call) -> bool:
    return is_name(call.func, "next") and isinstance(argument(call, 0), cst.Name | cst.Attribute)


def _only_device(call: cst.Call) -> Node | None:
    devices = argument(call, 1, "devices")
    return devices.elements[0].value if isinstance(devices, cst.List) and len(devices.elements) == 1 else None
