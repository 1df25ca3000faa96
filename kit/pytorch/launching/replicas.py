"""Keep the copies of a model identical across processes, using DistributedDataParallel (DDP).

DDP wraps the loss instead of the model. The user's model therefore keeps its attributes and the keys of its
state dict, and gradients are averaged even if the loss came from `model.encode(x)` or from a submodule.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from kit.errors import KitError
from kit.pytorch import private
from kit.pytorch.launching.group import Group
from kit.pytorch.losses import nodes_of


def is_sharded(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is a DTensor, whose gradient FSDP averages instead of DDP.

    This checks an attribute, because importing the class would add a second to every launch.
    """
    return hasattr(tensor, "placements")


def _copied(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if not is_sharded(parameter)]


def _finite(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each if each is None else each.nan_to_num(0, 0, 0) for each in gradients)


class _Gate(nn.Module):
    """The module that DDP wraps. It holds the model's parameters and returns the loss unchanged."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.watched = nn.ParameterList(parameters)
        self._buckets: dict[int, torch.UntypedStorage] = {}
        self._own_users = 0

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss

    @contextmanager
    def filling_buckets(self) -> Iterator[None]:
        """Surround a backward pass, after which the gradients are views of DDP's buckets."""
        parameters = list(self.watched)
        before = [parameter.grad for parameter in parameters]
        yield
        known = len(self._buckets)
        for parameter, old in zip(parameters, before, strict=True):
            if parameter.grad is not None and parameter.grad is not old:
                parameter.grad = parameter.grad.detach()  # Unlike DDP's own view, it counts as a user.
                storage = parameter.grad.untyped_storage()
                self._buckets[id(storage)] = storage
        if len(self._buckets) > known:
            self._own_users = self._users()

    def _users(self) -> int:
        gradients = [each.grad for each in self.watched if each.grad is not None]
        current = sum(id(each.untyped_storage()) in self._buckets for each in gradients)
        return sum(map(private.users_of, self._buckets.values())) - current

    def is_lent(self) -> bool:
        """Whether the program has kept a gradient, which another pass through this gate would overwrite."""
        return self._users() > self._own_users


class Replicas:
    def __init__(self, group: Group) -> None:
        self._group = group
        private.avoid_reentrant_checkpoints()
        self._gates: WeakKeyDictionary[nn.Module, DistributedDataParallel | None] = WeakKeyDictionary()
        self._buffers: list[tuple[ref[nn.Module], list[torch.Tensor]]] = []

    def add(self, model: nn.Module) -> None:
        self._group.copy_from_main([*_copied(model), *model.buffers()])
        # Each process garbage-collects a discarded model at a different time. The list of buffers must be the
        # same everywhere, so all processes drop a model as soon as any of them has lost it.
        alive = self._group.gather_objects([owner() is not None for owner, _ in self._buffers])
        self._buffers = [entry for entry, *votes in zip(self._buffers, *alive, strict=True) if all(votes)]
        if model not in self._gates:
            self._gates[model] = None
            self._buffers.append((ref(model), list(model.buffers())))

    def backward(self, loss: torch.Tensor, share: float, **options: Any) -> None:
        """Run the backward pass, and sum the gradients of all processes, each weighted by its `share`."""
        # Keep the models alive until the pass ends. If one were garbage-collected, its gate would go too.
        _models = list(self._gates)
        with ExitStack() as hooks:
            # A mean over no examples is NaN, and so is its gradient, even when multiplied by 0. This
            # process may still receive gradients from the others, through BatchNorm or `gather`.
            for node in () if share else nodes_of(loss):
                hooks.enter_context(node.register_prehook(_finite))
            self._watch(loss * (share * self._group.size), hooks).backward(**options)

    def _watch(self, loss: torch.Tensor, stack: ExitStack) -> torch.Tensor:
        """Pass the loss through each model's gate, so that its backward pass averages over all processes."""
        seen: set[int] = set()
        for model, gate in list(self._gates.items()):
            trained = [p for p in _copied(model) if p.requires_grad and id(p) not in seen]
            seen.update(map(id, trained))
            # DDP tracks a fixed set of parameters, so freezing or unfreezing a layer needs a new gate.
            is_stale = gate is None or list(map(id, gate.module.watched)) != list(map(id, trained))
            if is_stale or (gate is not None and gate.module.is_lent()):
                gate = self._gates[model] = _guard(trained) if trained else None
            if gate is not None:
                stack.enter_context(gate.module.filling_buckets())
                loss = gate(loss)
        return loss

    def require_watched(self, parameters: list[torch.Tensor]) -> None:
        watched = {id(parameter) for model in self._gates for parameter in model.parameters()}
        if any(parameter.requires_grad and id(parameter) not in watched for parameter in parameters):
            raise KitError(
                "The optimizer holds parameters that belong to no prepared model, so each process would "
                "train its own copy of them. Pass every module that has parameters to `acc.prepare`."
            )

    def align_buffers(self) -> None:
        """Copy the main process's buffers, such as BatchNorm statistics, to the others, as DDP does."""
        for owner, buffers in self._buffers:
            if (model := owner()) is not None:
                buffers[:] = model.buffers()
        self._group.copy_from_main([buffer for _, buffers in self._buffers for buffer in buffers])


def _guard(parameters: list[nn.Parameter]) -> DistributedDataParallel:
    # `add` has already copied the initial weights. Copying them again would invalidate the autograd graph of
    # the current loss.
    return DistributedDataParallel(
        _Gate(parameters), find_unused_parameters=True, gradient_as_bucket_view=True, init_sync=False
    )


def spend_warning(device: str) -> None:
    """Provoke the warning that DDP prints, once in a process, when it finds no unused parameter.

    Giving it such a parameter would silence it too, but would make every backward pass wait for the GPU. See
    `finalize_bucket_dense` in https://github.com/pytorch/pytorch/blob/v2.9.0/torch/csrc/distributed/c10d/reducer.cpp
    """
    weight = nn.Parameter(torch.zeros(1, device=device))
    _guard([weight])(weight.sum())
