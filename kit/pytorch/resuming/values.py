"""`run.values`, the dict of the user's own values that a checkpoint holds."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from kit.pytorch.nested import map_tensors, tensors_in


class Values(dict[str, Any]):
    """A dict that can take back what it has loaded, unless the program may have copied some of it.

    A named run learns its data only at `run.epochs`, and may then have to move to another experiment.
    """

    def __init__(self) -> None:
        self._defaults: dict[str, Any] = {}
        self.was_read = False

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)

    def __getitem__(self, key: str) -> Any:
        self.was_read |= key not in self._defaults
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.was_read = True
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.was_read = True
        return super().get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if isinstance(default, list | dict):
            self._defaults.setdefault(key, copy.deepcopy(default))
        else:
            self.was_read = True
        return super().setdefault(key, default)

    def keys_on_device(self) -> list[str]:
        return [key for key, value in self.items() if not all(t.is_cpu for t in tensors_in(value))]

    def refill(self, saved: Mapping[str, Any], on_device: list[str], device: torch.device) -> None:
        """Load the saved values in place, because the loop may hold a reference to a list or a tensor."""
        for key, value in saved.items():
            value = map_tensors(lambda t: t.to(device), value) if key in on_device else value
            held = super().get(key)
            if isinstance(held, list) and isinstance(value, list):
                held[:] = value
            elif isinstance(held, dict) and isinstance(value, dict):
                held.clear()
                held.update(value)
            elif torch.is_tensor(held) and torch.is_tensor(value) and held.shape == value.shape:
                held.detach().copy_(value)
            else:
                self[key] = value

    def unload(self, saved: Mapping[str, Any]) -> None:
        for key in saved.keys() - self._defaults.keys():
            self.pop(key, None)
        self.refill(copy.deepcopy(self._defaults), [], torch.device("cpu"))
