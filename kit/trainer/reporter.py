"""Collect named values from anywhere in a model, without returning them from each call."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from kit.pytorch import private
from kit.trainer.summary import DictSummary, Summary

__all__ = ["DictSummary", "Reporter", "Summary", "get_current_reporter", "report", "report_scope"]

Observation = dict[str, Any]


class _Active(threading.local):
    def __init__(self) -> None:
        self.reporters: list[Reporter] = []


_active = _Active()


def _detached(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # Copy a scalar that is on a device, because it is read much later and could be changed in place
        # first.
        return value.detach() if value.is_cpu or value.ndim else value.detach().clone()
    return tuple(map(_detached, value)) if type(value) is tuple else value


class Reporter:
    """Collects reported values in a dict, under the name of the object that reported them.

    A `Trainer` creates a reporter and registers its models, so most programs only call the function `report`.
    A `with` block on a reporter makes it the current reporter of this thread. Tensors are detached when they
    are reported.

    Attributes:
        observation: The dict that receives the reported values.

    Example:
        >>> from kit.trainer import Reporter, report
        >>> reporter, model = Reporter(), object()
        >>> reporter.add_observer("main", model)
        >>> with reporter:
        ...     report({"loss": 0.5}, model)
        >>> reporter.observation
        {'main/loss': 0.5}
    """

    def __init__(self) -> None:
        self.observation: Observation = {}
        # Keep a reference to each observer, so that Python cannot reuse its id for another object.
        self._observers: dict[int, tuple[str, object]] = {}

    def __enter__(self) -> Reporter:
        _active.reporters.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.reporters.pop()

    @contextmanager
    def scope(self, observation: Observation) -> Iterator[None]:
        """Make this the current reporter for a `with` block, and send reported values to another dict.

        Args:
            observation: The dict that receives the values reported in the block.
        """
        outer, self.observation = self.observation, observation
        try:
            with self:
                yield
        finally:
            self.observation = outer

    def add_observer(self, name: str, observer: object) -> None:
        """Register an object, so that the values it reports get keys of the form `name/key`.

        Args:
            name: The prefix for the object's keys.
            observer: The object, usually a model or one of its layers.
        """
        self._observers[id(observer)] = (name, observer)

    def add_observers(self, prefix: str, observers: Iterable[tuple[str, object]]) -> None:
        """Register several objects at once.

        Args:
            prefix: The text to put before each name. No separator is added.
            observers: Pairs of a name and an object, such as those from `model.named_children()`.
        """
        for name, observer in observers:
            self.add_observer(prefix + name, observer)

    def report(self, values: Mapping[str, Any], observer: object = None) -> None:
        """Store values in `observation`, replacing earlier values with the same keys.

        Args:
            values: A mapping from keys to values.
            observer: A registered object, whose name is put before each key. None leaves the keys unchanged.

        Raises:
            KeyError: If `observer` is not registered.
        """
        prefix = ""
        if observer is not None:
            known = self._observers.get(id(observer))
            if known is None:
                raise KeyError(
                    f"This {type(observer).__name__} is not registered with the reporter. Pass it to the "
                    "updater or Evaluator as a model, register it with `reporter.add_observer(name, "
                    "observer)`, or call `report` without an observer."
                )
            prefix = known[0] + "/"
        for key, value in values.items():
            self.observation[f"{prefix}{key}"] = _detached(value)


def observe_models(reporter: Reporter, models: Mapping[str, Any], prefix: str = "") -> None:
    """Register each model under its name, and its submodules under names such as `main/encoder/0`."""
    for name, model in models.items():
        if isinstance(model, nn.Module):
            parts = ((path.replace(".", "/"), part) for path, part in model.named_modules() if path)
            reporter.add_observers(f"{prefix}{name}/", parts)
    for name, model in models.items():
        reporter.add_observer(prefix + name, model)
        # In a compiled model, the `self` that reports is the original module inside the wrapper.
        if (compiled := private.uncompiled(model)) is not model:
            reporter.add_observer(prefix + name, compiled)


def is_reporting() -> bool:
    return bool(_active.reporters)


def get_current_reporter() -> Reporter:
    """Return the reporter that is active in this thread.

    Returns:
        The `Reporter` of the innermost `with` block. During `trainer.run()`, this is the trainer's reporter.

    Raises:
        IndexError: If no reporter is active.
    """
    if not is_reporting():
        raise IndexError("No reporter is active. Call this during `trainer.run()` or in `with Reporter():`.")
    return _active.reporters[-1]


def report(values: Mapping[str, Any], observer: object = None) -> None:
    """Report values, such as a loss or an accuracy, to the current reporter.

    Call it in a model's `forward` as `report({"loss": loss}, self)`. During training the value then appears
    as `main/loss` in `trainer.observation` and in the log. Without an active reporter the call does nothing,
    so the model also works outside a trainer.

    Args:
        values: A mapping from keys to values. Logs average the scalar values. Report a `(value, weight)` pair
            to give a value its own weight in that average.
        observer: The reporting model or layer, whose name is put before each key. None leaves the keys
            unchanged.

    Raises:
        KeyError: If `observer` is not registered with the current reporter.
    """
    if reporters := _active.reporters:
        reporters[-1].report(values, observer)


@contextmanager
def report_scope(observation: Observation) -> Iterator[None]:
    """Send reported values to another dict for the duration of a `with` block.

    Args:
        observation: The dict that receives the values reported in the block.

    Raises:
        IndexError: If no reporter is active.

    Example:
        >>> from kit.trainer import Reporter, report, report_scope
        >>> inner = {}
        >>> with Reporter() as reporter, report_scope(inner):
        ...     report({"loss": 0.5})
        >>> inner, reporter.observation
        ({'loss': 0.5}, {})
    """
    with get_current_reporter().scope(observation):
        yield


def reporting_to(observation: Observation) -> AbstractContextManager[None]:
    """Like `report_scope`, but do nothing if no reporter is active."""
    return get_current_reporter().scope(observation) if is_reporting() else nullcontext()


def report_loss(loss: Any, model: Any) -> None:
    """Report the loss that a model returned, unless the model has already reported a "loss" itself."""
    if is_reporting() and id(model) in (reporter := get_current_reporter())._observers:
        reported = dict(reporter.observation)
        reporter.report({"loss": loss}, model)
        reporter.observation.update(reported)
