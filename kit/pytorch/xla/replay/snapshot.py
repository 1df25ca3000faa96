"""Remember Python values, and find out quickly whether one of them has changed."""

from __future__ import annotations

import enum
import gc
import itertools
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from types import CellType, EllipsisType
from typing import Any

import numpy as np
import torch

CONSTANT = (
    *(type(None), bool, int, float, complex, str, bytes, range, EllipsisType, Decimal, enum.Enum, re.Pattern),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(np.generic, np.dtype),
)
_MISSING = object()


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (
        type(before) is type(now) and isinstance(now, CONSTANT) and repr(before) == repr(now)
    )


class Snapshot:
    """The check runs before every replay, so it compares a few flat lists."""

    def __init__(self) -> None:
        self._containers: list[tuple[Any, Callable[[int], str]]] = []
        self._entries: list[tuple[Callable[[Any], Any], Any, str]] = []
        self._functions: dict[Any, Any] = {}
        self._facts: list[tuple[Callable[[], Any], str]] = []

    def watch_items(self, container: Any, name_of: Callable[[int], str]) -> None:
        """Watch which objects a list, a set, a dict or a closure's cell holds."""
        self._containers.append((container, name_of))

    def watch_entry(self, get: Callable[[Any], Any], key: Any, name: str) -> None:
        # Equal bound methods become one object, because the check's time goes on fetching objects from
        # memory.
        self._entries.append((self._functions.setdefault(get, get), key, name))

    def watch_fact(self, read: Callable[[], Any], name: str) -> None:
        """Watch a plain value that is computed anew for each check."""
        self._facts.append((read, name))

    def take(self) -> None:
        self._held = [container for container, _ in self._containers]
        self._dicts = [each for each in self._held if isinstance(each, dict) and each]
        self._getters = [get for get, _, _ in self._entries]
        self._keys = [key for _, key, _ in self._entries]
        self._quick = self._read_quickly()
        self._items = list(map(self._items_of, self._held))
        self._values = list(map(operator.call, self._getters, self._keys))
        self._known = [read() for read, _ in self._facts]

    @staticmethod
    def _items_of(container: Any) -> list[Any]:
        if isinstance(container, dict):
            return [*dict.values(container), *container]
        return gc.get_referents(container) if isinstance(container, CellType) else list(container)

    def _read_quickly(self) -> list[Any]:
        values = gc.get_referents(*self._held)
        values += itertools.chain.from_iterable(self._dicts)
        values += map(operator.call, self._getters, self._keys)
        return values

    def changed(self) -> str | None:
        """Return the name of a value that has changed, or None."""
        for (read, name), before in zip(self._facts, self._known, strict=True):
            if read() != before:
                return name
        now = self._read_quickly()
        if len(now) == len(self._quick) and all(map(operator.is_, now, self._quick)):
            return None
        for (container, name_of), items in zip(self._containers, self._items, strict=True):
            for at, pair in enumerate(
                itertools.zip_longest(items, self._items_of(container), fillvalue=_MISSING)
            ):
                if not _is_same(*pair):
                    return name_of(at)
        for (get, key, name), before in zip(self._entries, self._values, strict=True):
            if not _is_same(before, get(key)):
                return name
        self._quick = now
        return None
