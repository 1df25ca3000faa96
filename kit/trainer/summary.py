"""Weighted means of reported values, computed without waiting for the device or causing recompilation.

Summing scalars on the device would change XLA's graph after each log entry, and every new graph recompiles
the whole model. The scalars therefore stay on the device unchanged. When a mean is needed, they are read in
one transfer and summed in float64, in the order in which they were added. On lazy execution, see:
https://github.com/pytorch/xla/blob/v2.9.0/API_GUIDE.md#xla-tensors-are-lazy
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from kit.pytorch.launching.group import Group
from kit.pytorch.nested import to_cpu

# Read the values once this many are waiting, so that a long interval does not fill the device's memory.
_MOST_UNREAD = 1024


def is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.ndim
    if isinstance(value, np.ndarray | np.generic):
        return not value.ndim and value.dtype.kind in "biuf"
    return isinstance(value, Real)


def is_weighted(value: Any) -> bool:
    """Return whether this is a `(value, weight)` pair whose value is a scalar."""
    return isinstance(value, tuple) and len(value) == 2 and is_scalar(value[0])


def _on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _held(value: Any) -> Any:
    if not _on_device(value):
        return _number(value)
    # On XLA, a copy made here would become part of the next graph. `report` has already copied the value.
    if value.is_xla:
        return value.detach() if value.requires_grad else value
    return value.detach().clone()


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else float(value)


class Summary:
    """Accumulates the weighted mean and standard deviation of a scalar.

    Tensors on a GPU or TPU are read later and together, so adding a value rarely waits for the device.

    Example:
        >>> from kit.trainer import Summary
        >>> summary = Summary()
        >>> summary.add(1.0, weight=3)
        >>> summary.add(5.0)
        >>> float(summary.compute_mean())
        2.0
    """

    def __init__(self) -> None:
        self._total = self._squares = self._weight = 0.0
        self._unread: list[tuple[Any, Any]] = []

    def add(self, value: Any, weight: Any = 1) -> None:
        """Add one value.

        Args:
            value: A number or a scalar tensor.
            weight: The value's weight in the mean. A value with weight 0 is ignored, even if it is NaN.
        """
        if type(value) is torch.Tensor and type(weight) is int and value.is_cpu and not self._unread:
            self._count(value.item(), weight)  # A fast path for the usual case on a CPU.
        elif self._unread or _on_device(value) or _on_device(weight):
            self._unread.append((_held(value), _held(weight)))
            if len(self._unread) >= _MOST_UNREAD:
                _read([self])
        else:
            self._count(_number(value), _number(weight))

    def _count(self, value: float, weight: float) -> None:
        # The mean of an empty batch is NaN and has weight 0. Skip it, or the total would become NaN.
        if weight:
            self._total += weight * value
            self._squares += weight * value * value
            self._weight += weight

    def compute_mean(self) -> np.float64:
        """Return the weighted mean as a `numpy.float64`, or NaN if nothing has been added."""
        _read([self])
        return np.float64(self._total / self._weight if self._weight else math.nan)

    def make_statistics(self) -> tuple[np.float64, np.float64]:
        """Return the weighted mean and the weighted population standard deviation."""
        mean = float(self.compute_mean())
        variance = self._squares / self._weight - mean * mean if self._weight else math.nan
        return np.float64(mean), np.float64(math.sqrt(max(variance, 0.0)))

    def state_dict(self) -> dict[str, float]:
        """Return the running sums as a dict of floats."""
        _read([self])
        return {"total": self._total, "squares": self._squares, "weight": self._weight}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Replace the running sums with saved ones.

        Args:
            state: A dict from `state_dict`.
        """
        self._total, self._squares, self._weight = state["total"], state["squares"], state["weight"]
        self._unread = []


def _read(summaries: Iterable[Summary]) -> None:
    waiting = [summary for summary in summaries if summary._unread]
    if not waiting:
        return
    for summary, pairs in zip(waiting, to_cpu([summary._unread for summary in waiting]), strict=True):
        summary._unread = []
        for value, weight in pairs:
            summary._count(_number(value), _number(weight))


