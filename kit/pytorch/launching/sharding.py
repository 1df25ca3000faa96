"""Shard a model's weights, gradients and optimizer state across processes, using torch's FSDP2.

State dicts still contain complete tensors on the CPU, so code that saves or loads them does not have to know
about sharding.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from kit.pytorch import moving, private
from kit.pytorch.launching.group import current_group

_hooked: WeakSet[torch.optim.Optimizer] = WeakSet()


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost layers in the model's ModuleLists and Sequentials. FSDP gathers one at a time."""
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
    # A tied weight must be gathered by a module that contains all its uses, so leave it to the whole model.
    untied = [
        block
        for block in _blocks(model)
        if (own := [uses[id(each)] for each in block.parameters()]) and max(own) == 1
    ]
    for unit in (*untied, model):
        moving.move_model(unit, device)
        unsplit = [each for each in unit.parameters() if not isinstance(each, DTensor)]
        group.copy_from_main(unsplit)
        # FSDP cannot shard a scalar parameter, so each process keeps a copy, and `Replicas` averages the
        # gradients. See `_verify_managed_param` in
        # https://github.com/pytorch/pytorch/blob/v2.9.0/torch/distributed/fsdp/_fully_shard/_fsdp_init.py
        scalars = {each for each in unsplit if not each.ndim}
        sharded = fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
        # Make FSDP divide by itself. Asked for an average, Gloo in torch 2.8 silently returns the sum.
        sharded.set_force_sum_reduction_for_comms(True)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        moving.replace(before[name], parameter)
    model.register_forward_pre_hook(lambda *_: group.announce("for the sharded weights"), prepend=True)
    for module in model.modules():
        if private.own_tensors(module):
            module.register_load_state_dict_pre_hook(_split_loaded)
    model.register_state_dict_post_hook(_join_weights)


def whole(value: Any) -> Any:
    """Gather a sharded tensor onto the CPU, and return other values unchanged. All processes must call it."""
    if not isinstance(value, DTensor):
        return value
    current_group().announce("to gather a sharded tensor, as `state_dict()` does")
    return value.full_tensor().detach().cpu()


def split_like(parameter: Any, value: Any) -> Any:
    if isinstance(parameter, DTensor) and type(value) is torch.Tensor and value.shape == parameter.shape:
        # Every process has loaded the same tensor, so each takes its own shard without communication.
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value


def clip_grad_norm(parameters: list[torch.Tensor], clip_norm: float, device: torch.device) -> None:
    # torch cannot compute one norm over both sharded and ordinary gradients ("got mixed torch.Tensor and
    # DTensor"), so compute a norm for each kind and combine the two.
    # https://github.com/pytorch/pytorch/blob/v2.9.0/torch/distributed/tensor/_dispatch.py
    kinds = [[each for each in parameters if isinstance(each, DTensor) == kind] for kind in (True, False)]
    norms = [nn.utils.get_total_norm([p.grad for p in kind if p.grad is not None]) for kind in kinds]
    total = torch.stack([(n.full_tensor() if isinstance(n, DTensor) else n).to(device) for n in norms]).norm()
    for kind in kinds:
        nn.utils.clip_grads_with_norm_(kind, clip_norm, total)


def _join_weights(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    joined: dict[int, Any] = {}
    for name, parameter in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        # With `keep_vars=True` the caller wants the parameters themselves.
        if isinstance(state.get(name), DTensor) and state[name] is not parameter:
            if id(parameter) not in joined:
                joined[id(parameter)] = whole(state[name])
            state[name] = joined[id(parameter)]


def _split_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in private.own_tensors(module).items():
        if prefix + name in state:
            state[prefix + name] = split_like(parameter, state[prefix + name])


def shard_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if optimizer not in _hooked:
        _hooked.add(optimizer)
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
