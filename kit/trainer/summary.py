"""Weighted means of reported values, which neither wait for a device nor change what it compiles.

Adding a device's scalars up on the device would put a different sum into XLA's program after each log entry,
and each variant recompiles the whole model. So they stay there as they are, and are read in one transfer and
summed in float64, in the order of their arrival, when a mean is needed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from kit.pytorch.nested import to_cpu

# Keeps the device's memory flat however long an interval is.
_MOST_UNREAD = 1024


def is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.ndim
    if isinstance(value, np.ndarray | np.generic):
        return not value.ndim and value.dtype.kind in "biuf"
    return isinstance(value, Real)


def is_weighted(value: Any) -> bool:
    """Whether this is a `(value, weight)` pair whose value is a scalar."""
    return isinstance(value, tuple) and len(value) == 2 and is_scalar(value[0])


def _on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _held(value: Any) -> Any:
    if not _on_device(value):
        return _number(value)
    # On XLA a copy would join the next program; `report` has made one within the step.
    if value.is_xla:
        return value.detach() if value.requires_grad else value
    return value.detach().clone()


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else float(value)


class Summary:
    """The running mean and standard deviation of a scalar."""

    def __init__(self) -> None:
        self._total = self._squares = self._weight = 0.0
        self._unread: list[tuple[Any, Any]] = []

    def add(self, value: Any, weight: Any = 1) -> None:
        if type(value) is torch.Tensor and type(weight) is int and value.is_cpu and not self._unread:
            self._count(value.item(), weight)  # The usual case on a CPU, kept short.
        elif self._unread or _on_device(value) or _on_device(weight):
            self._unread.append((_held(value), _held(weight)))
            if len(self._unread) >= _MOST_UNREAD:
                _read([self])
        else:
            self._count(_number(value), _number(weight))

    def _count(self, value: float, weight: float) -> None:
        # The mean over no examples is NaN, and must not spoil the others.
        if weight:
            self._total += weight * value
            self._squares += weight * value * value
            self._weight += weight

    def compute_mean(self) -> np.float64:
        """A float that also has `.item()`; NaN if nothing was added."""
        _read([self])
        return np.float64(self._total / self._weight if self._weight else math.nan)

    def make_statistics(self) -> tuple[np.float64, np.float64]:
        """The mean and the standard deviation."""
        mean = float(self.compute_mean())
        variance = self._squares / self._weight - mean * mean if self._weight else math.nan
        return np.float64(mean), np.float64(math.sqrt(max(variance, 0.0)))

    def state_dict(self) -> dict[str, float]:
        _read([self])
        return {"total": self._total, "squares": self._squares, "weight": self._weight}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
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
    """A `Summary` for each key. A value may be a `(value, weight)` pair; what is not a scalar is skipped."""

    def __init__(self) -> None:
        self._summaries: dict[str, Summary] = {}

    def add(self, values: Mapping[str, Any], *, weight: float = 1) -> None:
        """`weight` is for the values that bring none."""
        for key, value in values.items():
            if is_scalar(value):
                (self._summaries.get(key) or self._begin(key)).add(value, weight)
            elif is_weighted(value):
                if not is_scalar(value[1]):
                    raise ValueError(f"The weight of {key!r} must be one number, such as a count of rows.")
                (self._summaries.get(key) or self._begin(key)).add(*value)

    def _begin(self, key: str) -> Summary:
        return self._summaries.setdefault(key, Summary())

    def _all(self) -> Iterable[tuple[str, Summary]]:
        _read(self._summaries.values())
        return self._summaries.items()

    def compute_mean(self) -> dict[str, Any]:
        return {key: summary.compute_mean() for key, summary in self._all()}

    def make_statistics(self) -> dict[str, Any]:
        """The mean of each key, and its standard deviation under `key.std`."""
        statistics = {}
        for key, summary in self._all():
            statistics[key], statistics[f"{key}.std"] = summary.make_statistics()
        return statistics

    def state_dict(self) -> dict[str, dict[str, float]]:
        return {key: summary.state_dict() for key, summary in self._all()}

    def load_state_dict(self, state: Mapping[str, Mapping[str, float]]) -> None:
        self._summaries = {}
        for key, sums in state.items():
            self._begin(key).load_state_dict(sums)


def merged(states: Iterable[Mapping[str, Mapping[str, float]]]) -> DictSummary:
    """One summary from the states of several, such as those of all processes."""
    whole: dict[str, dict[str, float]] = {}
    for state in states:
        for key, sums in state.items():
            whole[key] = {name: value + whole.get(key, {}).get(name, 0.0) for name, value in sums.items()}
    summary = DictSummary()
    summary.load_state_dict(whole)
    return summary