class DictSummary:
    """Accumulates a separate weighted mean and standard deviation for each key.

    Example:
        >>> from kit.trainer import DictSummary
        >>> summary = DictSummary()
        >>> summary.add({"loss": 1.0, "note": "text is skipped"})
        >>> summary.add({"loss": (5.0, 3)})
        >>> {key: float(mean) for key, mean in summary.compute_mean().items()}
        {'loss': 4.0}
    """

    def __init__(self) -> None:
        self._summaries: dict[str, Summary] = {}

    def add(self, values: Mapping[str, Any], *, weight: float = 1) -> None:
        """Add one value for each key.

        Args:
            values: A mapping from keys to scalars or `(scalar, weight)` pairs. Other values are skipped.
            weight: The weight of the values that do not have their own.

        Raises:
            ValueError: If the weight in a pair is not a scalar.
        """
        for key, value in values.items():
            if is_scalar(value):
                (self._summaries.get(key) or self._begin(key)).add(value, weight)
            elif is_weighted(value):
                if not is_scalar(value[1]):
                    raise ValueError(
                        f"The weight of {key!r} must be a single number, such as the batch size."
                    )
                (self._summaries.get(key) or self._begin(key)).add(*value)

    def _begin(self, key: str) -> Summary:
        return self._summaries.setdefault(key, Summary())

    def _all(self) -> Iterable[tuple[str, Summary]]:
        _read(self._summaries.values())
        return self._summaries.items()

    def compute_mean(self) -> dict[str, Any]:
        """Return a dict with the weighted mean of each key."""
        return {key: summary.compute_mean() for key, summary in self._all()}

    def make_statistics(self) -> dict[str, Any]:
        """Return a dict with the mean of each key, and its standard deviation under `key + ".std"`."""
        statistics = {}
        for key, summary in self._all():
            statistics[key], statistics[f"{key}.std"] = summary.make_statistics()
        return statistics

    def state_dict(self) -> dict[str, dict[str, float]]:
        """Return the running sums of each key as nested dicts of floats."""
        return {key: summary.state_dict() for key, summary in self._all()}

    def load_state_dict(self, state: Mapping[str, Mapping[str, float]]) -> None:
        """Replace all keys and their running sums with saved ones.

        Args:
            state: A dict from `state_dict`.
        """
        self._summaries = {}
        for key, sums in state.items():
            self._begin(key).load_state_dict(sums)


def merge_summaries(states: Iterable[Mapping[str, Mapping[str, float]]]) -> DictSummary:
    """Combine the states of several summaries, such as one from each process, into one summary."""
    whole: dict[str, dict[str, float]] = {}
    for state in states:
        for key, sums in state.items():
            whole[key] = {name: value + whole.get(key, {}).get(name, 0.0) for name, value in sums.items()}
    summary = DictSummary()
    summary.load_state_dict(whole)
    return summary


class WeightedObservation(NamedTuple):
    """The values that were reported for one process's share of one batch, and the weights of that share."""

    values: dict[str, Any]
    rows: int
    loss_weight: Any

    def pairs(self) -> dict[str, tuple[Any, Any]]:
        """Return each scalar as a `(value, weight)` pair.

        A reported pair keeps its weight. Otherwise, a key that ends in "loss" gets `loss_weight`, and any
        other key gets the number of examples.
        """
        pairs = {}
        for key, value in self.values.items() if self.rows else ():
            if is_weighted(value):
                pairs[key] = value
            elif is_scalar(value):
                pairs[key] = (value, self.loss_weight if key.endswith("loss") else self.rows)
        return pairs


def _product(value: Any, weight: Any) -> Any:
    """Return `value * weight`. A weight of 0 gives 0, even if the value is NaN."""
    value = value.float() if isinstance(value, torch.Tensor) else float(value)
    if isinstance(weight, torch.Tensor):
        return torch.where(weight != 0, value * weight, 0.0)
    return value * weight if weight else 0.0


def merge_observations(observations: list[WeightedObservation], group: Group) -> dict[str, Any]:
    """Merge the observations of an iteration's batches into one, whose scalars are the same in all processes.

    This keeps the processes' logs and triggers in agreement. For a value that is not a scalar, the last one
    from this process is kept.
    """
    whole = {key: value for each in observations for key, value in each.values.items()}
    pairs = [each.pairs() for each in observations]
    weighted_keys = {key for key, value in whole.items() if is_weighted(value)}
    if group.size > 1:
        everyone = group.gather_objects((to_cpu(pairs), weighted_keys))
        pairs = [each for theirs, _ in everyone for each in theirs]
        weighted_keys = weighted_keys.union(*(keys for _, keys in everyone))
    for key in dict.fromkeys(key for each in pairs for key in each):
        found = [each[key] for each in pairs if key in each]
        weight = sum(weight for _, weight in found)
        # This avoids dividing by 0 without an `if`, which would wait for a weight that is on the device.
        mean = sum(_product(*pair) for pair in found) / (weight + (weight == 0))
        if group.size > 1:
            mean = torch.as_tensor(mean)
        whole[key] = (mean, weight) if key in weighted_keys else mean
    return whole
