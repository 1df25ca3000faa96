"""Check that a checkpoint matches the models and optimizers before anything is loaded into them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from kit.errors import KitError
from kit.pytorch import private
from kit.pytorch.backends.moving import match_layout
from kit.pytorch.launching import replicas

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
