from __future__ import annotations

import libcst as cst

from kit.port.gpu.program import GpuProgram
from kit.port.spellings import LOADERS
from kit.port.syntax import argument, is_name, string

SUMMARY = "pinned memory, fused optimizers and torch.compile are switched off where they do not work"


def rewrite(program: GpuProgram) -> None:
    optimizers = program.calls("torch.optim.Adam", "torch.optim.AdamW", "torch.optim.SGD")
    for calls, option in ((program.calls(*LOADERS), "pin_memory"), (optimizers, "fused")):
        for call in calls:
            if is_name(argument(call, None, option), "True"):
                program.edit.set_argument(call, None, option, f'{program.acc}.device.type == "cuda"')
    for entry in program.every(cst.DictElement):
        if string(entry.key) == "pin_memory" and is_name(entry.value, "True"):
            program.edit.replace(entry.value, f'{program.acc}.device.type == "cuda"')
    for call in program.calls("torch.compile"):
        if not argument(call, None, "disable", "backend"):
            program.edit.set_argument(call, None, "disable", f'{program.acc}.device.type in ("xla", "tpu")')
