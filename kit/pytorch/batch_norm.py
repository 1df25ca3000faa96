"""Make BatchNorm use the statistics of the whole batch in the workers of `launch`.

torch's SyncBatchNorm works only on GPUs, and replaces the layers, which drops what a subclass such as timm's
BatchNormAct2d adds. So the layers stay as they are, and their call of `F.batch_norm` is intercepted.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_pre_hook

from kit.pytorch.batching.gathering import current_rows
from kit.pytorch.launching.group import current_group

_names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
# Other code calls `F.batch_norm` to normalise weights or single images, which must not be mixed.
_running = SimpleNamespace(layer=None)


def name_layers(model: nn.Module) -> None:
    """Remember the layers' names, by which the processes check that they are in the same layer."""
    _names.update({layer: name for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)})


def _note_layer(module: nn.Module, arguments: Any) -> None:
    _running.layer = module if isinstance(module, _BatchNorm) else None


def synchronise() -> None:
    native = F.batch_norm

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
        layer, _running.layer = _running.layer, None
        if layer is None or not training or _is_whole_batch():
            return native(input, running_mean, running_var, weight, bias, training, momentum, eps)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics(values, layer)
        with torch.no_grad():
            if running_mean is not None:
                running_mean.lerp_(mean.to(running_mean), momentum)
                running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
        scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (-1, *[1] * (input.ndim - 2))
        return torch.addcmul(shift.view(shape), values, scale.view(shape)).to(input.dtype)

    # `torch.compile` would put the function into its graph as torch's own, where it is told of no layer.
    F.batch_norm = functools.wraps(native)(torch.compiler.disable(batch_norm))
    register_module_forward_pre_hook(_note_layer)


def _is_whole_batch() -> bool:
    """Every process holds the example of a batch of one."""
    return (rows := current_rows()) is not None and rows.total == 1


def _statistics(values: torch.Tensor, layer: nn.Module) -> tuple[torch.Tensor, ...]:
    """Return each channel's number of values, mean and variance over all processes, with gradients."""
    group, rows, axes = current_group(), current_rows(), (0, *range(2, values.ndim))
    if values.numel():
        variance, mean = torch.var_mean(values, axes, correction=0)
    else:
        variance = mean = values.sum(axes)
    is_borrowed = rows is not None and not rows.own
    own = torch.stack(
        [torch.full_like(mean, 0 if is_borrowed else values.numel() // len(mean)), mean, variance]
    )
    zeros = torch.zeros_like(own)
    table = torch.stack([own if rank == group.rank else zeros for rank in range(group.size)])
    name = _names.get(layer) or type(layer).__name__
    counts, means, variances = group.sum(table, f"the statistics of the BatchNorm layer {name}").unbind(1)
    count = counts.detach().sum(0)
    shares = counts.detach() / count
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean) ** 2)).sum(0)
