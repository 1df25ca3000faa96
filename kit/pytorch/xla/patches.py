"""Patch ordinary PyTorch features that fail on torch_xla. The patches apply to the whole process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint as checkpointing
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.utils.rnn import PackedSequence

from kit.errors import KitError
from kit.pytorch import private
from kit.pytorch.tpu.patches import intercept
from kit.pytorch.xla.backend import core_count, count_upload, is_pending, keep_rows_split, split_axis, xm

_NO_PACKING = (
    "XLA cannot run a PackedSequence that was packed on the device, and its shape would change with every "
    "batch. Give the layer the padded batch instead, and take each sequence's last real output with "
    "`output[torch.arange(len(lengths)), lengths - 1]`. For a bidirectional model, run a second layer on "
    "sequences that were reversed before padding."
)
# Maps each scatter operation to the position of its index argument.
_SCATTERS = {
    **dict.fromkeys(("scatter.src", "scatter.value", "scatter_add.default", "scatter_reduce.two"), 2),
    **dict.fromkeys(("index_put.default", "index_put_.default", "_index_put_impl_.default"), 1),
    "index_add.default": 2,
    "embedding_dense_backward.default": 1,
}


@functools.cache
def apply() -> None:
    _add_device_module()
    _make_inference_mode_no_grad()
    _restore_recurrent_layers()
    _adapt_batch_norm()
    if core_count() > 1:
        _narrow_scatter_indices()
    _separate_copies()
    private.avoid_reentrant_checkpoints()
    _keep_recomputation()


def _narrow_scatter_indices() -> None:
    """Convert a scatter's int64 indices to int32 if their length is not a multiple of the number of cores.

    XLA's partitioner aborts the process on such indices. They occur in a short last batch, in `one_hot` and
    in the gradient of an embedding, `gather` or `index_select`. A similar failure with 64-bit indices is
    reported for another operation: https://github.com/openxla/xla/issues/24186
    """

    def narrowed(index: Any, **options: Any) -> Any:
        if isinstance(index, list):
            return list(map(narrowed, index))
        is_wide = index is not None and index.device.type == "xla" and index.dtype is torch.int64
        return index.int() if is_wide and index.ndim and len(index) % core_count() else index

    for name, at in _SCATTERS.items():
        _convert_argument(name, at, narrowed)


def _separate_copies() -> None:
    """Give the copy of an XLA tensor its own memory.

    In torch_xla a copy shares the memory of its source. A step that reuses the weights' memory would
    therefore delete a copy of the weights. See `copy_` in
    https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/csrc/tensor_methods.cpp
    """

    def computed(source: Any, device: Any = None, dtype: Any = None, **options: Any) -> Any:
        is_plain = torch.is_tensor(source) and source.device.type == "xla" and dtype in (None, source.dtype)
        stays = device is None or device.type == "xla"
        if device is not None and stays and source.is_cpu:
            count_upload()
        if is_plain and stays and not any(is_pending([source])):
            return torch.stack([source]).select(0, 0)
        return source

    _convert_argument("copy.default", 1, computed)
    _convert_argument("_to_copy.default", 0, computed, "ADInplaceOrView")


def _convert_argument(
    name: str, at: int, convert: Callable[..., Any], key_name: str = "BackendSelect"
) -> None:
    intercept(
        name, lambda args, options: (*args[:at], convert(args[at], **options), *args[at + 1 :]), key_name
    )


def _add_device_module() -> None:
    """Register `torch.xla`, from which `torch.utils.checkpoint` and `fork_rng` get the generator's state.

    torch_xla does not register this module: https://github.com/huggingface/transformers/issues/29314
    """
    module = ModuleType("torch.xla")
    vars(module).update(
        _initialized=True,
        is_available=lambda: True,
        device_count=lambda: 1,
        device=lambda index: nullcontext(),
        get_rng_state=lambda device=None: xm.get_rng_state(),
        set_rng_state=lambda state, device=None: xm.set_rng_state(state),
    )
    if not hasattr(torch, "xla"):
        torch._register_device_module("xla", module)


def _make_inference_mode_no_grad() -> None:
    """Make `torch.inference_mode` act like `torch.no_grad`.

    In inference mode, taking a view of an XLA tensor fails with "Cannot set version_counter for inference
    tensor". The same error is reported for a TPU and for tensor subclasses:
    https://github.com/cambrian-mllm/cambrian/issues/76
    https://github.com/pytorch/pytorch/issues/170419
    """

    def enter(self: Any) -> None:
        self._had_gradients = torch.is_grad_enabled()
        torch.set_grad_enabled(not self.mode)

    def leave(self: Any, *error: object) -> None:
        torch.set_grad_enabled(self._had_gradients)

    for name, method in (("__enter__", enter), ("__exit__", leave)):
        setattr(torch.inference_mode, name, method)


def _restore_recurrent_layers() -> None:
    """Restore PyTorch's own `nn.GRU`, and make recurrent layers reject sequences packed on the device.

    Importing torch_xla replaces `nn.GRU` with a class whose backward pass fails on several cores. See
    `_apply_patches` in https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/_patched_functions.py
    """
    if plain := getattr(nn.GRU, "_orig", None):
        del nn.GRU.forward  # Layers that were already created then inherit PyTorch's own `forward`.
        nn.GRU = plain  # type: ignore[misc]
    for kind in (nn.RNN, nn.GRU, nn.LSTM):
        kind.forward = _refusing_device_packing(kind.forward)  # type: ignore[method-assign]


def _refusing_device_packing(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def checked(self: nn.Module, input: Any, hx: Any = None) -> Any:
        if isinstance(input, PackedSequence) and torch._is_functional_tensor(input.batch_sizes):
            raise KitError(_NO_PACKING)
        return forward(self, input, hx)

    return checked


def _adapt_batch_norm() -> None:
    """Make BatchNorm differentiable in evaluation mode, and keep its output split across the cores."""
    native = F.batch_norm

    @functools.wraps(native)
    def batch_norm(
        input: torch.Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        is_lazy = isinstance(input, torch.Tensor) and input.device.type == "xla"
        if training or not (is_lazy and torch.is_grad_enabled()):
            output = native(input, running_mean, running_var, weight, bias, training, momentum, eps)
            if is_lazy:
                keep_rows_split(output)
            return output
        # torch_xla's backward pass needs the batch's statistics, which evaluation mode does not compute, so
        # use elementary operations instead: https://github.com/pytorch/xla/issues/3361
        scale = torch.rsqrt(running_var + eps) * (1 if weight is None else weight)
        shape = (-1, *[1] * (input.ndim - 2))
        scaled = (input - running_mean.view(shape)) * scale.view(shape)
        return (scaled if bias is None else scaled + bias.view(shape)).to(input.dtype)

    F.batch_norm = batch_norm


def _keep_recomputation() -> None:
    """Stop XLA from optimising the recomputation of a checkpointed block away.

    XLA would merge the second forward pass with the first, and so keep the activations in memory after all.
    An optimization barrier hides that both passes have the same inputs, and makes the second pass wait for
    the gradient of the following block. Sharded weights get a barrier too, because XLA would otherwise keep
    the full copies that the first pass gathered.

    torch_xla has its own copy of `checkpoint` for the same reason:
    https://github.com/pytorch/xla/blob/v2.9.0/torch_xla/utils/checkpoint.py
    """
    begin = checkpointing._checkpoint_without_reentrant_generator
    latest: list[torch.Tensor] = []

    def note(gradient: torch.Tensor) -> None:
        latest[:] = [gradient]
        torch.autograd.Variable._execution_engine.queue_callback(latest.clear)

    def gather_again(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if weights := [each for each in module.parameters(recurse=False) if split_axis(each) is not None]:
            xm.optimization_barrier_([*weights, *_activations(inputs)])

    def begin_behind_barrier(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        def recompute(*inputs: Any, **named: Any) -> Any:
            if activations := _activations(inputs):
                xm.optimization_barrier_([*activations, *latest])
            with register_module_forward_pre_hook(gather_again):
                return function(*inputs, **named)

        latest.clear()  # A backward pass that failed may have left its gradient here.
        for activation in _activations(arguments):
            activation.register_hook(note)
        return begin(recompute, *arguments, **keywords)

    checkpointing._checkpoint_without_reentrant_generator = begin_behind_barrier  # type: ignore[assignment]


def _activations(values: tuple[Any, ...]) -> list[torch.Tensor]:
    tensors = (value for value in values if type(value) is torch.Tensor)
    return [tensor for tensor in tensors if tensor.device.type == "xla" and tensor.requires_grad]
