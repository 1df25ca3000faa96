"""The checked arguments of `acc.fit`, and its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kit.checkpoints import Checkpoints
from kit.pytorch.batching.batches import require_count


@dataclass
class History:
    """The result of `acc.fit`. It covers all sessions of a resumed run.

    Attributes:
        history: For each name, a list with one value per completed epoch. The names are "loss" and, with a
            validation set, "val_loss" and each metric's name after "val_".
        epoch: The indices of the completed epochs, counted from 0.
        best_epoch: The index of the epoch whose weights the model holds, or None if neither `maximize` nor
            `minimize` has chosen one.
        out_of_time: Whether the time budget ended training early. Run the same code again to continue.
        seconds: The total training time, including compilation and validation.
    """

    history: dict[str, list[float]]
    epoch: list[int]
    best_epoch: int | None
    out_of_time: bool
    seconds: float = field(compare=False)


@dataclass(eq=False)
class Recipe:
    """How to train and what to measure. It is a part of the run, so a checkpoint compares its fields."""

    loss: Callable[..., Any] | None
    augment: Callable[..., Any] | None
    validation: Any
    metrics: Mapping[str, Callable[..., Any]]
    maximize: str | None
    minimize: str | None
    patience: int | None
    scheduler_unit: str | None
    accumulate: int
    clip_norm: float | None
    ema: float | None

    def __post_init__(self) -> None:
        for name, example in (("loss", "F.cross_entropy"), ("augment", "crop_and_flip")):
            if (function := getattr(self, name)) is not None and not _is_function(function):
                raise TypeError(
                    f"{name} must be a function or a module, such as `{example}`, not {function!r}."
                )
        require_count("accumulate", self.accumulate)
        if self.clip_norm is not None and not (isinstance(self.clip_norm, Real) and self.clip_norm > 0):
            raise ValueError(f"clip_norm must be above 0, or None for no clipping, not {self.clip_norm!r}.")
        if self.ema is not None and not (isinstance(self.ema, float) and 0 < self.ema < 1):
            raise ValueError(f"ema must be a decay between 0 and 1, such as 0.999, not {self.ema!r}.")
        self._check_metrics()
        self._check_monitor()

    def _check_metrics(self) -> None:
        if not isinstance(self.metrics, Mapping) or not all(
            isinstance(name, str) and _is_function(metric) for name, metric in self.metrics.items()
        ):
            raise TypeError(
                "metrics must be a dict from names to functions or torchmetrics objects, such as "
                '`{"accuracy": sklearn.metrics.accuracy_score}`.'
            )
        if self.metrics and self.validation is None:
            raise ValueError("Metrics are computed on the validation set. Pass one as `validation`.")
        if "loss" in self.metrics:
            raise ValueError('"val_loss" is the name of the validation loss. Give the metric another name.')

    def _check_monitor(self) -> None:
        if self.maximize is not None and self.minimize is not None:
            raise ValueError("Pass either `maximize` or `minimize`, not both.")
        if self.monitor is not None and self.monitor not in self.names:
            more = " Pass `validation` to get the others." if self.validation is None else ""
            raise ValueError(
                f"There is no value called {self.monitor!r} to choose the best epoch by. The names are "
                f"{', '.join(map(repr, self.names))}.{more}"
            )
        if self.patience is not None:
            require_count("patience", self.patience)
            if self.monitor is None:
                raise ValueError('`patience` needs a value to watch. Pass one, as in `minimize="val_loss"`.')

    @property
    def names(self) -> list[str]:
        validated = [] if self.validation is None else ["loss", *self.metrics]
        return ["loss", *(f"val_{name}" for name in validated)]

    @property
    def monitor(self) -> str | None:
        return self.minimize if self.maximize is None else self.maximize

    def best_epoch(self, log: list[dict[str, float]]) -> int | None:
        """Return the first epoch with the best value. NaN is never the best."""
        values = {epoch: row.get(self.monitor or "", math.nan) for epoch, row in enumerate(log)}
        scored = (epoch for epoch, value in values.items() if not math.isnan(value))
        return (max if self.maximize else min)(scored, key=values.__getitem__, default=None)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Do nothing, because training changes none of the fields."""


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


@dataclass
class Job:
    """Everything that a process needs to train. It is pickled for the workers of `launch`."""

    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler | str | None
    data: Any
    batching: dict[str, Any]  # The arguments of `acc.batches`.
    epochs: int
    recipe: Recipe
    checkpoints: Checkpoints | None
    shard_weights: bool
    title: str
    verbose: bool

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The modules that are trained. A loss may have weights of its own, as ArcFace does."""
        loss = self.recipe.loss
        has_weights = isinstance(loss, nn.Module) and any(each.requires_grad for each in loss.parameters())
        return {"model": self.model} | ({"loss": loss} if has_weights and isinstance(loss, nn.Module) else {})
