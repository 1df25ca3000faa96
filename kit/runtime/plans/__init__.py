"""The smallest change that gives a working runtime, as a pure function of the machine."""

from __future__ import annotations

from dataclasses import replace

from kit._extras import EXTRAS
from kit.runtime.machine import Machine
from kit.runtime.plans.for_keras import keras_plan
from kit.runtime.plans.for_torch import torch_plan
from kit.runtime.plans.plan import Plan, requirement_name

FRAMEWORKS = ("torch", "keras", "tensorflow")
PRETRAINED = "pretrained"  # No framework, but the libraries of pretrained models on top of torch.


def make_plan(machine: Machine, framework: str) -> Plan:
    """Raise KitError where no install that leaves the platform's packages alone can work."""
    if framework not in (*FRAMEWORKS, PRETRAINED):
        raise ValueError(
            f"Unknown framework {framework!r}. Choose one of: {', '.join(FRAMEWORKS)}, {PRETRAINED}."
        )
    if framework == PRETRAINED:
        missing = tuple(name for name in EXTRAS[PRETRAINED] if name not in machine.packages)
        plan = Plan(PRETRAINED, install=missing, verify=missing)
    else:
        plan = torch_plan(machine) if framework == "torch" else keras_plan(machine, framework)
    # A torch_xla that does not match is the only thing ever replaced.
    replaced = {"torch_xla"} & {requirement_name(requirement) for requirement in plan.install}
    keep = tuple(f"{name}=={version}" for name, version in machine.packages.items() if name not in replaced)
    return replace(plan, keep=keep)
