from __future__ import annotations

from kit.port.program import Program

SUMMARY = "imports that only the old code needed are dropped"

_REPLACED = (
    *(
        "torch.cuda",
        "torch.amp",
        "torch.autocast",
        "torch.autograd.Variable",
        "torch.nn.DataParallel",
        "apex",
    ),
    *("torch_xla.core.xla_model", "torch_xla.distributed.xla_multiprocessing", "torch_xla.experimental.pjrt"),
    *("torch_xla.utils.serialization", "tensorflow"),
)


def rewrite(program: Program) -> None:
    for entry in program.imported(*_REPLACED):
        is_from_keras = "keras" in entry.full and entry.name != "tensorflow"  # those move instead
        if not is_from_keras and not program.is_used(entry.name, program.variable_of(entry)):
            program.edit.drop_import(entry.node)
