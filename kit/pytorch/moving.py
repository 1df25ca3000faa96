"""Move a model to a device while its tied weights stay tied and its optimizer stays attached.

Moving a model to or from XLA creates a new object for every use of every parameter. Tied weights then become
separate, and an optimizer that was built earlier keeps updating the old parameters:
https://github.com/pytorch/xla/issues/7042
https://github.com/pytorch/xla/issues/1623
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from kit.errors import KitError
from kit.pytorch import private

# Maps each tensor that a move has replaced to its replacement.
_successors = WeakIdKeyDictionary()
# The tensors that each module held after its last move. They link an optimizer to the module's current
# tensors even if the user has moved the model in between, for example with `model.cpu()`.
_last_held = WeakIdKeyDictionary()


def _latest(tensor: torch.Tensor) -> Any:
    while tensor in _successors:
        tensor = _successors[tensor]
    return tensor


def replace(old: torch.Tensor, new: torch.Tensor) -> None:
    """Record that `new` replaces `old`, so that `follow_model` updates the optimizers that hold `old`."""
    if (old := _latest(old)) is not new:
        _successors[old] = new


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    slots = [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in private.own_tensors(module).items()
    ]
    model.to(device)
    for module, name, old in slots:
        new, known = getattr(module, name), _latest(old)
        held = _last_held.setdefault(module, {})
        if known is not old and known.device == new.device:
            setattr(module, name, known)
        elif new is not old:
            _successors[old] = new
            if name in held and (earlier := held[name]()) is not None and earlier.shape == new.shape:
                _successors[_latest(earlier)] = new
                _successors.pop(new, None)
        if getattr(module, name) is not old:
            held[name] = weakref.ref(getattr(module, name))
    return model


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _adopt_by_position(optimizer: Optimizer, model: nn.Module) -> None:
    """Reattach an optimizer to a model that the user moved, if their parameters have equal values."""
    held = parameters_of(optimizer)
    current = list(model.parameters())
    if len(held) != len(current):
        current = [parameter for parameter in current if parameter.requires_grad]
    if len(held) == len(current) and all(
        old.device != new.device and old.shape == new.shape and torch.equal(old.cpu(), new.cpu())
        for old, new in zip(held, current, strict=True)
    ):
        for old, new in zip(held, current, strict=True):
            _successors[old] = new


def follow_model(optimizer: Optimizer, device: torch.device, models: Iterable[nn.Module]) -> None:
    """Point the optimizer at the moved parameters, and move its state to the same device."""
    if any(_latest(parameter).device.type != device.type for parameter in parameters_of(optimizer)):
        for model in models:
            _adopt_by_position(optimizer, model)
    for group in optimizer.param_groups:
        # Change the list in place, because some optimizers keep their own reference to it.
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = _latest(old)
            if new is not old and old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)
    if any(
        torch.is_tensor(value) and value.ndim and value.device != parameter.device
        for parameter, state in optimizer.state.items()
        if isinstance(state, dict)
        for value in state.values()
    ):
        # `load_state_dict` applies torch's own rules for which parts of the state belong on the device.
        optimizer.load_state_dict(optimizer.state_dict())
    match_layout(optimizer)


def match_layout(optimizer: Optimizer) -> None:
    """Give the optimizer's state the same strides as its parameters.

    Loaded state keeps the memory layout that it was saved with, but a fused optimizer needs all its tensors
    in one layout: https://github.com/pytorch/pytorch/issues/106951
    """
    for parameter, state in getattr(optimizer, "state", {}).items():
        for name, value in state.items() if isinstance(state, dict) else ():
            is_like = (
                torch.is_tensor(value) and value.layout is torch.strided and value.shape == parameter.shape
            )
            if is_like and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def require_on_device(optimizer: Optimizer, device: torch.device) -> None:
    for parameter in parameters_of(optimizer):
        if parameter.device.type != device.type and parameter.requires_grad and parameter.grad is None:
            raise KitError(
                f"The optimizer holds a parameter of shape {tuple(parameter.shape)} on {parameter.device}, "
                f"but training runs on {device}, so that parameter would never change. Move the model with "
                "`acc.prepare(model, optimizer)` instead of `model.to(...)`, or build the optimizer after "
                "the move."
            )
