from __future__ import annotations

from kit.port.gpu.program import GpuProgram
from kit.port.spellings import LOADERS
from kit.port.syntax import argument, is_name

SUMMARY = "pinned memory, fused optimizers and torch.compile are switched off where they do not work"


def rewrite(program: GpuProgram) -> None:
    optimizers = program.calls("torch.optim.Adam", "torch.optim.AdamW", "torch.optim.SGD")
    for calls, option in ((program.calls(*LOADERS), "pin_memory"), (optimizers, "fused")):
        for call in calls:
            if is_name(argument(call, None, option), "True"):
                program.edit.set_argument(call, None, option, f'{program.acc}.device.type == "cuda"')
    for call in program.calls("torch.compile"):
        if not argument(call, None, "disable", "backend"):
            program.edit.set_argument(call, None, "disable", f'{program.acc}.device.type in ("xla", "tpu")')
