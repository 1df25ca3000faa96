"""Save and restore what training changes, but no `state_dict()` holds.

That is which weights are frozen, the layers' plain attributes such as a dropout rate, the weights in each of
an optimizer's groups, and weights that belong to no model.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from kit.checkpoints.identity.variables import is_about_the_machine
from kit.pytorch.moving import parameters_of
from kit.pytorch.resuming.loading import is_optimizer


def names_of(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parts and their layers and weights by name, such as "model.head.bias"."""
    found: dict[str, Any] = {}
    for name, part in parts.items():
        if isinstance(part, nn.Module):
            found |= dict(part.named_modules(prefix=name)) | dict(part.named_parameters(prefix=name))
    return found | dict(parts)


def _flags(named: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Yield a key for each flag or number, with its owner and its attribute."""
    for name, owner in named.items():
        if isinstance(owner, nn.Parameter):
            yield name, owner, "requires_grad"
        for key, value in vars(owner).items() if isinstance(owner, nn.Module) else ():
            is_hidden = key.startswith("_") or is_about_the_machine(key, value)
            if type(value) in (bool, int, float) and not is_hidden:
                yield f"{name}.{key}", owner, key


def _loose(named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    owned = set(map(id, named.values()))
    optimizers = {name: part for name, part in named.items() if is_optimizer(part)}
    return {
        f"{name}.{number}": weight
        for name, optimizer in optimizers.items()
        for number, weight in enumerate(parameters_of(optimizer))
        if id(weight) not in owned
    }


def _groups(optimizer: Any, named: Mapping[str, Any]) -> list[list[str | None]]:
    names = {id(each): name for name, each in named.items()}
    return [[names.get(id(weight)) for weight in group["params"]] for group in optimizer.param_groups]


def capture(named: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "flags": {key: getattr(owner, attribute) for key, owner, attribute in _flags(named)},
        "groups": {name: _groups(part, named) for name, part in named.items() if is_optimizer(part)},
        "weights": _loose(named),
    }


def regroup(
    optimizer: Any, saved: list[list[str | None]], named: Mapping[str, Any], may_shrink: bool
) -> None:
    """Add the weights that joined the optimizer during training. Other differences are refused later."""
    mine = _groups(optimizer, named)
    if may_shrink and mine[: len(saved)] == saved:
        del optimizer.param_groups[len(saved) :]
        kept = set(map(id, parameters_of(optimizer)))
        for weight in [weight for weight in optimizer.state if id(weight) not in kept]:
            del optimizer.state[weight]
    pairs = list(zip(saved, [*mine, *[[]] * len(saved)], strict=False))
    added = [theirs[len(own) :] for theirs, own in pairs]
    if all(theirs[: len(own)] == own for theirs, own in pairs) and all(
        n in named for each in added for n in each
    ):
        for number, names in enumerate(added):
            weights = [named[str(name)] for name in names]
            if number < len(mine):
                optimizer.param_groups[number]["params"].extend(weights)
            else:
                optimizer.add_param_group({"params": weights})


def restore(saved: Mapping[str, Any], named: Mapping[str, Any], edited: Container[str]) -> None:
    for key, owner, attribute in list(_flags(named)):
        if key in saved["flags"] and key not in edited and getattr(owner, attribute) != saved["flags"][key]:
            setattr(owner, attribute, saved["flags"][key])
    with torch.no_grad():
        for name, weight in _loose(named).items():
            if name in saved["weights"]:
                weight.copy_(saved["weights"][name])
