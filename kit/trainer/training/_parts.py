"""An iteration done in parts, by several processes or on several batches, reports as if it were one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from kit.pytorch.launching.group import Group
from kit.pytorch.nested import to_cpu
from kit.trainer.summary import is_scalar, is_weighted


class Part(NamedTuple):
    observation: dict[str, Any]
    rows: int
    loss_weight: float

    def weighted(self) -> dict[str, tuple[Any, Any]]:
        """Each scalar with its own weight, else a loss with the loss's, and the others with the rows."""
        return {
            key: value
            if is_weighted(value)
            else (value, self.loss_weight if key.endswith("loss") else self.rows)
            for key, value in self.observation.items()
            if self.rows and (is_scalar(value) or is_weighted(value))
        }


def _product(value: Any, weight: Any) -> Any:
    """A part with no weight adds nothing, even if its mean is NaN."""
    value = value.float() if isinstance(value, torch.Tensor) else float(value)
    if isinstance(weight, torch.Tensor):
        return torch.where(weight != 0, value * weight, 0.0)
    return value * weight if weight else 0.0


def combined(parts: list[Part], group: Group) -> dict[str, Any]:
    """One observation, the same in all processes, so that their logs and triggers agree.

    Of what is no scalar, this process's last value is kept.
    """
    whole = {key: value for part in parts for key, value in part.observation.items()}
    pairs = [part.weighted() for part in parts]
    brings_weight = {key for key, value in whole.items() if is_weighted(value)}
    if group.size > 1:
        everyones = group.gather_objects((to_cpu(pairs), brings_weight))
        pairs = [each for theirs, _ in everyones for each in theirs]
        brings_weight = brings_weight.union(*(keys for _, keys in everyones))
    for key in dict.fromkeys(key for each in pairs for key in each):
        found = [each[key] for each in pairs if key in each]
        weight = sum(weight for _, weight in found)
        mean = sum(_product(*pair) for pair in found) / (weight + (weight == 0))
        mean = torch.as_tensor(mean) if group.size > 1 else mean
        whole[key] = (mean, weight) if key in brings_weight else mean
    return whole
