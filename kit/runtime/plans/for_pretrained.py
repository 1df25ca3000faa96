"""Plan what to install so that transformers, timm and peft work on a machine."""

from __future__ import annotations

from kit._extras import EXTRAS
from kit.runtime.findings import Diagnosis, pip_fix
from kit.runtime.machine import Machine
from kit.runtime.plans.plan import Plan

PRETRAINED = "pretrained"


def pretrained_plan(machine: Machine) -> Plan:
    missing = tuple(name for name in EXTRAS[PRETRAINED] if name not in machine.packages)
    if not _peft_rejects_torchao(machine):
        return Plan(PRETRAINED, install=missing, verify=missing)
    cause = (
        f"peft {machine.packages['peft']} cannot add LoRA adapters while torchao "
        f"{machine.packages['torchao']} is installed. Upgrading peft to 0.22 fixes that. Without the "
        "internet, remove torchao instead."
    )
    return Plan(
        PRETRAINED,
        install=(*missing, "peft>=0.22"),
        verify=(*missing, "peft"),
        optional=not missing,  # Everything except LoRA works without the upgrade.
        notes=(Diagnosis("warning", "peft-torchao", cause, pip_fix(machine, remove=("torchao",))),),
    )


def _peft_rejects_torchao(machine: Machine) -> bool:
    # Colab's and Kaggle's GPU images have such a pair. `is_torchao_available` in peft/import_utils.py then
    # raises for every model, quantized or not: https://github.com/unslothai/notebooks/pull/258
    return (0, 19) <= machine.minor("peft") < (0, 22) and () < machine.minor("torchao") < (0, 16)
