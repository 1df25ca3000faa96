from __future__ import annotations

import libcst as cst

from kit.port.syntax import dotted, string
from kit.port.xla.program import LOADERS, XM, XlaProgram

SUMMARY = "torch_xla modules that have moved are imported from where they are now"

_MOVED = {
    "torch_xla_py.xla_model": XM,
    "torch_xla_py.data_parallel": "torch_xla.distributed.data_parallel",
    "torch_xla_py.parallel_loader": LOADERS,
    "torch_xla_py.xla_multiprocessing": "torch_xla.distributed.xla_multiprocessing",
    "torch_xla_py.utils": "torch_xla.utils.utils",
    "torch_xla.experimental.pjrt_backend": "torch_xla.distributed.xla_backend",
}


def rewrite(program: XlaProgram) -> None:
    for entry in program.imported(*_MOVED):
        statement = program.parents[entry.node]
        module = statement.module if isinstance(statement, cst.ImportFrom) else entry.node.name
        keeps_its_name = module is not entry.node.name or entry.node.asname or entry.name == "torch_xla"
        if module and dotted(module) in _MOVED and keeps_its_name:
            program.edit.replace(module, _MOVED[dotted(module)])
            for node in program.every(cst.SimpleString) if "pjrt_backend" in entry.full else ():
                if string(node) == "pjrt://":
                    program.edit.replace(node, node.value.replace("pjrt", "xla"))
