"""Small extensions that add to the observation or watch the weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kit.pytorch.backends.moving import parameters_of
from kit.pytorch.nested import to_cpu
from kit.trainer.training._interval import IntervalMeans
from kit.trainer.training.extension import (
    EACH_EPOCH,
    PRIORITY_EDITOR,
    PRIORITY_WRITER,
    Extension,
    make_extension,
)
from kit.trainer.training.trigger import TriggerLike

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop


def observe_value(observation_key: str, target_func: Callable[[Loop], Any]) -> Callable[[Loop], None]:
    """An extension that reports `target_func(trainer)`, each epoch by default."""

    @make_extension(trigger=EACH_EPOCH, default_name="observe_value", priority=PRIORITY_WRITER)
    def observe(trainer: Loop) -> None:
        trainer.observation[observation_key] = target_func(trainer)

    return observe


def observe_lr(optimizer_name: str = "main", observation_key: str = "lr") -> Callable[[Loop], None]:
    """An extension that reports the first parameter group's learning rate, each epoch by default."""
    return observe_value(
        observation_key, lambda trainer: trainer.updater.get_optimizer(optimizer_name).param_groups[0]["lr"]
    )


class MicroAverage(Extension):
    """Reports one key's sum over an interval divided by another's, such as right answers by answers."""

    priority = PRIORITY_EDITOR

    def __init__(
        self, numerator_key: str, denominator_key: str, result_key: str, trigger: TriggerLike = EACH_EPOCH
    ) -> None:
        self._keys, self._result_key = (numerator_key, denominator_key), result_key
        self._means = IntervalMeans(self._keys, trigger)

    def __call__(self, trainer: Loop) -> None:
        # Only whole pairs count, so that the ratio of the means is the ratio of the sums.
        has_pair = all(key in trainer.observation for key in self._keys)
        if (self._means.add if has_pair else self._means.trigger)(trainer) and (means := self._means.take()):
            numerator, denominator = (means[key] for key in self._keys)
            trainer.observation[self._result_key] = numerator / denominator if denominator else math.nan

    def state_dict(self) -> dict[str, Any]:
        return self._means.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means.load_state_dict(state)


class FailOnNonNumber(Extension):
    """Raises RuntimeError once a parameter holds NaN or infinity. Each check waits for the device."""

    def __call__(self, trainer: Loop) -> None:
        updater = trainer.updater
        names: dict[torch.Tensor, str] = {
            parameter: f"{owner}/{name}"
            for owner, model in updater.get_all_models().items()
            if isinstance(model, torch.nn.Module)
            for name, parameter in model.named_parameters()
        }
        for owner, optimizer in updater.get_all_optimizers().items():
            for parameter in parameters_of(optimizer):
                names.setdefault(parameter, f"a parameter of the optimizer {owner!r}")
        checks = [
            (name, p.isfinite().all()) for p, name in names.items() if not torch.nn.parameter.is_lazy(p)
        ]
        for name, is_finite in to_cpu(checks):
            if not is_finite:
                raise RuntimeError(
                    f"Training diverged: {name} holds NaN or infinity after iteration {updater.iteration}. "
                    "Lower the learning rate or set clip_norm, and check the data for NaN."
                )
