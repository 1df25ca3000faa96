"""What the torch_xla rules share: the set-up, and a way to name a module that may not be imported yet."""

from __future__ import annotations

from functools import cached_property

import libcst as cst

from kit.port.program import Program
from kit.port.syntax import Node, root
from kit.runtime.removed import XM, XR

SPAWN = "torch_xla.distributed.xla_multiprocessing.spawn"
LAUNCH = "torch_xla.launch"
LOADERS = "torch_xla.distributed.parallel_loader"
DATA_PARALLEL = "torch_xla.distributed.data_parallel.DataParallel"

_SHORT_NAMES = {XM: "xm", XR: "xr", LOADERS: "pl"}


class XlaProgram(Program):
    def set_up(self) -> list[str]:
        if self.uses("kit.setup"):
            return []
        _, lines = self.kit_lines("torch")
        if self.uses(SPAWN, LAUNCH):
            os = self.module_name("os") or self.free_name("os")
            lines[:0] = ["import os" + f" as {os}" * (os != "os"), ""]
            lines.append("# Kaggle sets these for one process, and each core's process would inherit them.")
            lines += [
                f'{os}.environ.pop("{name}", None)' for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID")
            ]
        return lines

    @cached_property
    def _added(self) -> set[tuple[Node, str]]:
        return set()

    def name_for(self, module: str, beside: Node) -> str | None:
        """The module's name at `beside`. If need be it is imported next to the import that `beside` uses."""
        start = root(beside)
        imports = self.variable(start).imports if isinstance(start, cst.Name) else []
        if not imports:
            return None
        if any(added == module for _, added in self._added):
            return None  # next round, when it is known whether that import serves here too
        first = self.order[imports[0].node]
        for entry in self.imports:
            is_near = self.block(self.parents[entry.node]) is self.block(self.parents[imports[0].node])
            is_earlier = self.module_name(module) == entry.name and self.order[entry.node] <= first
            if entry.meaning == module and (
                is_earlier or (is_near and self.order[entry.node] < self.order[start])
            ):
                return entry.name
        name = self.module_name(module) or self.free_name(_SHORT_NAMES.get(module, module))
        for entry in imports:
            statement = self.parents[entry.node]
            if (self.block(statement), module) not in self._added:
                self._added.add((self.block(statement), module))
                self.edit.insert(statement, f"import {module}" + f" as {name}" * (name != module), after=True)
        return name


def applies(program: Program) -> bool:
    uses_xla = any(program.call_of(node) for node, _ in program.uses_under("torch_xla", "torch_xla_py"))
    return uses_xla and not program.uses("kit.pytorch.Accelerator")
