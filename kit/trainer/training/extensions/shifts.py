"""Extensions that change an optimizer setting, such as "lr", each time they are called."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kit.trainer.training.extension import Extension

if TYPE_CHECKING:
    from kit.trainer.training.trainer import Trainer


def _require(holds: bool, rule: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"{rule}, not {value!r}.")


class _Shift(Extension):
    """The base class of shifts, which set `attr` in every parameter group from the number of calls."""

    def __init__(
        self, attr: str, init: float | None, optimizer: Any, target: float | None = None, grows: bool = False
    ) -> None:
        self._attr, self._init, self._optimizer = attr, init, optimizer
        self._target, self._grows = target, grows
        self._t = 0

    def _value(self, init: float, t: int) -> float | None:
        """Return the setting after `t` calls, or None to leave the setting unchanged."""
        raise NotImplementedError

    def initialize(self, trainer: Trainer) -> None:
        self._apply(trainer)

    def __call__(self, trainer: Trainer) -> None:
        self._t += 1
        self._apply(trainer)

    def _apply(self, trainer: Trainer) -> None:
        optimizer = trainer.updater.get_optimizer("main") if self._optimizer is None else self._optimizer
        groups = optimizer.param_groups
        if self._attr not in groups[0]:
            settings = [name for name in groups[0] if name != "params"]
            raise KeyError(f"{type(optimizer).__name__} has no setting {self._attr!r}, only {settings}.")
        if self._init is None:
            self._init = float(groups[0][self._attr])
        value = self._limited(self._init)
        if value is not None:
            for group in groups:
                group[self._attr] = value

    def _limited(self, init: float) -> float | None:
        try:
            value = self._value(init, self._t)
        except (OverflowError, ZeroDivisionError):
            if self._target is None:
                raise
            return self._target
        if value is None or self._target is None or not self._t:
            return value
        is_past = abs(value) > abs(self._target) if self._grows else abs(value) < abs(self._target)
        return self._target if is_past else value

    def state_dict(self) -> dict[str, Any]:
        return {"t": self._t, "init": self._init}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._t, self._init = state["t"], state["init"]


class ExponentialShift(_Shift):
    """An extension that multiplies an optimizer setting by `rate` at each call.

    After `t` calls, the value is `init * rate ** t`. By default it is called at every iteration.

    Args:
        attr: The name of the optimizer setting, such as "lr". It is set in every parameter group.
        rate: The factor for each call.
        init: The initial value. None reads it from the first parameter group when training starts.
        target: A limit that the value does not pass. None sets no limit.
        optimizer: The optimizer to change. None selects the updater's "main" optimizer.

    Raises:
        ValueError: If `rate` is negative.
        KeyError: When training starts, if the optimizer has no setting named `attr`.
    """

    def __init__(
        self,
        attr: str,
        rate: float,
        init: float | None = None,
        target: float | None = None,
        optimizer: Any = None,
    ) -> None:
        _require(rate >= 0, "rate must be 0 or more", rate)
        super().__init__(attr, init, optimizer, target, grows=rate > 1)
        self._rate = rate

    def _value(self, init: float, t: int) -> float:
        return init * self._rate**t


class InverseShift(_Shift):
    """An extension that decays an optimizer setting by an inverse power of the number of calls.

    After `t` calls, the value is `init * (1 + gamma * t) ** -power`. By default it is called at every
    iteration.

    Args:
        attr: The name of the optimizer setting, such as "lr". It is set in every parameter group.
        gamma: The factor for the number of calls.
        power: The exponent of the decay.
        init: The initial value. None reads it from the first parameter group when training starts.
        target: A limit that the value does not pass. None sets no limit.
        optimizer: The optimizer to change. None selects the updater's "main" optimizer.

    Raises:
        ValueError: If `gamma` is negative.
        KeyError: When training starts, if the optimizer has no setting named `attr`.
    """

    def __init__(
        self,
        attr: str,
        gamma: float,
        power: float,
        init: float | None = None,
        target: float | None = None,
        optimizer: Any = None,
    ) -> None:
        _require(gamma >= 0, "gamma must be 0 or more", gamma)
        super().__init__(attr, init, optimizer, target, grows=power < 0)
        self._gamma, self._power = gamma, power

    def _value(self, init: float, t: int) -> float:
        return init * (1 + self._gamma * t) ** -self._power


class StepShift(_Shift):
    """An extension that multiplies an optimizer setting by `gamma` once every `step` calls.

    After `t` calls, the value is `init * gamma ** (t // step)`. By default it is called at every iteration.

    Args:
        attr: The name of the optimizer setting, such as "lr". It is set in every parameter group.
        gamma: The factor for each change.
        step: The number of calls between changes.
        init: The initial value. None reads it from the first parameter group when training starts.
        target: A limit that the value does not pass. None sets no limit.
        optimizer: The optimizer to change. None selects the updater's "main" optimizer.

    Raises:
        ValueError: If `step` is not positive.
        KeyError: When training starts, if the optimizer has no setting named `attr`.
    """

    def __init__(
        self,
        attr: str,
        gamma: float,
        step: int,
        init: float | None = None,
        target: float | None = None,
        optimizer: Any = None,
    ) -> None:
        _require(step > 0, "step must be above 0", step)
        super().__init__(attr, init, optimizer, target, grows=gamma > 1)
        self._gamma, self._step = gamma, step

    def _value(self, init: float, t: int) -> float:
        return init * self._gamma ** (t // self._step)


class PolynomialShift(_Shift):
    """An extension that decays an optimizer setting to 0 along a polynomial curve.

    After `t` calls, the value is `init * max(1 - t / max_count, 0) ** rate`. By default it is called at every
    iteration.

    Args:
        attr: The name of the optimizer setting, such as "lr". It is set in every parameter group.
        rate: The exponent. 1 gives a linear decay.
        max_count: The number of calls after which the value is 0.
        init: The initial value. None reads it from the first parameter group when training starts.
        target: A limit that the value does not pass. None sets no limit.
        optimizer: The optimizer to change. None selects the updater's "main" optimizer.

    Raises:
        ValueError: If `max_count` is not positive.
        KeyError: When training starts, if the optimizer has no setting named `attr`.
    """

    def __init__(
        self,
        attr: str,
        rate: float,
        max_count: int,
        init: float | None = None,
        target: float | None = None,
        optimizer: Any = None,
    ) -> None:
        _require(max_count > 0, "max_count must be above 0", max_count)
        super().__init__(attr, init, optimizer, target, grows=rate < 0)
        self._rate, self._max_count = rate, max_count

    def _value(self, init: float, t: int) -> float:
        return init * max(1 - t / self._max_count, 0) ** self._rate


class MultistepShift(_Shift):
    """An extension that multiplies an optimizer setting by `gamma` at each of several milestones.

    By default it is called at every iteration.

    Args:
        attr: The name of the optimizer setting, such as "lr". It is set in every parameter group.
        gamma: The factor for each milestone.
        step_value: The milestones, as numbers of calls.
        init: The initial value. None reads it from the first parameter group when training starts.
        optimizer: The optimizer to change. None selects the updater's "main" optimizer.

    Raises:
        KeyError: When training starts, if the optimizer has no setting named `attr`.
    """

    def __init__(
        self, attr: str, gamma: float, step_value: Iterable[int], init: float | None, optimizer: Any = None
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._gamma, self._milestones = gamma, list(step_value)

    def _value(self, init: float, t: int) -> float:
        return init * self._gamma ** sum(t >= milestone for milestone in self._milestones)


class LinearShift(_Shift):
    """An extension that changes an optimizer setting linearly from one value to another.

    The value is constant before and after the change. By default it is called at every iteration.

    Args:
        attr: The name of the optimizer setting, such as "lr". It is set in every parameter group.
        value_range: The first and the last value.
        time_range: The numbers of calls at which the change starts and ends.
        optimizer: The optimizer to change. None selects the updater's "main" optimizer.

    Raises:
        ValueError: If `time_range` ends before it starts.
        KeyError: When training starts, if the optimizer has no setting named `attr`.
    """

    def __init__(
        self,
        attr: str,
        value_range: tuple[float, float],
        time_range: tuple[float, float],
        optimizer: Any = None,
    ) -> None:
        _require(time_range[0] <= time_range[1], "time_range must go from earlier to later", time_range)
        super().__init__(attr, value_range[0], optimizer)
        self._values, self._times = value_range, time_range

    def _value(self, init: float, t: int) -> float:
        (first, last), (start, end) = self._values, self._times
        if not start < t < end:
            return first if t <= start else last
        return first + (t - start) / (end - start) * (last - first)


class WarmupShift(_Shift):
    """An extension that raises an optimizer setting linearly at the start of training.

    After the warm-up it no longer changes the setting, so another schedule can take over. By default it is
    called at every iteration.

    Args:
        attr: The name of the optimizer setting, such as "lr". It is set in every parameter group.
        warmup_start: The value at the start of training.
        warmup_iter: The number of calls that the warm-up lasts.
        init: The value at the end of the warm-up. None reads it from the first parameter group when training
            starts.
        optimizer: The optimizer to change. None selects the updater's "main" optimizer.

    Raises:
        ValueError: If `warmup_iter` is not positive.
        KeyError: When training starts, if the optimizer has no setting named `attr`.
    """

    def __init__(
        self, attr: str, warmup_start: float, warmup_iter: int, init: float | None, optimizer: Any = None
    ) -> None:
        _require(warmup_iter > 0, "warmup_iter must be above 0", warmup_iter)
        super().__init__(attr, init, optimizer)
        self._start, self._calls = warmup_start, warmup_iter

    def _value(self, init: float, t: int) -> float | None:
        if t >= self._calls:
            return init if t - 1 < self._calls else None
        return self._start + t / self._calls * (init - self._start)
