"""Hold many small tensors as views of one, because each array costs the host a buffer on every core.

A program then takes and returns only the one tensor. A view is computed from it whenever it is next used, and
writing to a view changes it, so to the user they are ordinary tensors.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kit.pytorch.xla.backend import core_count, split, split_axis

# For a larger tensor, the device's time to copy it into the pack would outweigh the host's saving.
_MOST_ELEMENTS = 1 << 16
_flats = WeakIdKeyDictionary()


def is_small(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type == "xla"
    return (
        is_plain
        and tensor.dtype is torch.float32
        and 0 < tensor.numel() <= _MOST_ELEMENTS
        and split_axis(tensor) is None
    )


def is_packed(tensor: torch.Tensor) -> bool:
    return tensor._base is not None and tensor._base in _flats


def _set_value(view: torch.Tensor, value: torch.Tensor) -> None:
    torch._functionalize_replace(view, torch._from_functional_tensor(value.to("xla")))


class Pack:
    def __init__(self, values: Sequence[torch.Tensor]) -> None:
        """`values` are on the CPU."""
        self.flat = torch.cat([value.flatten() for value in values]).to("xla")
        if core_count() > 1:
            split(self.flat, None)
        _flats[self.flat] = None
        self.views: list[torch.Tensor] = []
        for value, end in zip(values, itertools.accumulate(map(torch.numel, values)), strict=True):
            part = self.flat[end - value.numel() : end]
            self.views.append(part.view(value.shape))
            # Both have traced a slice, which would become part of the next step's program.
            _set_value(part, value.flatten())
            _set_value(self.views[-1], value)
        del part
        self._users = self._count_users()

    def _count_users(self) -> tuple[int, int]:
        aliases = torch._C._storage_Use_Count(self.flat.untyped_storage()._cdata)
        return aliases, sum(map(sys.getrefcount, self.views))

    def is_referred_to(self) -> bool:
        """Return whether anything but a tensor's `grad` holds one of the views, or a view of one."""
        return self._count_users() != self._users
