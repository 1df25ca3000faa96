"""Report names that today's torch_xla lacks, and the GPU half of a program written for both."""

from __future__ import annotations

import libcst as cst

from kit.port.gpu.check_leftovers import cuda_uses
from kit.port.syntax import is_called, is_under, only_target, string
from kit.port.xla.program import DATA_PARALLEL, GONE, MOVED_FUNCTIONS, SPAWN, XlaProgram
from kit.runtime.removed import BF16_VARIABLES, XM


def check(program: XlaProgram) -> None:
    for gone, fix in GONE.items():
        imports = [(entry.node, entry.full) for entry in program.imported(gone)]
        for node, name in (*imports, *program.uses_under(gone)):
            hint = f"Use `{MOVED_FUNCTIONS[name]}()`." if name in MOVED_FUNCTIONS else fix
            program.todo(node, "removed", f"{name} is gone in torch_xla 2.9. {hint}")
    for node, _ in program.uses_under("torch_xla._XLAC"):
        program.warn(
            node,
            "private",
            "This is private to torch_xla, and changes without notice. Remove it; "
            "reports are in `torch_xla.debug.metrics`.",
        )
    for node in program.uses(SPAWN):
        program.todo(
            node, "spawn", "Use `torch_xla.launch(function, args=...)`: `nprocs` may only be 1 or None."
        )
    for node in program.uses(DATA_PARALLEL):
        program.todo(
            node,
            "data-parallel",
            "Threads no longer reach the cores of a TPU, so this works on one device only. "
            "Move the loop into a function of the core's index, and give that to `torch_xla.launch`.",
        )
    for call in program.calls(f"{XM}.xla_device"):
        program.todo(
            call,
            "core-number",
            "Cores are now counted from 0, and a launched process sees only its own. "
            "Use `torch_xla.device()`.",
        )
    for node in program.every(cst.SimpleString):
        if string(node) in BF16_VARIABLES:
            program.warn(
                node, "bf16", 'This rounds tensors that still say float32. Use `torch.autocast("xla")`.'
            )
        elif _is_switch(program, node):
            program.todo(
                node,
                "switch",
                "This switch turns the TPU code off, so a TPU runtime would train on its CPU. "
                "Set it to the TPU.",
            )
    for node, message in cuda_uses(program):
        is_harmless = is_under(
            program.qualified(node), "torch.backends", "torch.cuda.manual_seed", "torch.cuda.manual_seed_all"
        )
        program.report(
            node,
            "note" if is_harmless else "warning",
            "gpu-half",
            f"{message} The GPU half of a program "
            "written for both is left as it is; the TPU path must not depend on it.",
        )
    for entry in program.imported("torch_xla")[:1]:
        program.note(
            entry.node,
            "torch-xla",
            "This needs a runtime with torch_xla, such as Kaggle's TPU. Where TorchTPU has "
            "replaced it, use `kit.pytorch.Accelerator`, which runs on both.",
        )


def _is_switch(program: XlaProgram, node: cst.SimpleString) -> bool:
    is_setting = is_called(only_target(program.parents[node]), "^(device|accelerator)$")
    return is_setting and string(node) in ("GPU", "gpu", "CPU") and not any(program.conditions(node))
