"""Patch transformers and safetensors to work with XLA tensors, for the whole process."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from kit.pytorch.nested import to_cpu
from kit.pytorch.pretrained.saving import is_lazy, patch_save_pretrained


def adapt(model: nn.Module) -> None:
    """Apply the patches that this model needs. Call this before the model is moved to the device."""
    _adapt_safetensors()
    if "transformers" in sys.modules:
        _adapt_masks()
        _drop_hub_kernels(model)
    patch_save_pretrained(model)


def _drop_hub_kernels(model: nn.Module) -> None:
    """Turn off the Hub kernels that `from_pretrained` enables by default.

    There are none for XLA, so the next `train()` or `eval()` would raise. See `PreTrainedModel.train` in
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/modeling_utils.py
    """
    modules: list[Any] = list(model.modules())
    for module in modules:
        if vars(module).get("_use_kernels"):
            if module.device.type == "cpu":
                module.set_use_kernels(False)
            module._use_kernels = False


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


@functools.cache
def _adapt_masks() -> None:
    """Make transformers treat XLA tensors as traced, so that it does not read the values of attention masks.

    transformers normally reads each mask to see whether it can be dropped. On XLA that waits for the device,
    doubles the number of programs and prevents a replay. It skips the read if `is_tracing` is true, so this
    patch extends the JAX check that `is_tracing` calls:
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/utils/import_utils.py
    """
    checks: Any = importlib.import_module("transformers.utils.import_utils")
    if in_jax := getattr(checks, "is_jax_jitting", None):
        checks.is_jax_jitting = lambda tensor: getattr(tensor, "is_xla", False) or in_jax(tensor)
