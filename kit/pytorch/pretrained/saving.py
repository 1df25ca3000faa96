"""Patch `save_pretrained` of transformers and peft to work on XLA and under `launch`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch import nn

from kit.pytorch.launching.group import current_group
from kit.pytorch.nested import tensors_in, to_cpu

_patched: WeakSet[type] = WeakSet()
_prepared: WeakSet[nn.Module] = WeakSet()


def is_lazy(value: Any) -> bool:
    return any(tensor.device.type == "xla" for tensor in tensors_in(value))


def patch_save_pretrained(model: nn.Module) -> None:
    for module in model.modules():
        _prepared.add(module)
        owner: Any = next((kind for kind in type(module).__mro__ if "save_pretrained" in vars(kind)), None)
        if owner and owner not in _patched and owner.__module__.startswith(("transformers.", "peft.")):
            _patched.add(owner)
            owner.save_pretrained = _saving_from_host(vars(owner)["save_pretrained"])


def _saving_from_host(save: Callable[..., None]) -> Callable[..., None]:
    """Wrap `save_pretrained` so that it saves CPU copies, and so that only one process writes under `launch`.

    Saving finds tied weights by their memory address, which XLA tensors do not have:
    https://github.com/huggingface/transformers/issues/29608
    """

    @functools.wraps(save)
    def save_pretrained(self: nn.Module, save_directory: Any, *args: Any, **options: Any) -> None:
        if self not in _prepared and not is_lazy(next(self.parameters(), None)):
            save(self, save_directory, *args, **options)
            return
        if len(args) < 2 and options.get("state_dict") is None:
            state = self.state_dict()
            options["state_dict"] = to_cpu(state) if is_lazy(state) else state
        current_group().write_once("save_pretrained", lambda: save(self, save_directory, *args, **options))

    return save_pretrained
