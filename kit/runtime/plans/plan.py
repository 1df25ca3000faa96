"""The `Plan` class, and the helpers that the plans of all frameworks use."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from kit.errors import KitError
from kit.runtime.findings import Diagnosis
from kit.runtime.machine import Machine


@dataclass(frozen=True)
class Plan:
    """The changes that `kit.setup` makes on this machine, or would make without `dry_run=True`.

    A plan is false when it installs nothing and changes no variable. `print(plan)` shows it as text.

    Attributes:
        framework: The name that was passed to `kit.setup`, such as "torch".
        install: The pip requirements to install, such as "torch_xla==2.8.0".
        keep: The installed packages with their versions. pip is not allowed to change them.
        variables: The environment variables to set. A value of None removes the variable.
        verify: The modules that are imported in a new process to check the install.
        optional: Whether the framework also works without the install. If an optional install fails,
            `kit.setup` prints a message instead of raising.
        restart: Whether you must restart the session, because it has already imported an affected package.
        notes: The problems found on this machine. Each has a `level`, a `code`, a `cause` and a `fix`.

    Example:
        >>> import kit
        >>> plan = kit.setup("keras", dry_run=True)
        keras: nothing to install...
        >>> plan.framework, plan.install, plan.restart
        ('keras', (), False)
    """

    framework: str
    install: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    variables: Mapping[str, str | None] = field(default_factory=dict)
    verify: tuple[str, ...] = ()
    optional: bool = False
    restart: bool = False
    notes: tuple[Diagnosis, ...] = ()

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
    """Return the machine after these changes. Requirements without an exact version are left out."""
    pinned = dict(
        requirement.split("==") for requirement in install if re.fullmatch(r"[\w-]+==.+", requirement)
    )
    env = {name: value for name, value in {**machine.env, **changes}.items() if value is not None}
    return replace(machine, packages={**machine.packages, **pinned}, env=env)


def refusal(framework: str, cause: str, fix: str) -> KitError:
    return KitError(f"Cannot set {framework} up, so nothing was changed. {cause}\nFix: {fix}")


def notes_or_refusal(
    framework: str, findings: Iterable[Diagnosis], fatal: Iterable[str]
) -> tuple[Diagnosis, ...]:
    notes = tuple(findings)
    for finding in notes:
        if finding.level == "error" and finding.code in fatal:
            raise refusal(framework, finding.cause, finding.fix)
    return notes


def tpu_variables(machine: Machine) -> dict[str, str | None]:
    changes: dict[str, str | None] = {}
    # torch_xla queries the cloud metadata server without a timeout, which can hang on Colab and Kaggle.
    # A Cloud TPU VM has a working server, so its variables are left alone. See `_get_metadata` in
    # https://github.com/pytorch/xla/blob/cbbac429c22fe1eb623f6638eed43714906ea050/torch_xla/_internal/tpu.py
    if machine.tpu and (machine.platform.name != "local" or machine.env.get("TPU_SKIP_MDS_QUERY")):
        needed = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": machine.tpu.accelerator_type}
        changes.update({name: value for name, value in needed.items() if not machine.env.get(name)})
    return changes
