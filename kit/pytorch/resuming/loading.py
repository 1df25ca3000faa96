"""Load a checkpoint into models, optimizers and schedulers, after checking that it matches them."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from kit.errors import KitError
from kit.pytorch import private
from kit.pytorch.launching import replicas
from kit.pytorch.moving import match_layout

# These options select an implementation for the current device, so they are not taken from a checkpoint.
DEVICE_OPTIONS = ("fused", "foreach", "capturable")


def mismatch(what: str, detail: str) -> KitError:
    return KitError(
        f"The checkpoint was saved from another {what}: {detail}. Build the {what} as it was when the "
        "checkpoint was saved, or use another folder to start a new run."
    )


def require_same_names(what: str, saved: Mapping[str, Any], mine: Mapping[str, Any]) -> None:
    lacking, extra = (
        [name for name in mine if name not in saved],
        [name for name in saved if name not in mine],
    )
    if lacking or extra:
        found = [f"{verb} {names[:3]}" for verb, names in (("lacks", lacking), ("also has", extra)) if names]
        raise mismatch(what, "it " + " and ".join(found))


def require_same_model(saved: Mapping[str, Any], model: Any) -> None:
    # A sharded model's plain `state_dict()` gathers its weights, which needs all processes, but only one
    # process may be running this check. `keep_vars=True` avoids the gathering.
    is_sharded = any(map(replicas.is_sharded, model.parameters()))
    mine = model.state_dict(keep_vars=True) if is_sharded else model.state_dict()
    require_same_names("model", saved, mine)
    for name, tensor in mine.items():
        pair = (saved[name], tensor)
        if all(torch.is_tensor(t) and not torch.nn.parameter.is_lazy(t) for t in pair):
            there, here = (tuple(t.shape) for t in pair)
            if there != here:
                raise mismatch("model", f"its {name} has the shape {there}, but the current model has {here}")


def require_same_optimizer(saved: Mapping[str, Any], saved_type: str, optimizer: Any) -> None:
    if saved_type != type(optimizer).__name__:
        raise mismatch(
            "optimizer", f"its type is {saved_type}, but the program now uses {type(optimizer).__name__}"
        )
    there = [len(group["params"]) for group in saved["param_groups"]]
    here = [len(group["params"]) for group in optimizer.param_groups]
    if there != here:
        raise mismatch(
            "optimizer", f"its parameter groups have the sizes {there}, but the current optimizer has {here}"
        )


def load_optimizer(optimizer: Any, saved: Mapping[str, Any]) -> None:
    groups = [
        {**theirs, **{option: mine[option] for option in DEVICE_OPTIONS if option in mine}}
        for theirs, mine in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    optimizer.load_state_dict({**saved, "param_groups": groups})
    match_layout(optimizer)
    if saved["state"]:
        private.note_step(optimizer)


def non_finite(state: Mapping[str, Any], model: Any) -> str | None:
    """Return the name of the first weight or running statistic that contains NaN or +inf, or None.

    Other buffers are not checked, because a mask may contain such values on purpose.
    """
    trained = {name for name, _ in model.named_parameters()}
    for name, tensor in state.items():
        is_trained = torch.is_tensor(tensor) and (name in trained or ".running_" in f".{name}")
        # `max` returns NaN if any element is NaN, so one comparison finds both.
        if is_trained and tensor.is_floating_point() and tensor.numel() and not tensor.max() < math.inf:
            return str(name)
    return None


def is_optimizer(value: Any) -> bool:
    return hasattr(value, "param_groups") and hasattr(value, "step")


def is_scheduler(value: Any) -> bool:
    return (
        not callable(value)
        and hasattr(value, "step")
        and hasattr(value, "optimizer")
        and not is_optimizer(value)
    )


@contextmanager
def keeping_new(owners: Mapping[str, Any], changed: Container[str]) -> Iterator[None]:
    """Keep the program's new hyperparameters while a checkpoint is loaded inside the block.

    This applies to each optimizer whose own name or whose scheduler's name is in `changed`. After
    the block, its schedulers are reset and then advanced to the step that the checkpoint had reached.
    """
    renewed = [
        each
        for name, each in owners.items()
        if name in changed and (is_optimizer(each) or is_scheduler(each))
    ]
    optimizers = {owner if is_optimizer(owner) else owner.optimizer for owner in renewed}
    groups = {
        each: [{k: v for k, v in group.items() if k != "params"} for group in each.param_groups]
        for each in optimizers
    }
    schedulers = [each for each in owners.values() if is_scheduler(each) and each.optimizer in optimizers]
    fresh = [(each, copy.deepcopy(each.state_dict())) for each in schedulers]
    yield
    for optimizer, settings in groups.items():
        for group, own in zip(optimizer.param_groups, settings, strict=False):
            group.update(own)
    for scheduler, state in fresh:
        reached = getattr(scheduler, "last_epoch", 0)
        scheduler.load_state_dict(state)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            if not isinstance(scheduler, ReduceLROnPlateau):
                for _ in range(state.get("last_epoch", 0), reached):
                    scheduler.step()
