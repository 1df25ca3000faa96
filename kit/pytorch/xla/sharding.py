"""Shard a model's weights, gradients and optimizer state across XLA's cores.

XLA's partitioner does the work. This module only tells it how each tensor is split, and that activations stay
split along the batch axis. The hooks are module-level functions, so that a model can still be copied and
pickled.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from kit.pytorch.moving import move_model, parameters_of
from kit.pytorch.nested import tensors_in
from kit.pytorch.xla import backend as xla


def shard_model(model: nn.Module, device: torch.device) -> None:
    # With several cores, moving a model transfers no data yet. The weights leave the host when they are
    # split.
    move_model(model, device)
    for parameter in model.parameters():
        xla.split(parameter, _axis(parameter))
    for module in model.modules():
        if module._parameters and _split_output not in module._forward_hooks.values():
            module.register_load_state_dict_pre_hook(_split_loaded)
            module.register_forward_hook(_split_output)


def _axis(tensor: torch.Tensor) -> int | None:
    """Return the axis that needs the least padding, or None if every axis is shorter than the core count."""
    cores = xla.core_count()
    axes = [axis for axis, size in enumerate(tensor.shape) if size >= cores]
    return min(axes, key=lambda axis: -tensor.shape[axis] % cores / tensor.shape[axis], default=None)


def _split_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module._parameters.items():
        saved = state.get(prefix + name)
        if parameter is None or not (isinstance(saved, torch.Tensor) and saved.is_cpu):
            continue
        if xla.split_axis(parameter) is not None:
            state[prefix + name] = split_like(parameter, saved.to(parameter.dtype).to(parameter.device))


def _split_output(module: nn.Module, inputs: Any, output: Any) -> None:
    for tensor in tensors_in(output):
        if not isinstance(tensor, nn.Parameter):
            xla.keep_rows_split(tensor)


def split_like(parameter: torch.Tensor, value: Any) -> Any:
    is_like = torch.is_tensor(value) and (value.device, value.shape) == (parameter.device, parameter.shape)
    if is_like and (axis := xla.split_axis(parameter)) is not None:
        xla.split(value, axis)
    return value


def shard_gradients(model: nn.Module) -> None:
    for parameter in model.parameters():
        split_like(parameter, parameter.grad)


def shard_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if shard_state not in optimizer._optimizer_load_state_dict_post_hooks.values():
        optimizer.register_load_state_dict_post_hook(shard_state)
    shard_state(optimizer)


def shard_state(optimizer: Any) -> None:
    """Shard the optimizer state that a step or `load_state_dict` has just created."""
    for parameter in parameters_of(optimizer):
        for value in tensors_in(optimizer.state.get(parameter)):
            split_like(parameter, value)
