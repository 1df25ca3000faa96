"""Describe PyTorch's objects, and the data of a plain loop, for `kit.checkpoints.identity`."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Sampler

from kit.checkpoints.identity import Data, Described, Identity, Tree, attributes_of, objects, source
from kit.checkpoints.identity.comparing import ROWS
from kit.checkpoints.identity.describing import to_numpy
from kit.checkpoints.identity.variables import is_about_the_machine, values_read
from kit.pytorch import private
from kit.pytorch.batching.batches import Batches
from kit.pytorch.batching.order import loader_options
from kit.pytorch.batching.sources import Source
from kit.pytorch.pretrained.tokens import _Bucketed
from kit.pytorch.resuming.loading import DEVICE_OPTIONS

DATA, BATCH_SIZE, BATCHING = "the data", "the batch size", "the batching"
# This changes also when only a variable is renamed, so it counts only if no epoch is left to show the data.
LOOP = "the loop"
# These choose the folder of a named run. Otherwise the data itself is compared, if an epoch is left.
VARIABLE = "the variable "
_SCHEDULER_STATE = (
    "optimizer",
    "base_lrs",
    "last_epoch",
    "best",
    "num_bad_epochs",
    "cooldown_counter",
    "T_cur",
    "T_i",
)


def of_source(source: Source, suffix: str = "") -> dict[str, Any]:
    things = {DATA: Data(source.described), BATCH_SIZE: source.batch_size, BATCHING: source.options()}
    return {name + suffix: thing for name, thing in things.items()}


def chosen_seed(seed: int) -> Any:
    """An unseeded generator starts from a large random number, which says nothing about a run."""
    return seed if seed < 2**32 else "not set"


@to_numpy.register
def _(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense().resolve_conj()
    is_foreign = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_foreign else tensor).numpy()


@attributes_of.register
def _(module: nn.Module) -> dict[str, Any]:
    if (original := private.uncompiled(module)) is not module:
        return attributes_of(original) or {}
    tensors, children = private.own_tensors(module), private.children(module)
    # Weight and spectral normalisation keep the computed weight as a plain attribute.
    computed = {"training", *(name.removesuffix("_orig").removesuffix("_g") for name in tensors)}
    found = {name: each for name, each in objects.public_attributes(module).items() if name not in computed}
    for name, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor):
            found[name] = (
                f"a {'trained' if tensor.requires_grad else 'frozen'} weight of shape {tuple(tensor.shape)}"
            )
        elif name in ("weight", "pos_weight") and type(module).__name__.endswith("Loss"):
            found[name] = tensor
    if type(module).__module__.startswith("torchvision.models") and {"fc", "classifier", "head", "heads"} & {
        *children
    }:
        found["weights"] = objects.Unknown("torchvision does not keep their name")
    hooks = [hook for hook in private.forward_hooks(module) if objects.is_users_code(hook)]
    weights = [name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)]
    return found | children | {"parts": ", ".join([*sorted(weights), *children]), "hooks": hooks or None}


@attributes_of.register
def _(optimizer: Optimizer) -> dict[str, Any]:
    groups = optimizer.param_groups
    found = {
        f"{key} in group {number}" if len(groups) > 1 else key: value
        for number, group in enumerate(groups)
        # Prefer `initial_lr`, because a warm-up scheduler may already have lowered `lr`.
        for key, value in {**group, "lr": group.get("initial_lr", group.get("lr"))}.items()
        if key not in ("param_names", "initial_lr", *DEVICE_OPTIONS)
    }
    return {"number of groups": len(groups), **found}


@attributes_of.register
def _(scheduler: LRScheduler) -> dict[str, Any]:
    own = objects.own_attributes(scheduler)
    inner = {
        name[1:]: own[name] for name in ("_schedulers", "_milestones", "_schedule_phases") if name in own
    }
    settings = objects.public_attributes(scheduler) | inner
    return {name: each for name, each in settings.items() if name not in _SCHEDULER_STATE}


@attributes_of.register(DataLoader)
def _(loader: DataLoader[Any]) -> dict[str, Any]:
    return {"dataset": loader.dataset, "batch_size": loader.batch_size, **loader_options(loader)}


@attributes_of.register
def _(batches: Batches) -> dict[str, Any]:
    source = batches._source
    return {"dataset": source.described, "batch_size": source.batch_size, **source.options()}


@attributes_of.register(Sampler)
def _(sampler: Sampler[Any]) -> dict[str, Any]:
    skipped = ("data_source", "dataset", "epoch")
    return {name: each for name, each in objects.public_attributes(sampler).items() if name not in skipped}


@attributes_of.register
def _(generator: torch.Generator) -> dict[str, Any]:
    return {"seed": chosen_seed(generator.initial_seed())}


attributes_of.register(_Bucketed, objects.own_attributes)


def describe_loop(frame: FrameType, identity: Identity, run: Any, has_batches: bool) -> dict[str, Any]:
    """Find the data of a loop over `run.epochs` without entering it.

    `run.batches` is usually called inside that loop, which a finished run never enters. The loop's source
    says which variables it would pass. `has_batches` says that `run.batches` was called before the loop.
    """
    nodes = source.nodes_around(frame.f_code, frame.f_code.co_filename)
    loops = [
        node
        for node in nodes
        if isinstance(node, ast.For) and node.lineno <= frame.f_lineno <= (node.iter.end_lineno or 0)
    ]
    if not loops:
        return {}
    variables, whole = {**frame.f_globals, **frame.f_locals}, source.read_code(loops[-1])
    things, texts, is_complete = {}, [], has_batches
    for node in ast.walk(loops[-1]):
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), "batches"), args, keywords) if (
                variables.get(owner) is run
            ):
                arguments = source.read_code(*args, *(keyword.value for keyword in keywords))
                texts.append(", ".join(map(ast.unparse, args)))
                is_complete = not any(map(whole.changes, arguments.reads))
                for chain, value in values_read(arguments.reads, variables).items():
                    name = "".join(chain)
                    if not (whole.changes(chain) or chain[0] == owner or is_about_the_machine(name, value)):
                        things[VARIABLE + name] = Data(value)
    found = {".arguments for run.batches": "; ".join(texts)} if texts else {}
    if not is_complete:
        found |= _data_in(identity.describer(LOOP).used_by(whole, variables, False))
    return things | {LOOP: Described(found)} if found else things


def _data_in(used: dict[str, Tree]) -> dict[str, Tree]:
    """Keep the variables that hold data, also inside the functions and objects that the loop uses."""
    found = {}
    for name, tree in used.items():
        if name[0] in " ." and isinstance(tree, dict):
            if tree.get(ROWS) or ".dataset" in tree:
                found[name] = tree
            elif inner := _data_in(tree):
                found[name] = inner
    return found
