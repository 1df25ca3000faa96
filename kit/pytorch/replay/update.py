"""An optimizer's whole step, with clipping, as one XLA operation.

Tracing torch's own step takes two thirds of a step's time on the host: it is ten in-place operations for each
parameter. It also writes the learning rate into the program, where a replay would keep it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kit.pytorch.replay.rules import Rule, rule_for

_TORCH_OPTIMIZER = sys.modules[torch.optim.Optimizer.__module__]


class Cohort(NamedTuple):
    """Parameters of one group that have taken equally many steps, and so share their numbers."""

    group: dict[str, Any]
    rule: Rule
    arrays: list[list[torch.Tensor]]  # For each parameter: itself, its gradient and its state.
    counters: list[torch.Tensor]


def _is_plain(optimizer: Any) -> bool:
    step = vars(optimizer).get("step")
    hooks = (
        *(getattr(optimizer, f"_optimizer_step_{when}_hooks", True) for when in ("pre", "post")),
        *(getattr(_TORCH_OPTIMIZER, f"_global_optimizer_{when}_hooks") for when in ("pre", "post")),
    )
    return not any(hooks) and (step is None or hasattr(step, "_wrapped_by_lr_sched"))


def _first_state(rule: Rule, parameter: torch.Tensor, programs: Any) -> dict[str, torch.Tensor]:
    """Stored arrays, where torch's would be traced ones: the first step then needs no program of its own."""
    counter = {"step": torch.tensor(0.0)} if rule.counts_steps else {}
    return {**counter, **{name: programs.zeros_like(parameter) for name in rule.state}}


def cohorts_of(optimizer: Any, programs: Any) -> list[Cohort] | None:
    """None if torch has to take this step."""
    if not isinstance(optimizer, torch.optim.Optimizer) or not _is_plain(optimizer):
        return None
    cohorts: dict[tuple[int, float], Cohort] = {}
    for number, group in enumerate(optimizer.param_groups):
        if (rule := rule_for(optimizer, group)) is None:
            return None
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            state = optimizer.state.get(parameter, {})
            # With dampening, SGD's first step is not that of a zero momentum.
            if not state and rule.state and not group.get("dampening") and parameter.is_xla:
                state = optimizer.state[parameter] = _first_state(rule, parameter, programs)
            arrays = [parameter, gradient, *map(state.get, rule.state)]
            counter = state.get("step") if rule.counts_steps else None
            if not all(each is not None and each.is_xla and each.dtype is torch.float32 for each in arrays):
                return None
            if rule.counts_steps and not (torch.is_tensor(counter) and counter.is_cpu):
                return None
            key = (number, 0 if counter is None else counter.item())
            cohort = cohorts.get(key) or cohorts.setdefault(key, Cohort(group, rule, [], []))
            cohort.arrays.append(arrays)
            cohort.counters.extend([] if counter is None else [counter])
    return list(cohorts.values()) or None


class Numbers:
    """The host's part of an update. It holds no array, so that a replay can keep it."""

    def __init__(self, optimizer: Any, cohorts: Sequence[Cohort], clip_norm: float | None) -> None:
        self._optimizer, self._clip_norm = optimizer, clip_norm
        self._cohorts = [cohort._replace(arrays=[]) for cohort in cohorts]

    @functools.cached_property
    def _counts(self) -> list[list[np.ndarray]]:
        """The counters' memory, which NumPy reads and writes ten times faster than torch."""
        return [[counter.numpy() for counter in cohort.counters] for cohort in self._cohorts]

    def still_hold(self) -> bool:
        """Whether each cohort keeps its rule and its common count, which a step with other gradients ends."""
        return all(
            rule_for(self._optimizer, cohort.group) is cohort.rule and len(set(map(float, counts))) < 2
            for cohort, counts in zip(self._cohorts, self._counts, strict=True)
        )

    def advance(self, is_replay: bool = False) -> torch.Tensor:
        """Count a step, and return its numbers."""
        numbers = [self._clip_norm or 0.0]
        for at, (group, rule, _, counters) in enumerate(self._cohorts):
            step = counters[0].item() + 1 if counters else 0
            if is_replay:
                for count in self._counts[at]:
                    count[()] = step
            elif counters:
                torch._foreach_add_(counters, 1)  # Through torch, so that a guard on a counter notices.
            numbers += rule.numbers(group, step)
        self._optimizer._opt_called = True  # A scheduler checks that.
        return torch.tensor(numbers, dtype=torch.float32)


class Updater:
    def __init__(self, programs: Any) -> None:
        self._programs = programs
        self._operations: dict[Any, Any] = {}

    def step(self, optimizer: Any, clip_norm: float | None) -> tuple[Numbers, torch.Tensor] | None:
        """Take the step and return its numbers, or do nothing and return None."""
        if (cohorts := cohorts_of(optimizer, self._programs)) is None:
            return None
        numbers, clips = Numbers(optimizer, cohorts, clip_norm), clip_norm is not None
        on_device = self._programs.upload(numbers.advance())
        inputs = [on_device, *(array for cohort in cohorts for arrays in cohort.arrays for array in arrays)]
        layout = tuple(
            (cohort.rule, len(cohort.arrays), len(cohort.rule.numbers(cohort.group, 1))) for cohort in cohorts
        )
        key = (clips, layout, tuple(arrays[0].shape for cohort in cohorts for arrays in cohort.arrays))
        if key not in self._operations:
            self._operations[key] = self._programs.operation(
                lambda *given: _update(given, layout, clips), inputs
            )
        changed = [
            array
            for cohort in cohorts
            for arrays in cohort.arrays
            for array in (arrays if clips else (arrays[0], *arrays[2:]))
        ]
        self._programs.assign(changed, self._operations[key](inputs), donate=True)
        return numbers, on_device


def _update(inputs: Sequence[Any], layout: Sequence[tuple[Rule, int, int]], clips: bool) -> list[Any]:
    """On torch_xla's builder arrays."""
    vector, rest = inputs[0], iter(inputs[1:])
    count = 1 + sum(size for *_, size in layout)
    numbers = iter([vector.slice_in_dim(at, at + 1, 0).reshape([]) for at in range(count)])
    limit, work = next(numbers), []
    for rule, parameters, size in layout:
        own = [next(numbers) for _ in range(size)]
        work += [(rule, [next(rest) for _ in range(2 + len(rule.state))], own) for _ in range(parameters)]
    if clips:
        total = limit.scalar_like(0.0)
        for _, (_, gradient, *_), _ in work:
            total = total + (gradient * gradient).reduce_all(limit.scalar_like(0.0), lambda a, b: a + b)
        factor = (limit / (total.sqrt() + limit.scalar_like(1e-6))).min(limit.scalar_like(1.0))
    results = []
    for rule, (weight, gradient, *state), own in work:
        gradient = gradient * factor if clips else gradient
        weight, *state = rule.update(weight, gradient, *state, *own)
        results += [weight, *[gradient] * clips, *state]
    return results
