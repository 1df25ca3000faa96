"""The learning-rate schedules of `acc.fit`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from kit.pytorch.fitting.job import Job

_NAMES, _UNITS = ("cosine", "one-cycle"), ("step", "epoch")


def with_unit(scheduler: Any) -> tuple[LRScheduler | str | None, str | None]:
    """Split `fit`'s argument into the scheduler or its name, and the unit by which it advances."""
    match scheduler:
        case None:
            return None, None
        case str() if scheduler in _NAMES:
            return scheduler, "step"
        case (LRScheduler() as given, str() as unit) if unit in _UNITS:
            return given, unit
        case LRScheduler():
            raise ValueError(
                f"Say how often the {type(scheduler).__name__} advances: pass "
                '`scheduler=(scheduler, "step")` or `scheduler=(scheduler, "epoch")`.'
            )
    raise ValueError(
        'scheduler must be "cosine", "one-cycle", or a pair of a torch scheduler and "step" or "epoch", not '
        f"{scheduler!r}."
    )


def _check(scheduler: LRScheduler, job: Job, steps: int | None) -> None:
    recipe = job.recipe
    if scheduler.optimizer is not job.optimizer:
        raise ValueError("The scheduler belongs to another optimizer. Create it again for this one.")
    if isinstance(scheduler, ReduceLROnPlateau):
        direction = "maximize" if scheduler.mode == "max" else "minimize"
        if recipe.scheduler_unit != "epoch" or getattr(recipe, direction) is None:
            raise ValueError(
                f'ReduceLROnPlateau(mode={scheduler.mode!r}) needs the unit "epoch", and `{direction}` to '
                "name the value that it watches."
            )
    length = job.epochs if recipe.scheduler_unit == "epoch" else steps
    if isinstance(scheduler, OneCycleLR) and length is not None and scheduler.total_steps != length:
        raise ValueError(
            f"The OneCycleLR lasts {scheduler.total_steps:,} steps, but it would advance {length:,} times. "
            'Correct its length or its unit, or pass `scheduler="one-cycle"`.'
        )


def _named(name: str, optimizer: Optimizer, steps: int | None) -> LRScheduler:
    if steps is None:
        raise ValueError(
            f"The {name} schedule needs the number of steps, but the data has no length. Pass a torch "
            'scheduler of the length that you want, as in `scheduler=(scheduler, "step")`.'
        )
    if name == "cosine":
        return CosineAnnealingLR(optimizer, steps)
    # XLA would compile the step again for every new momentum.
    return OneCycleLR(
        optimizer, [group["lr"] for group in optimizer.param_groups], steps, cycle_momentum=False
    )


@contextmanager
def scheduler_of(job: Job, steps: int | None) -> Iterator[LRScheduler | None]:
    """Yield the job's scheduler. A named one lasts `steps`, and then gives the learning rates back."""
    if not isinstance(job.scheduler, str):
        if job.scheduler is not None:
            _check(job.scheduler, job, steps)
        yield job.scheduler
        return
    before = [dict(group) for group in job.optimizer.param_groups]
    try:
        yield _named(job.scheduler, job.optimizer, steps)
    finally:
        # Otherwise the next `fit` with this optimizer would train at a rate of about 0.
        for group, was in zip(job.optimizer.param_groups, before, strict=True):
            group["lr"] = was["lr"]
            for key in {"initial_lr", "max_lr", "min_lr"} - was.keys():
                group.pop(key, None)
