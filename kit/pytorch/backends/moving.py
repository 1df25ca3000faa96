"""Move a model without untying its weights or leaving its optimizer behind.

A move to or from XLA makes a new object for every use of every parameter, so shared weights come apart and
an optimizer built earlier keeps updating the old ones.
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

_successors = WeakIdKeyDictionary()
# What each module held after its last move, to recognise it after the user's own `model.cpu()`.
_last_held = WeakIdKeyDictionary()


def _latest(tensor: torch.Tensor) -> Any:
    while tensor in _successors:
        tensor = _successors[tensor]
    return tensor


def replace(old: torch.Tensor, new: torch.Tensor) -> None:
    """Let optimizers find `new` where they hold `old`."""
    if (old := _latest(old)) is not new:
        _successors[old] = new


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    slots = [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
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
    """Recognise an optimizer whose model the user moved: the same values in the same order."""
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
    """Point the optimizer at the moved parameters, and bring its state along."""
    if any(_latest(parameter).device.type != device.type for parameter in parameters_of(optimizer)):
        for model in models:
            _adopt_by_position(optimizer, model)
    for group in optimizer.param_groups:
        # In place, because some optimizers keep a reference to the list.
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
        # Loading applies torch's own rules for which state lives on the device.
        optimizer.load_state_dict(optimizer.state_dict())
    match_layout(optimizer)


def match_layout(optimizer: Optimizer) -> None:
    """A fused step reads state and weights as flat memory, and loaded state keeps its saved layout."""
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
                f"which training on {device} would never change. Let `acc.prepare(model, optimizer)` move "
                "the model instead of `model.to(...)`, or build the optimizer after the move."
            )
