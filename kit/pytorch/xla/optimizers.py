"""Run an optimizer's whole step, including gradient clipping, as one XLA operation.

torch's own step makes about ten in-place operations for each parameter, and tracing them takes two thirds of
the host's time in a training step. It also makes the learning rate a constant of the recorded step, so a
replay would never see a new one.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.optim import Optimizer

from kit.pytorch import private
from kit.pytorch.xla.backend import XlaBackend, fetch, is_pending
from kit.pytorch.xla.packing import Pack, is_small
from kit.pytorch.xla.programs import Programs

Group = dict[str, Any]

SENT_AT_EVERY_STEP = {"lr", "betas", "momentum", "dampening", "weight_decay", "eps", "alpha"}
_TORCH_OPTIMIZER = sys.modules[torch.optim.Optimizer.__module__]


class Rule(NamedTuple):
    """The update formula of SGD, Adam, AdamW or RMSprop.

    `update` takes a parameter, its gradient, its state, the step's number and the scalars that `numbers`
    computed on the host. It returns the new parameter and the new state.
    """

    state: tuple[str, ...]
    numbers: Callable[[Group], list[float]]
    update: Callable[..., tuple[Any, ...]]
    counts_steps: bool = True


def _sgd_numbers(group: Group) -> list[float]:
    return [group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"]]


def _sgd(weight: Any, gradient: Any, step: Any, rate: Any, decay: Any, *_: Any) -> tuple[Any, ...]:
    return (weight - rate * (gradient + decay * weight),)


def _momentum(weight: Any, gradient: Any, velocity: Any, *numbers: Any) -> Any:
    _, rate, decay, kept, added = numbers
    velocity = kept * velocity + added * (gradient + decay * weight)
    return weight - rate * velocity, velocity


def _nesterov(weight: Any, gradient: Any, velocity: Any, *numbers: Any) -> Any:
    _, rate, decay, kept, added = numbers
    gradient = gradient + decay * weight
    velocity = kept * velocity + added * gradient
    return weight - rate * (gradient + kept * velocity), velocity


def _adam_numbers(group: Group) -> list[float]:
    rate, decay, (first, second) = group["lr"], group["weight_decay"], group["betas"]
    decays = [1 - rate * decay, 0] if group["decoupled_weight_decay"] else [1, decay]
    logs = [math.log(beta) if beta else -math.inf for beta in (first, second)]
    return [*decays, 1 - first, second, 1 - second, rate, *logs, group["eps"]]


def _adam(weight: Any, gradient: Any, mean: Any, square: Any, *numbers: Any) -> tuple[Any, ...]:
    step, shrink, decay, mean_added, square_kept, square_added, rate, log_first, log_second, epsilon = numbers
    # In float32, `1 - beta**step` would lose half its digits in the first steps.
    rate, correction = rate / -(step * log_first).expm1(), (-(step * log_second).expm1()).sqrt()
    gradient = gradient + decay * weight
    mean = mean + mean_added * (gradient - mean)
    square = square_kept * square + square_added * gradient * gradient
    return shrink * weight - rate * (mean / (square.sqrt() / correction + epsilon)), mean, square


def _rmsprop_numbers(group: Group) -> list[float]:
    return [group["lr"], group["weight_decay"], group["alpha"], 1 - group["alpha"], group["eps"]]


def _rmsprop(weight: Any, gradient: Any, square: Any, *numbers: Any) -> tuple[Any, ...]:
    _, rate, decay, kept, added, epsilon = numbers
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


class PackedState:
    """Keeps an optimizer's small state tensors in packs."""

    def __init__(self, optimizer: Optimizer, backend: XlaBackend) -> None:
        self._backend = backend
        self._packs: list[Pack] = []
        # For each packed tensor by its id: its pack, and its position there.
        self.places: dict[int, tuple[Pack, int]] = {}
        optimizer.register_load_state_dict_post_hook(self._pack_all)
        optimizer.register_state_dict_pre_hook(self._compute_views)
        self._pack_all(optimizer)

    def add(self, entries: Sequence[tuple[dict[str, Any], str]], values: Sequence[torch.Tensor]) -> None:
        """Put the values in a new pack, and its views under the given keys of the given states."""
        if entries:
            self._packs.append(pack := Pack(values))
            for at, ((state, name), view) in enumerate(zip(entries, pack.views, strict=True)):
                state[name], self.places[id(view)] = view, (pack, at)

    def _pack_all(self, optimizer: Optimizer) -> None:
        self._packs, self.places = [], {}
        entries = [
            (state, name)
            for group in optimizer.param_groups
            if (rule := rule_for(optimizer, group))
            for parameter in filter(is_small, group["params"])
            for state in [optimizer.state.get(parameter, {})]
            for name in rule.state
            if is_small(state.get(name))
        ]
        self.add(entries, fetch([state[name] for state, name in entries]) if entries else [])

    def _compute_views(self, optimizer: Optimizer) -> None:
        """Compute all views in one program. Reading them one by one would compile a program for each."""
        if any(is_pending([view for pack in self._packs for view in pack.views])):
            self._backend.sync()


