"""Load the machines in machines/, optionally changed."""

import json
from dataclasses import replace
from pathlib import Path

from kit.runtime.machine import Machine

FOLDER = Path(__file__).with_name("machines")
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))


def machine(name, packages=None, env=None, **facts):
    """`packages` and `env` are laid over the recorded ones; None removes an entry."""
    base = Machine.from_record(json.loads((FOLDER / f"{name}.json").read_text()))

    def overlay(recorded, changes):
        return {key: value for key, value in {**recorded, **(changes or {})}.items() if value is not None}

    return replace(base, packages=overlay(base.packages, packages), env=overlay(base.env, env), **facts)
