"""Keep every process's copy of a model the same, with DistributedDataParallel.

DDP is put around the loss instead of the model. The user's model then keeps its attributes and its state
dict's keys, and gradients are averaged even when the loss came from `model.encode(x)` or a submodule.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from kit.errors import KitError
from kit.pytorch.backends.recomputing import avoid_reentrant_form
from kit.pytorch.launching.group import Group
from kit.pytorch.losses import nodes_of


def is_sharded(tensor: torch.Tensor) -> bool:
    """FSDP then averages its gradient. Importing its class would cost every launch a second."""
    return hasattr(tensor, "placements")


def _copied(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if not is_sharded(parameter)]


class _Gate(nn.Module):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.watched = nn.ParameterList(parameters)
        # Without one, DDP warns that it searched for unused parameters in vain.
        self.unused = nn.Parameter(parameters[0].new_zeros(1))

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss


class Replicas:
    def __init__(self, group: Group) -> None:
        self._group = group
        avoid_reentrant_form()
        self._gates: WeakKeyDictionary[nn.Module, DistributedDataParallel | None] = WeakKeyDictionary()
        self._buffers: list[tuple[ref[nn.Module], list[torch.Tensor]]] = []

    def add(self, model: nn.Module) -> None:
        self._group.copy_from_main([*_copied(model), *model.buffers()])
        # Each process collects a discarded model at its own time, so its buffers go only by agreement.
        alive = self._group.gather_objects([owner() is not None for owner, _ in self._buffers])
        self._buffers = [entry for entry, *votes in zip(self._buffers, *alive, strict=True) if all(votes)]
        if model not in self._gates:
            self._gates[model] = None
            self._buffers.append((ref(model), list(model.buffers())))

    def backward(self, loss: torch.Tensor, share: float, **options: Any) -> None:
        """Add to every process's gradients the sum over all processes of `share` times their own."""
        # Held to the end: a discarded model that was collected midway would take its gate with it.
        models = list(self._gates)
        if any(parameter.requires_grad for model in models for parameter in model.parameters()):
            self._group.announce("for the gradients")
        with ExitStack() as hooks:
            if not share:
                # A mean over nothing is NaN, and so is its gradient, even times zero.
                for leaf in (node.variable for node in nodes_of(loss) if hasattr(node, "variable")):
                    hooks.enter_context(leaf.register_hook(torch.zeros_like))
            self._watch(loss * (share * self._group.size)).backward(**options)

    def _watch(self, loss: torch.Tensor) -> torch.Tensor:
        """The same loss, whose backward pass now averages the gradients over all processes."""
        seen: set[int] = set()
        for model, gate in list(self._gates.items()):
            trained = [p for p in _copied(model) if p.requires_grad and id(p) not in seen]
            seen.update(map(id, trained))
            # DDP watches a fixed set, so freezing or unfreezing a layer needs a new one.
            if gate is None or list(map(id, gate.module.watched)) != list(map(id, trained)):
                gate = self._gates[model] = _guard(trained) if trained else None
            if gate is not None:
                loss = gate(loss)
        return loss

    def require_watched(self, parameters: list[torch.Tensor]) -> None:
        watched = {id(parameter) for model in self._gates for parameter in model.parameters()}
        if any(parameter.requires_grad and id(parameter) not in watched for parameter in parameters):
            raise KitError(
                "The optimizer holds parameters of no prepared model, so each process would train its own "
                "copy. Pass every module that has parameters to `acc.prepare`."
            )

    def align_buffers(self) -> None:
        """Each process's BatchNorm sees other rows; as in DDP, the main one's statistics count."""
        for owner, buffers in self._buffers:
            if (model := owner()) is not None:
                buffers[:] = model.buffers()
        self._group.copy_from_main([buffer for _, buffers in self._buffers for buffer in buffers])


def _guard(parameters: list[nn.Parameter]) -> DistributedDataParallel:
    # Starting values were copied in `add`; copying again would invalidate the graph of the pending loss.
    return DistributedDataParallel(_Gate(parameters), find_unused_parameters=True, init_sync=False)
