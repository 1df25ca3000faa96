"""What the torch_xla rules share: the set-up, and the names that they look for."""

from __future__ import annotations

from kit.port.libraries import XLA_NAMES
from kit.port.program import Program

SPAWN = "torch_xla.distributed.xla_multiprocessing.spawn"
LAUNCH = "torch_xla.launch"
LOADERS = "torch_xla.distributed.parallel_loader"
DATA_PARALLEL = "torch_xla.distributed.data_parallel.DataParallel"
# Only the functions have a status.
MOVED_FUNCTIONS = {name: old.new for name, old in XLA_NAMES.items() if old.new and old.status}
MOVED_MODULES = {name: old.new for name, old in XLA_NAMES.items() if old.new and not old.status}
GONE = {name: old.fix for name, old in XLA_NAMES.items() if old.fix}


class XlaProgram(Program):
    def set_up(self) -> list[str]:
        if self.uses("kit.setup"):
            return []
        _, lines = self.kit_lines("torch")
        os = self.module_name("os") or self.free_name("os")
        settings = []
        if self.uses(SPAWN, LAUNCH):
            settings += ["# Kaggle sets these for one process, and each core's process would inherit them."]
            settings += [
                f'{os}.environ.pop("{name}", None)' for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID")
            ]
        if self.imported("transformers"):
            # `from_pretrained` turns them on, and `PreTrainedModel.train` then rejects an XLA device:
            # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/modeling_utils.py
            settings += ["# transformers would look for optimized kernels, and there are none for XLA."]
            settings += [f'{os}.environ["USE_HUB_KERNELS"] = "NO"']
        return ["import os" + f" as {os}" * (os != "os"), "", *lines, *settings] if settings else lines


def applies(program: Program) -> bool:
    uses_xla = any(program.call_of(node) for node, _ in program.uses_under("torch_xla", "torch_xla_py"))
    return uses_xla and not program.uses("kit.pytorch.Accelerator")
