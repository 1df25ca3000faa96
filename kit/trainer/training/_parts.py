"""An iteration done in parts, by several processes or on several batches, reports as if it were one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kit.pytorch import Accelerator
from kit.pytorch.launching.group import current_group
from kit.trainer.summary import is_scalar, is_weighted


def _float(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) else float(value)


def _ratio(total: Any, weight: Any) -> Any:
    return total / (weight + (weight == 0))


def _product(value: Any, weight: Any) -> Any:
    """A part with no weight adds nothing, even if its mean is NaN."""
    if isinstance(weight, torch.Tensor):
        return torch.where(weight != 0, _float(value) * weight, 0.0)
    return _float(value) * weight if weight else 0.0


def combined(parts: list[tuple[float, dict[str, Any]]]) -> dict[str, Any]:
    """One observation from (share of the examples, observation) pairs. Of non-scalars the last is kept."""
    whole = {key: value for _, observation in parts for key, value in observation.items()}
    for key, last in whole.items():
        found = [(share, observation[key]) for share, observation in parts if key in observation]
        if is_scalar(last):
            whole[key] = sum(share * _float(value) for share, value in found) / sum(s for s, _ in found)
        elif is_weighted(last):
            weight = sum(pair[1] for _, pair in found)
            whole[key] = (_ratio(sum(_product(*pair) for _, pair in found), weight), weight)
    return whole


def own_rows(rows: int) -> int:
    """How many examples of a global batch count for this process."""
    share = current_group().share(rows)
    return share.stop - share.start


def average_over_processes(observation: dict[str, Any], acc: Accelerator) -> None:
    """Give every process the global batch's values, so that their logs and triggers agree."""
    # `acc.mean` weights each process by its rows; this factor turns that mean into a sum.
    to_sum = acc.batch_rows / max(own_rows(acc.batch_rows), 1)
    for key, value in sorted(observation.items()):
        if is_scalar(value):
            observation[key] = acc.mean(value)
        elif is_weighted(value):
            weight = acc.mean(value[1] * to_sum)
            observation[key] = (_ratio(acc.mean(_product(*value) * to_sum), weight), weight)


@contextmanager
def own_dropout(step: int) -> Iterator[None]:
    """Processes share the CPU's generator so that they shuffle alike, but each needs its own masks."""
    seed = hash((torch.initial_seed(), step, current_group().rank)) % 2**62
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
