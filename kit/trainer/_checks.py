"""Argument checks that several classes share."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any


def require_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def by_name(given: Any, what: str) -> dict[str, Any]:
    """Return a dict of things by name, in which a single thing is called "main"."""
    things = dict(given) if isinstance(given, Mapping) else {"main": given}
    if not things:
        raise ValueError(f'The dict of {what}s is empty. Add one under the key "main".')
    return things


def named(things: Mapping[str, Any], name: str, what: str) -> Any:
    if name not in things:
        raise KeyError(f"There is no {what} named {name!r}. The available names are {list(things)}.")
    return things[name]
