"""Run an optimizer's whole step, including gradient clipping, as one XLA operation.

torch's own step makes about ten in-place operations for each parameter, and tracing them takes two thirds of
the host's time in a training step. It also makes the learning rate a constant of the recorded step, so a
replay would never see a new one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kit.pytorch import private
from kit.pytorch.xla.programs import Programs

Group = dict[str, Any]

SENT_AT_EVERY_STEP = {"lr", "betas", "momentum", "dampening", "weight_decay", "eps", "alpha"}
_TORCH_OPTIMIZER = sys.modules[torch.optim.Optimizer.__module__]


class Rule(NamedTuple):
    """The update formula of SGD, Adam, AdamW or RMSprop.

    `update` takes a parameter, its gradient, its state and the scalars that `numbers` computed on the host,
    and returns the new parameter and the new state.
    """

    state: tuple[str, ...]
    numbers: Callable[[Group, float], list[float]]  # It takes the group and the step's number, from 1.
    update: Callable[..., tuple[Any, ...]]
    counts_steps: bool = True


def _sgd_numbers(group: Group, step: float) -> list[float]:
    return [group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"]]


def _sgd(weight: Any, gradient: Any, rate: Any, decay: Any, *_: Any) -> tuple[Any, ...]:
    return (weight - rate * (gradient + decay * weight),)


def _momentum(weight: Any, gradient: Any, velocity: Any, rate: Any, decay: Any, kept: Any, added: Any) -> Any:
    velocity = kept * velocity + added * (gradient + decay * weight)
    return weight - rate * velocity, velocity


def _nesterov(weight: Any, gradient: Any, velocity: Any, rate: Any, decay: Any, kept: Any, added: Any) -> Any:
    gradient = gradient + decay * weight
    velocity = kept * velocity + added * gradient
    return weight - rate * (gradient + kept * velocity), velocity


def _adam_numbers(group: Group, step: float) -> list[float]:
    rate, decay, (first, second) = group["lr"], group["weight_decay"], group["betas"]
    decays = [1 - rate * decay, 0] if group["decoupled_weight_decay"] else [1, decay]
    corrected = [rate / (1 - first**step), (1 - second**step) ** 0.5]
    return [*decays, 1 - first, second, 1 - second, *corrected, group["eps"]]


def _adam(weight: Any, gradient: Any, mean: Any, square: Any, *numbers: Any) -> tuple[Any, ...]:
    shrink, decay, mean_added, square_kept, square_added, rate, correction, epsilon = numbers
    gradient = gradient + decay * weight
    mean = mean + mean_added * (gradient - mean)
    square = square_kept * square + square_added * gradient * gradient
    return shrink * weight - rate * (mean / (square.sqrt() / correction + epsilon)), mean, square


def _rmsprop_numbers(group: Group, step: float) -> list[float]:
    return [group["lr"], group["weight_decay"], group["alpha"], 1 - group["alpha"], group["eps"]]


def _rmsprop(weight: Any, gradient: Any, square: Any, *numbers: Any) -> tuple[Any, ...]:
    rate, decay, kept, added, epsilon = numbers
    gradient = gradient + decay * weight
    square = kept * square + added * gradient * gradient
    return weight - rate * (gradient / (square.sqrt() + epsilon)), square


_SGD = Rule((), _sgd_numbers, _sgd, False)
_MOMENTUM = Rule(("momentum_buffer",), _sgd_numbers, _momentum, False)
_NESTEROV = Rule(("momentum_buffer",), _sgd_numbers, _nesterov, False)
_ADAM = Rule(("exp_avg", "exp_avg_sq"), _adam_numbers, _adam)
_RMSPROP = Rule(("square_avg",), _rmsprop_numbers, _rmsprop)
_RARE_OPTIONS = ("maximize", "amsgrad", "centered", "differentiable", "capturable", "fused")


def rule_for(optimizer: Any, group: Group) -> Rule | None:
    """Return the rule for a parameter group, or None if the optimizer's own `step` must run.

    Subclasses of the supported optimizers get None, because they may change the update.
    """
    kind = type(optimizer)
    if any(map(group.get, _RARE_OPTIONS)) or any(
        map(torch.is_tensor, (group.get("lr"), *group.get("betas", ())))
    ):
        return None
    if kind is torch.optim.SGD:
        if not group["momentum"]:
            return _SGD
        return _NESTEROV if group["nesterov"] else _MOMENTUM
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        return _ADAM
    return _RMSPROP if kind is torch.optim.RMSprop and not group["momentum"] else None


class Cohort(NamedTuple):
    """The parameters of one group that have taken the same number of steps, and so use the same scalars."""

    group: dict[str, Any]
    rule: Rule
    arrays: list[list[torch.Tensor]]  # For each parameter: the parameter, its gradient and its state.
    counters: list[torch.Tensor]


def _is_plain(optimizer: Any) -> bool:
    step = vars(optimizer).get("step")
    hooks = (
        *(getattr(optimizer, f"_optimizer_step_{when}_hooks", True) for when in ("pre", "post")),
        *(getattr(_TORCH_OPTIMIZER, f"_global_optimizer_{when}_hooks") for when in ("pre", "post")),
    )
    return not any(hooks) and (step is None or hasattr(step, "_wrapped_by_lr_sched"))


def _first_state(rule: Rule, parameter: torch.Tensor, programs: Programs) -> dict[str, torch.Tensor]:
    """Create the initial optimizer state from uploaded zeros.

    torch would trace the creation of the zeros, and the first step would then need its own program.
    """
    counter = {"step": torch.tensor(0.0)} if rule.counts_steps else {}
    return {**counter, **{name: programs.zeros_like(parameter) for name in rule.state}}


def cohorts_of(optimizer: Any, programs: Programs) -> list[Cohort] | None:
    """Group the optimizer's parameters into cohorts, or return None if its own `step` must run."""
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
            # With dampening, SGD's first step differs from a step with zero momentum, so torch must take it.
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
            if counter is not None:
                cohort.counters.append(counter)
    return list(cohorts.values()) or None


