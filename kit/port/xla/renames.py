from __future__ import annotations

from kit.port.syntax import argument, string
from kit.port.xla.program import XM, XR, XlaProgram

SUMMARY = "removed and deprecated torch_xla functions get their current names"

_PJRT = "torch_xla.experimental.pjrt"
# All of these are called without arguments today; the old ones took only a default value.
_QUESTIONS = {
    f"{XM}.xrt_world_size": (XR, "world_size"),
    f"{XM}.get_ordinal": (XR, "global_ordinal"),
    f"{XM}.get_local_ordinal": (XR, "local_ordinal"),
    **{
        f"{_PJRT}.{name}": (XR, name)
        for name in ("world_size", "global_ordinal", "local_ordinal", "device_type")
    },
}
_SAME_ARGUMENTS = {
    f"{XM}.mark_step": ("torch_xla", "sync"),
    f"{_PJRT}.broadcast_master_param": (XM, "broadcast_master_param"),
}


def rewrite(program: XlaProgram) -> None:
    for old, (module, new) in (_QUESTIONS | _SAME_ARGUMENTS).items():
        for node in program.uses(old):
            call = program.call_of(node) if old in _QUESTIONS else None
            if name := program.name_for(module, node):
                program.edit.replace(call or node, f"{name}.{new}" + "()" * bool(call))
    for call in program.calls(f"{XM}.xla_device"):
        # A core's number is left: XRT counted the TPU cores from 1.
        if not argument(call, 0, "n") and (name := program.name_for("torch_xla", call)):
            program.edit.replace(call, f"{name}.device()")
    for call in program.calls("torch.set_default_tensor_type"):
        kind = argument(call, 0)
        if "torch.FloatTensor" in (string(kind), program.qualified(kind)) and program.is_statement(call):
            program.edit.remove(program.parents[call])
