"""Find the values that a piece of code reads, and tell those that differ between the sessions of one run."""

from __future__ import annotations

import ast
import inspect
import math
import os
import re
import time
from collections.abc import Container, Iterable, Mapping
from types import ModuleType
from typing import Any

from kit.checkpoints.budget import process_age
from kit.checkpoints.identity import objects
from kit.checkpoints.identity.source import Chain

_ABSENT = object()
# Plain values with these names say where or how fast a run goes.
_ABOUT_THE_MACHINE = re.compile(
    r"(?i)(^|[_.' ])(devices?|workers|processes|jobs|gpus?|tpus?|cuda|cores|threads|pin_memory|"
    r"gradient_checkpointing|use_cache|(transformers|peft)_version)('])?$"
)


def is_about_the_machine(name: str, value: Any) -> bool:
    return isinstance(value, int | str | None) and bool(_ABOUT_THE_MACHINE.search(name))


def is_clock_reading(value: Any) -> bool:
    """Return whether a value is a time since this process began, as in `start = time.time()`."""
    if type(value) is not float or value < 10 or not math.isfinite(value) or round(value, 4) == value:
        return False
    age = process_age(os.getpid()) + 1
    return any(0 <= clock() - value <= age for clock in (time.time, time.perf_counter))


def values_read(
    reads: Iterable[Chain], variables: Mapping[str, Any], known: Container[int] = ()
) -> dict[Chain, Any]:
    """Return what is read of the variables. Of `cfg.lr`, that is only the one attribute."""
    found = {}
    for chain in sorted(chain for chain in reads if chain[0] in variables):
        value, length = variables[chain[0]], 1
        while length < len(chain) and id(value) not in known:
            if (inner := _follow(value, chain[length])) is _ABSENT:
                break
            value, length = inner, length + 1
        if not (isinstance(value, ModuleType) and length < len(chain)):
            found[chain[:length]] = value
    return found


def _follow(owner: Any, step: str) -> Any:
    """Read an attribute or a key without running any code. Return `_ABSENT` if the whole owner counts."""
    if step.startswith("["):
        return owner.get(ast.literal_eval(step[1:-1]), _ABSENT) if isinstance(owner, dict) else _ABSENT
    if isinstance(owner, ModuleType):
        return vars(owner).get(step[1:], _ABSENT) if objects.is_users_module(owner) else _ABSENT
    is_config = objects.is_users_class(owner) if isinstance(owner, type) else not callable(owner)
    if not is_config or objects.is_registered(owner):
        return _ABSENT
    value = inspect.getattr_static(owner, step[1:], _ABSENT)
    return _ABSENT if hasattr(type(value), "__get__") else value