class Scalars:
    """Computes an update's scalars on the host. It holds no device tensor, so a recording can keep it."""

    def __init__(self, optimizer: Any, cohorts: Sequence[Cohort], clip_norm: float | None) -> None:
        self._optimizer, self._clip_norm = optimizer, clip_norm
        self._cohorts = [cohort._replace(arrays=[]) for cohort in cohorts]

    @functools.cached_property
    def _counts(self) -> list[list[np.ndarray]]:
        """The step counters as NumPy views, which are ten times faster to read and write than tensors."""
        return [[counter.numpy() for counter in cohort.counters] for cohort in self._cohorts]

    def still_hold(self) -> bool:
        """Return whether each cohort still has the same rule, and one step count for all its parameters.

        The counts diverge after a step in which only some of the parameters had gradients.
        """
        return all(
            rule_for(self._optimizer, cohort.group) is cohort.rule and len(set(map(float, counts))) < 2
            for cohort, counts in zip(self._cohorts, self._counts, strict=True)
        )

    def advance(self, is_replay: bool = False) -> torch.Tensor:
        """Increment the step counters, and return the scalars for this step."""
        numbers = [self._clip_norm or 0.0]
        for at, (group, rule, _, counters) in enumerate(self._cohorts):
            step = counters[0].item() + 1 if counters else 0
            if is_replay:
                for count in self._counts[at]:
                    count[()] = step
            elif counters:
                # Increment through torch, so that a guard on a counter sees the change.
                torch._foreach_add_(counters, 1)
            numbers += rule.numbers(group, step)
        private.note_step(self._optimizer)
        return torch.tensor(numbers, dtype=torch.float32)


class FusedUpdate:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._operations: dict[Any, Any] = {}

    def step(self, optimizer: Any, clip_norm: float | None) -> tuple[Scalars, torch.Tensor] | None:
        """Take the step and return its scalars, or do nothing and return None for other optimizers."""
        if (cohorts := cohorts_of(optimizer, self._programs)) is None:
            return None
        numbers, clips = Scalars(optimizer, cohorts, clip_norm), clip_norm is not None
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
    """Build the update from `xla_builder` values: first the scalars, then each parameter's arrays."""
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
        results += [weight, gradient, *state] if clips else [weight, *state]
    return results
