"""Patch transformers and safetensors to work with XLA tensors, for the whole process."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from torch import nn

from kit.pytorch.nested import to_cpu
from kit.pytorch.pretrained.saving import is_lazy, patch_save_pretrained


def adapt(model: nn.Module) -> None:
    """Apply the patches that this model needs. Call this before the model is moved to the device."""
    _adapt_safetensors()
    patch_save_pretrained(model)


@functools.cache
def _adapt_safetensors() -> None:
    """Make safetensors copy XLA tensors to the CPU before it asks for their memory addresses.

    All its save functions call the private functions that are patched here.
    https://github.com/safetensors/safetensors/pull/349
    """
    if importlib.util.find_spec("safetensors") is None:
        return
    library = importlib.import_module("safetensors.torch")
    for name in vars(library).keys() & {"_flatten", "_flatten_as_ptr", "_remove_duplicate_names"}:
        setattr(library, name, _on_host(getattr(library, name)))


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(tensors: Any, *args: Any, **options: Any) -> Any:
        return function(to_cpu(tensors) if is_lazy(tensors) else tensors, *args, **options)

    return call
