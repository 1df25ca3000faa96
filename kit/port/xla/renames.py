from __future__ import annotations

from kit.port.syntax import argument, string
from kit.port.xla.program import MOVED_FUNCTIONS, XlaProgram
from kit.runtime.removed import XR

SUMMARY = "removed and deprecated torch_xla functions get their current names"


def rewrite(program: XlaProgram) -> None:
    for old, successor in MOVED_FUNCTIONS.items():
        module, _, new = successor.rpartition(".")
        for node in program.uses(old):
            call = program.call_of(node)
            # A core's number is left: XRT counted the TPU cores from 1.
            if new == "device" and (not call or argument(call, 0, "n")):
                continue
            # These are called without arguments today; the old ones took only a default value.
            bare_call = call if module == XR or new == "device" else None
            if name := program.name_for(module, node):
                program.edit.replace(bare_call or node, f"{name}.{new}" + "()" * bool(bare_call))
    for call in program.calls("torch.set_default_tensor_type"):
        kind = argument(call, 0)
        if "torch.FloatTensor" in (string(kind), program.qualified(kind)) and program.is_statement(call):
            program.edit.remove(program.parents[call])
