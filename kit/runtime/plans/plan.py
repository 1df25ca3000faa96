"""A plan, and what the plans of all frameworks share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from kit.errors import KitError
from kit.runtime.findings import Finding
from kit.runtime.machine import Machine


@dataclass(frozen=True)
class Plan:
    """What `kit.setup` does on one machine. It is falsy when there is nothing to change."""

    framework: str
    install: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # pins that stop pip from replacing what is there
    variables: Mapping[str, str | None] = field(default_factory=dict)  # None removes the variable
    verify: tuple[str, ...] = ()  # modules to import after installing
    optional: bool = False  # the framework works without the install
    restart: bool = False
    notes: tuple[Finding, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.install or self.variables)

    def __str__(self) -> str:
        action = f"install {' '.join(self.install)}" if self.install else "nothing to install"
        lines = [f"{self.framework}: {action}"]
        if self.install and self.keep:
            lines.append(f"  keep {' '.join(self.keep)}")
        for name, value in self.variables.items():
            lines.append(f"  unset {name}" if value is None else f"  export {name}={value}")
        return "\n".join([*lines, *map(str, self.notes)])

    def _ipython_display_(self) -> None:
        """Show nothing at the end of a cell: `kit.setup` has printed the plan already."""


def requirement_name(requirement: str) -> str:
    return re.split(r"[\[=<>]", requirement)[0]


def after(machine: Machine, install: Iterable[str], changes: Mapping[str, str | None]) -> Machine:
    """The machine as it will be, as far as exact pins foretell it."""
    pinned = dict(
        requirement.split("==") for requirement in install if re.fullmatch(r"[\w-]+==.+", requirement)
    )
    env = {name: value for name, value in {**machine.env, **changes}.items() if value is not None}
    return replace(machine, packages={**machine.packages, **pinned}, env=env)


def refusal(framework: str, cause: str, fix: str) -> KitError:
    return KitError(f"Cannot set {framework} up, so nothing was changed. {cause}\nFix: {fix}")


def notes_or_refusal(
    framework: str, findings: Iterable[Finding], fatal: Iterable[str]
) -> tuple[Finding, ...]:
    notes = tuple(findings)
    for finding in notes:
        if finding.level == "error" and finding.code in fatal:
            raise refusal(framework, finding.cause, finding.fix)
    return notes


def tpu_variables(machine: Machine) -> dict[str, str | None]:
    changes: dict[str, str | None] = {}
    # On Colab and Kaggle, asking the cloud metadata server can hang; a Cloud TPU VM has a real one.
    if machine.tpu and (machine.platform.name != "local" or machine.env.get("TPU_SKIP_MDS_QUERY")):
        needed = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": machine.tpu.accelerator_type}
        changes.update({name: value for name, value in needed.items() if not machine.env.get(name)})
    return changes
