"""Change a setting of the optimizer, such as "lr", each time that the extension is called."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kit.trainer.training.extension import Extension

if TYPE_CHECKING:
    from kit.trainer.training._loop import Loop


def _require(holds: bool, rule: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"{rule}, not {value!r}.")


class _Shift(Extension):
    """Sets `attr` in every parameter group. `init=None` reads it from the first; it stops at `target`."""

    def __init__(
        self, attr: str, init: float | None, optimizer: Any, target: float | None = None, grows: bool = False
    ) -> None:
        self._attr, self._init, self._optimizer = attr, init, optimizer
        self._target, self._grows = target, grows
        self._t = 0

    def _value(self, init: float, t: int) -> float | None:
        """The setting after `t` calls; None leaves it to others."""
        raise NotImplementedError

    def initialize(self, trainer: Loop) -> None:
        self._apply(trainer)

    def __call__(self, trainer: Loop) -> None:
        self._t += 1
        self._apply(trainer)

    def _apply(self, trainer: Loop) -> None:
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
    """init * rate ** t"""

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
    """init * (1 + gamma * t) ** -power"""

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
    """init * gamma ** (t // step)"""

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
    """init * max(1 - t / max_count, 0) ** rate"""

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
    """init * gamma ** (the number of milestones in `step_value` that t has reached)"""

    def __init__(
        self, attr: str, gamma: float, step_value: Iterable[int], init: float | None, optimizer: Any = None
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._gamma, self._milestones = gamma, list(step_value)

    def _value(self, init: float, t: int) -> float:
        return init * self._gamma ** sum(t >= milestone for milestone in self._milestones)


class LinearShift(_Shift):
    """Linear over `value_range` while t crosses `time_range`, and flat outside it."""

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
    """Linear from `warmup_start` to `init` over `warmup_iter` calls; then the setting is left to others."""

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
