"""Small extensions that report a value or check the weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kit.pytorch.moving import parameters_of
from kit.pytorch.nested import to_cpu
from kit.trainer.training.extension import PRIORITY_EDITOR, PRIORITY_WRITER, Extension, make_extension
from kit.trainer.training.trigger import EACH_EPOCH, IntervalMeans, TriggerLike

if TYPE_CHECKING:
    from kit.trainer.training.trainer import Trainer


def observe_value(observation_key: str, target_func: Callable[[Trainer], Any]) -> Callable[[Trainer], None]:
    """Create an extension that reports a value computed from the trainer, by default after each epoch.

    Args:
        observation_key: The key under which the value is reported.
        target_func: A function that takes the trainer and returns the value.

    Returns:
        The extension.
    """

    @make_extension(trigger=EACH_EPOCH, default_name="observe_value", priority=PRIORITY_WRITER)
    def observe(trainer: Trainer) -> None:
        trainer.observation[observation_key] = target_func(trainer)

    return observe


def observe_lr(optimizer_name: str = "main", observation_key: str = "lr") -> Callable[[Trainer], None]:
    """Create an extension that reports the learning rate, by default after each epoch.

    Args:
        optimizer_name: The optimizer to read. The rate is that of its first parameter group.
        observation_key: The key under which the rate is reported.

    Returns:
        The extension.

    Raises:
        KeyError: During training, if the updater has no optimizer with that name.
    """
    return observe_value(
        observation_key, lambda trainer: trainer.updater.get_optimizer(optimizer_name).param_groups[0]["lr"]
    )


class MicroAverage(Extension):
    """An extension that reports the sum of one value divided by the sum of another, over each interval.

    Use it when the denominator varies between batches, as for correct tokens out of all tokens. Iterations
    that report only one of the two values are skipped. If the denominator is 0, the result is NaN.

    Args:
        numerator_key: The reported value to sum for the numerator.
        denominator_key: The reported value to sum for the denominator.
        result_key: The key under which the ratio is reported.
        trigger: The interval over which the values are summed.

    Raises:
        KeyError: During training, if nothing reports one of the two values.
    """

    priority = PRIORITY_EDITOR

    def __init__(
        self, numerator_key: str, denominator_key: str, result_key: str, trigger: TriggerLike = EACH_EPOCH
    ) -> None:
        self._keys, self._result_key = (numerator_key, denominator_key), result_key
        self._means = IntervalMeans(self._keys, trigger)

    def __call__(self, trainer: Trainer) -> None:
        # Count only iterations that report both values, so that the ratio of means equals the ratio of sums.
        found = [key for key in self._keys if key in trainer.observation]
        self._means.reported.update(found)
        has_ended = self._means.add(trainer) if len(found) == 2 else self._means.trigger(trainer)
        if has_ended and (means := self._means.take_required(trainer)):
            numerator, denominator = (means[key] for key in self._keys)
            trainer.observation[self._result_key] = numerator / denominator if denominator else math.nan

    def state_dict(self) -> dict[str, Any]:
        return self._means.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means.load_state_dict(state)


class FailOnNonNumber(Extension):
    """An extension that stops training with an error when a parameter becomes NaN or infinite.

    By default it checks after every iteration. Each check waits for the device, so on a TPU give it a longer
    trigger, such as `(100, "iteration")`.

    Raises:
        RuntimeError: During training, if a parameter contains NaN or infinity.
    """

    def __call__(self, trainer: Trainer) -> None:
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
