"""Keep the changed hyperparameters of optimizers and schedulers when a checkpoint loads."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau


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
            for _ in range(
                0 if isinstance(scheduler, ReduceLROnPlateau) else reached - state.get("last_epoch", 0)
            ):
                scheduler.step()
