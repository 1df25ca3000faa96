from __future__ import annotations

import libcst as cst

from kit.port.syntax import dotted, string
from kit.port.xla.program import MOVED_MODULES, XlaProgram

SUMMARY = "torch_xla modules that have moved are imported from where they are now"


def rewrite(program: XlaProgram) -> None:
    for entry in program.imported(*MOVED_MODULES):
        statement = program.parents[entry.node]
        module = statement.module if isinstance(statement, cst.ImportFrom) else entry.node.name
        keeps_its_name = module is not entry.node.name or entry.node.asname or entry.name == "torch_xla"
        if module and dotted(module) in MOVED_MODULES and keeps_its_name:
            program.edit.replace(module, MOVED_MODULES[dotted(module)])
            for node in program.every(cst.SimpleString) if "pjrt_backend" in entry.full else ():
                if string(node) == "pjrt://":
                    program.edit.replace(node, node.value.replace("pjrt", "xla"))
