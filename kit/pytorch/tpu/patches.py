"""Patch torch's operations and Hugging Face's libraries for a TPU. The patches apply to the whole process."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch

# Keep the libraries alive, because their kernels are unregistered when they are garbage-collected.
_libraries: list[torch.library.Library] = []


def intercept(name: str, convert: Callable[[tuple[Any, ...], Any], tuple[Any, ...]], key_name: str) -> None:
    """Register a kernel that converts the arguments of an ATen operation and then runs the operation.

    `key_name` must be a dispatch key that every tensor passes through, and for which the operation has no
    kernel yet.
    """
    key, operation = getattr(torch._C.DispatchKey, key_name), operator.attrgetter(name)(torch.ops.aten)

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        return operation.redispatch(keys.remove(key), *convert(args, options), **options)

    _libraries.append(torch.library.Library("aten", "IMPL"))
    _libraries[-1].impl(operation, kernel, key_name, with_keyset=True)


@functools.cache
def decompose_cross_entropy() -> None:
    """Make TorchTPU compute a cross-entropy from torch's elementary operations, as other devices do.

    Its own kernels, `AtenCrossEntropyLossAutograd` and `AtenNllLossNdAutograd`, hide the labels. The kit
    needs them to check their range, and to weight the parts of a batch that is accumulated or split.
    """
    _libraries.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operation in (torch.ops.aten.cross_entropy_loss.default, torch.ops.aten.nll_loss_nd.default):
            for key in ("AutogradPrivateUse1", "PrivateUse1"):
                _libraries[-1].impl(operation, operation.decompose, key, allow_override=True)


@functools.cache
def adapt_masks() -> None:
    """Make transformers treat TPU tensors as traced, so that it does not read attention masks.

    transformers normally reads each mask to see whether it can be dropped. On a TPU that waits for the
    device, doubles the number of programs and prevents a replay. It skips the read if `is_tracing` is true,
    so this patch extends the JAX check that `is_tracing` calls:
    https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/utils/import_utils.py
    """
    checks: Any = importlib.import_module("transformers.utils.import_utils")
    if in_jax := getattr(checks, "is_jax_jitting", None):
        checks.is_jax_jitting = lambda value: (
            (torch.is_tensor(value) and value.device.type in ("xla", "tpu")) or in_jax(value)
        )


@functools.cache
def adapt_safetensors(kind: str) -> None:
    """Make safetensors load onto the CPU if it is asked for this kind of device, whose name it rejects.

    peft asks it for torch's current accelerator whenever it loads an adapter. See `infer_device` in
    https://github.com/huggingface/peft/blob/v0.22.0/src/peft/utils/other.py
    """
    if importlib.util.find_spec("safetensors") is None:
        return
    library: Any = importlib.import_module("safetensors.torch")
    native = library.safe_open

    def safe_open(*args: Any, device: Any = "cpu", **options: Any) -> Any:
        return native(*args, device="cpu" if str(device).partition(":")[0] == kind else device, **options)

    library.safe_open = safe_open