def _create_state(optimizer: Optimizer, programs: Programs, packed: PackedState) -> None:
    """Create the missing optimizer state from uploaded zeros.

    torch would trace the creation of the zeros, and the first step would then need its own program.
    """
    entries, zeros = [], []
    for group in optimizer.param_groups:
        rule = rule_for(optimizer, group)
        # With dampening, SGD's first step differs from a step with zero momentum, so torch must take it.
        for parameter in group["params"] if rule and rule.state and not group.get("dampening") else ():
            if optimizer.state.get(parameter) or parameter.grad is None or not parameter.is_xla or not rule:
                continue
            state = optimizer.state[parameter] = {"step": torch.tensor(0.0)} if rule.counts_steps else {}
            for name in rule.state:
                if is_small(parameter):
                    entries.append((state, name))
                    zeros.append(torch.zeros(parameter.shape, dtype=torch.float32))
                else:
                    state[name] = programs.zeros_like(parameter)
    packed.add(entries, zeros)


def _cohorts_of(optimizer: Optimizer) -> list[Cohort] | None:
    """Group the optimizer's parameters into cohorts, or return None if its own `step` must run."""
    cohorts: dict[tuple[int, float], Cohort] = {}
    for number, group in enumerate(optimizer.param_groups):
        if (rule := rule_for(optimizer, group)) is None:
            return None
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            state = optimizer.state.get(parameter, {})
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
    """Computes an update's scalars on the host. It holds none of the arrays, so a recording can keep it.

    The update also returns the scalars of the next step, as they are unless a hyperparameter changes. A
    replay puts them in `predicted`, which usually saves an upload to every core.
    """

    def __init__(self, optimizer: Any, cohorts: Sequence[Cohort], clip_norm: float | None) -> None:
        self._optimizer, self._clip_norm = optimizer, clip_norm
        self._cohorts = [cohort._replace(arrays=[]) for cohort in cohorts]
        self._expected: list[float] = []
        self.predicted: torch.Tensor | None = None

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

    def advance(self, programs: Programs, is_replay: bool = False) -> torch.Tensor:
        """Increment the step counters, and return the scalars for this step on the device."""
        now, following = [self._clip_norm or 0.0], [self._clip_norm or 0.0]
        for (group, rule, _, counters), counts in zip(self._cohorts, self._counts, strict=True):
            step = float(counts[0]) + 1 if counters else 0
            if is_replay:
                for count in counts:
                    count[()] = step
            elif counters:
                torch._foreach_add_(counters, 1)
            numbers = rule.numbers(group)
            now += [step, *numbers]
            following += [step + 1 if counters else 0, *numbers]
        private.note_step(self._optimizer)
        predicted = self.predicted if now == self._expected else None
        self._expected, self.predicted = following, None
        return programs.upload(torch.tensor(now, dtype=torch.float32)) if predicted is None else predicted


class Update(NamedTuple):
    scalars: Scalars
    uploaded: torch.Tensor
    predicted: torch.Tensor


