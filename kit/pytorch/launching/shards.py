"""Spread a model's weights, gradients and optimizer state over the processes, with torch's FSDP2.

State dicts stay whole and on the CPU, so that whatever saves or loads them needs to know nothing of this.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from kit.pytorch.backends import moving
from kit.pytorch.launching.group import current_group


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost items of a model's lists. A forward pass holds one of them whole at a time."""
    for child in module.children():
        is_item = isinstance(module, nn.ModuleList | nn.Sequential)
        if is_item and not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            yield child
        else:
            yield from _blocks(child)


def shard_model(model: nn.Module, device: torch.device) -> None:
    group = current_group()
    mesh = init_device_mesh(device.type, (group.size,))
    before = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, before.values()))
    # A tied weight has to be gathered by a module that contains all its uses.
    untied = [
        block
        for block in _blocks(model)
        if (own := [uses[id(each)] for each in block.parameters()]) and max(own) == 1
    ]
    for unit in (*untied, model):
        moving.move_model(unit, device)
        unsplit = [each for each in unit.parameters() if not isinstance(each, DTensor)]
        group.copy_from_main(unsplit)
        # FSDP has no shard of a scalar, so each process keeps those and `Replicas` averages them.
        scalars = {each for each in unsplit if not each.ndim}
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        moving.replace(before[name], parameter)
    model.register_forward_pre_hook(lambda *_: group.announce("for the sharded weights"), prepend=True)
    for module in model.modules():
        if module._parameters:
            module.register_load_state_dict_pre_hook(_split_loaded)
    model.register_state_dict_post_hook(_join_weights)


def whole(value: Any) -> Any:
    """On the CPU, if it was split. Every process must call it."""
    if not isinstance(value, DTensor):
        return value
    current_group().announce("for a whole copy of a sharded tensor, as `state_dict()` makes")
    return value.full_tensor().detach().cpu()


def split_like(parameter: Any, value: Any) -> Any:
    if isinstance(parameter, DTensor) and type(value) is torch.Tensor and value.shape == parameter.shape:
        # Every process has loaded the same, so each only cuts out its own part.
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value


def _join_weights(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    joined: dict[int, Any] = {}
    for name, parameter in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        # With `keep_vars=True` the caller wants the parameters themselves.
        if isinstance(state.get(name), DTensor) and state[name] is not parameter:
            if id(parameter) not in joined:
                joined[id(parameter)] = whole(state[name])
            state[name] = joined[id(parameter)]


def _split_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module._parameters.items():
        if prefix + name in state:
            state[prefix + name] = split_like(parameter, state[prefix + name])


def shard_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if _join_state not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(_join_state)
        optimizer.register_load_state_dict_pre_hook(_split_state)
    for parameter, state in optimizer.state.items():
        state.update({name: split_like(parameter, value) for name, value in state.items()})


def _join_state(optimizer: Any, saved: dict[str, Any]) -> None:
    saved["state"] = {
        index: {name: whole(value) for name, value in state.items()}
        for index, state in sorted(saved["state"].items())
    }


def _split_state(optimizer: Any, saved: dict[str, Any]) -> None:
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    parameters = dict(zip(indices, moving.parameters_of(optimizer), strict=False))
    saved["state"] = {
        index: {name: split_like(parameters.get(index), value) for name, value in state.items()}
        for index, state in saved["state"].items()
    }
