"""Make this process look like a Kaggle machine to whichever kit it loads: its folders, hardware and clock."""

import json
import os
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import SimpleNamespace

MACHINE = SimpleNamespace(**json.loads(os.environ["TEST_MACHINE"]))
passed = [0.0]


def platforms(module):
    module.KAGGLE_INPUT, module.KAGGLE_WORKING = Path(MACHINE.root, "input"), Path(MACHINE.root, "working")
    if MACHINE.limit_seconds:
        limited = module.Platform("kaggle", True, MACHINE.limit_seconds / 3600, module.KAGGLE_WORKING)
        module.identify_platform = lambda *_, **__: limited


def status(module):
    """Only the status sees the accelerator. Training uses the CPU."""
    module.find_tpu = lambda: (
        SimpleNamespace(accelerator_type="v5e-8") if MACHINE.shape == "TpuV5E8" else None
    )
    module.find_gpus = lambda: [SimpleNamespace(name="Tesla T4")] * 2 * (MACHINE.shape == "NvidiaTeslaT4")


def budget(module):
    """Each training step takes `step_hours`, so that a session ends at the same step under any load."""
    real_time, is_spent = time.time, module.Budget.is_spent

    def after_a_step(self, now):
        passed[0] += MACHINE.step_hours * 3600
        return is_spent(self, now + MACHINE.step_hours * 3600)

    time.time, module.Budget.is_spent = lambda: real_time() + passed[0], after_a_step


PATCHES = {
    "kit.runtime.platforms": platforms,
    "kit.checkpoints.status": status,
    "kit.checkpoints.budget": budget,
}


def exec_module(self, module, real=SourceFileLoader.exec_module):
    real(self, module)
    PATCHES.get(module.__name__, id)(module)


SourceFileLoader.exec_module = exec_module
