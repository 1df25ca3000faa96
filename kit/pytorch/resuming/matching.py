"""Check that saved models and optimizers are these ones, before anything is loaded into them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from kit.checkpoints.store import OtherRun
from kit.pytorch.backends.moving import match_layout
from kit.pytorch.launching import replicas

# How an optimizer computes depends on the device at hand, not on the one that saved it.
DEVICE_OPTIONS = ("fused", "foreach", "capturable")


def mismatch(what: str, detail: str) -> OtherRun:
    return OtherRun(
        f"The snapshot is of another {what}: {detail}. Build the {what} as it was when the snapshot was "
        "made, or train into another folder."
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
    # A sharded model would gather its values, for which the other processes are not waiting.
    is_sharded = any(map(replicas.is_sharded, model.parameters()))
    mine = model.state_dict(keep_vars=True) if is_sharded else model.state_dict()
    require_same_names("model", saved, mine)
    for name, tensor in mine.items():
        pair = (saved[name], tensor)
        if all(torch.is_tensor(t) and not torch.nn.parameter.is_lazy(t) for t in pair):
            there, here = (tuple(t.shape) for t in pair)
            if there != here:
                raise mismatch("model", f"its {name} has the shape {there}, and this one's {here}")


def require_same_optimizer(saved: Mapping[str, Any], saved_type: str, optimizer: Any) -> None:
    if saved_type != type(optimizer).__name__:
        raise mismatch("optimizer", f"it has {saved_type}, and this is {type(optimizer).__name__}")
    there = [len(group["params"]) for group in saved["param_groups"]]
    here = [len(group["params"]) for group in optimizer.param_groups]
    if there != here:
        raise mismatch("optimizer", f"its groups hold {there} parameters, and this one's {here}")


def load_optimizer(optimizer: Any, saved: Mapping[str, Any]) -> None:
    groups = [
        {**theirs, **{option: mine[option] for option in DEVICE_OPTIONS if option in mine}}
        for theirs, mine in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    optimizer.load_state_dict({**saved, "param_groups": groups})
    match_layout(optimizer)
    # Or a scheduler that steps first would warn that the optimizer has never stepped.
    optimizer._opt_called = getattr(optimizer, "_opt_called", False) or bool(saved["state"])


def non_finite(state: Mapping[str, Any], model: Any) -> str | None:
    """The first of a model's weights or statistics that training has spoilt. A mask may hold -inf or NaN."""
    trained = {name for name, _ in model.named_parameters()}
    for name, tensor in state.items():
        is_trained = torch.is_tensor(tensor) and (name in trained or ".running_" in f".{name}")
        # NaN is also the greatest value.
        if is_trained and tensor.is_floating_point() and tensor.numel() and not tensor.max() < math.inf:
            return str(name)
    return None
