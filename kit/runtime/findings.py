"""The doctor's `Diagnosis`, and helpers that write a fix for a notebook cell or for a terminal."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import Literal

from kit.runtime.machine import Machine

LEVELS = ("error", "warning", "note")


@dataclass(frozen=True)
class Diagnosis:
    level: Literal["error", "warning", "note"]
    code: str
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.level}: {self.cause}\n  fix: " + self.fix.replace("\n", "\n       ")


def _in_cell(machine: Machine) -> bool:
    return machine.notebook or machine.platform.name != "local"


def shell_fix(machine: Machine, command: str) -> str:
    return f"!{command}" if _in_cell(machine) else command


def pip_fix(machine: Machine, *install: str, remove: tuple[str, ...] = ()) -> str:
    steps = [("uninstall", "-y", *remove)] if remove else []
    steps += [("install", *install)] if install else []
    if _in_cell(machine):
        return "\n".join(f"%pip {shlex.join(step)}" for step in steps) + "\n# then restart the session"
    return " && ".join(f"python -m pip {shlex.join(step)}" for step in steps)


def setup_fix(machine: Machine, framework: str) -> str:
    return f'kit.setup("{framework}")' if _in_cell(machine) else f"kit setup {framework}"


def variable_fix(machine: Machine, name: str, value: str | None = None) -> str:
    """Return the command that sets an environment variable, or removes it if no value is given."""
    if not _in_cell(machine):
        return f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
    change = f'os.environ.pop("{name}", None)' if value is None else f'os.environ["{name}"] = "{value}"'
    return f"import os; {change}"


def fresh_runtime_fix(machine: Machine) -> str:
    return {
        "colab": "Runtime → Disconnect and delete runtime",
        "kaggle": "Run → Factory reset",
        "local": "python3.12 -m venv fresh && . fresh/bin/activate  # then install the kit there",
    }[machine.platform.name]