class FusedUpdate:
    def __init__(self, programs: Programs, backend: XlaBackend) -> None:
        self._programs, self._backend = programs, backend
        self._operations: dict[Any, Any] = {}
        self._packed: WeakKeyDictionary[Optimizer, PackedState] = WeakKeyDictionary()

    def packed_state(self, optimizer: Optimizer) -> PackedState:
        if optimizer not in self._packed:
            self._packed[optimizer] = PackedState(optimizer, self._backend)
        return self._packed[optimizer]

    def step(self, optimizer: Any, clip_norm: float | None) -> Update | None:
        """Take the step, or do nothing and return None for other optimizers."""
        if not isinstance(optimizer, Optimizer) or not _is_plain(optimizer):
            return None
        packed = self.packed_state(optimizer)
        _create_state(optimizer, self._programs, packed)
        if (cohorts := _cohorts_of(optimizer)) is None:
            return None
        scalars, clips = Scalars(optimizer, cohorts, clip_norm), clip_norm is not None
        inputs = [scalars.advance(self._programs)]
        packs: dict[Pack, int] = {}

        def place_of(array: torch.Tensor) -> Place:
            pack, part = packed.places.get(id(array), (None, None))
            if pack is None:
                inputs.append(array)
                return len(inputs) - 1, None
            if pack not in packs:
                packs[pack] = len(inputs)
                inputs.append(pack.flat)
            return packs[pack], part

        work = tuple(
            (
                cohort.rule,
                len(cohort.rule.numbers(cohort.group)),
                tuple(tuple(map(place_of, arrays)) for arrays in cohort.arrays),
            )
            for cohort in cohorts
        )
        layout = Layout(
            work, tuple((at, tuple(view.shape for view in pack.views)) for pack, at in packs.items()), clips
        )
        key = (layout, tuple(each.shape for each in inputs))
        if key not in self._operations:
            self._operations[key] = self._programs.operation(functools.partial(_update, layout), inputs)
        changed = [inputs[at] for at in layout.changed]
        *results, predicted = self._operations[key](inputs)
        self._programs.assign(changed, results, donate=True)
        return Update(scalars, inputs[0], predicted)


# Where an array is among the operation's inputs: the input's index, and for a pack, the position in it.
Place = tuple[int, int | None]


class Layout(NamedTuple):
    # For each cohort: its rule, its number of scalars, and the places of each parameter's arrays.
    cohorts: tuple[tuple[Rule, int, tuple[tuple[Place, ...], ...]], ...]
    packs: tuple[tuple[int, tuple[torch.Size, ...]], ...]  # Each pack's index, and the shapes in it.
    clips: bool

    @property
    def changed(self) -> list[int]:
        """The inputs that the update changes. Those include the gradients only if they are clipped."""
        arrays = (places for *_, parameters in self.cohorts for places in parameters)
        return sorted(
            {at for places in arrays for at, _ in (places if self.clips else (places[0], *places[2:]))}
        )


def _update(layout: Layout, *inputs: Any) -> list[Any]:
    """Build the update from `xla_builder` values, of which the first holds the scalars."""
    values: dict[Place, Any] = {(at, None): each for at, each in enumerate(inputs)}
    for at, shapes in layout.packs:
        for part, end in enumerate(itertools.accumulate(shape.numel() for shape in shapes)):
            values[at, part] = (
                inputs[at].slice_in_dim(end - shapes[part].numel(), end, 0).reshape(list(shapes[part]))
            )
    scalars = (inputs[0].slice_in_dim(at, at + 1, 0).reshape([]) for at in itertools.count())
    limit = next(scalars)
    following = [limit]
    if layout.clips:
        gradients = [places[1] for *_, parameters in layout.cohorts for places in parameters]
        total = zero = limit.scalar_like(0.0)
        for place in gradients:
            total = total + (values[place] * values[place]).reduce_all(zero, lambda a, b: a + b)
        factor = (limit / (total.sqrt() + limit.scalar_like(1e-6))).min(limit.scalar_like(1.0))
        values.update({place: values[place] * factor for place in gradients})
    for rule, count, parameters in layout.cohorts:
        step, *numbers = itertools.islice(scalars, 1 + count)
        following += [step + step.scalar_like(1.0) if rule.counts_steps else step, *numbers]
        for weight, gradient, *state in parameters:
            results = rule.update(*(values[place] for place in (weight, gradient, *state)), step, *numbers)
            values.update(zip((weight, *state), results, strict=True))
    for at, shapes in layout.packs:
        parts = [values[at, part].reshape([shape.numel()]) for part, shape in enumerate(shapes)]
        values[at, None] = inputs[at].concat_in_dim(parts, 0)
    predicted = limit.concat_in_dim([each.reshape([1]) for each in following], 0)
    return [*(values[at, None] for at in layout.changed), predicted]
