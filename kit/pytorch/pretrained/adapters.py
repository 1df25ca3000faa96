"""Let transformers, peft and safetensors work with a prepared model. The changes hold for the process."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch import nn

from kit.pytorch.launching.group import current_group
from kit.pytorch.nested import tensors_in, to_cpu

_adapted: WeakSet[type] = WeakSet()
_prepared: WeakSet[nn.Module] = WeakSet()


def _is_lazy(value: Any) -> bool:
    return any(tensor.device.type == "xla" for tensor in tensors_in(value))


def adapt(model: nn.Module, lazy: bool) -> None:
    """Call it before the model is moved."""
    if lazy:
        _adapt_safetensors()
        if "transformers" in sys.modules:
            _adapt_masks()
            _drop_hub_kernels(model)
    if lazy or current_group().size > 1:
        for module in model.modules():
            _prepared.add(module)
            owner = next((kind for kind in type(module).__mro__ if "save_pretrained" in vars(kind)), None)
            if owner and owner not in _adapted and owner.__module__.startswith(("transformers.", "peft.")):
                _adapted.add(owner)
                setattr(owner, "save_pretrained", _saving_from_host(vars(owner)["save_pretrained"]))  # noqa: B010


def _drop_hub_kernels(model: nn.Module) -> None:
    """`from_pretrained` turns them on. XLA has none, so the next `train()` or `eval()` would raise."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        if vars(module).get("_use_kernels"):
            if module.device.type == "cpu":
                module.set_use_kernels(False)
            module._use_kernels = False


def _saving_from_host(save: Callable[..., None]) -> Callable[..., None]:
    """XLA tensors have no address, by which tied weights are found. Under `launch` one process writes."""

    @functools.wraps(save)
    def save_pretrained(self: nn.Module, save_directory: Any, *args: Any, **options: Any) -> None:
        if self not in _prepared and not _is_lazy(next(self.parameters(), None)):
            save(self, save_directory, *args, **options)
            return
        if len(args) < 2 and options.get("state_dict") is None:
            state = self.state_dict()
            options["state_dict"] = to_cpu(state) if _is_lazy(state) else state
        current_group().write_once("save_pretrained", lambda: save(self, save_directory, *args, **options))

    return save_pretrained


@functools.cache
def _adapt_safetensors() -> None:
    """All its ways to save pass through these functions, which ask for the tensors' addresses."""
    if importlib.util.find_spec("safetensors") is None:
        return
    library = importlib.import_module("safetensors.torch")
    for name in vars(library).keys() & {"_flatten", "_flatten_as_ptr", "_remove_duplicate_names"}:
        setattr(library, name, _on_host(getattr(library, name)))


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(tensors: Any, *args: Any, **options: Any) -> Any:
        return function(to_cpu(tensors) if _is_lazy(tensors) else tensors, *args, **options)

    return call


@functools.cache
def _adapt_masks() -> None:
    """Unless it knows that it is traced, transformers reads each attention mask, in the hope to drop it.

    That waits for the device, doubles the programs and prevents a replay. Its test for JAX's tracing is
    where it can learn of XLA's.
    """
    checks: Any = importlib.import_module("transformers.utils.import_utils")
    if in_jax := getattr(checks, "is_jax_jitting", None):
        checks.is_jax_jitting = lambda tensor: getattr(tensor, "is_xla", False) or in_jax(tensor)
