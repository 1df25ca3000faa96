"""Collect named values from anywhere in a model, without passing them up through its calls."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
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
        # A scalar on a device is read much later, and might be changed in place before then.
        return value.detach() if value.is_cpu or value.ndim else value.detach().clone()
    return tuple(map(_detached, value)) if type(value) is tuple else value


class Reporter:
    """Writes reported values into `observation`, each under the name of the object that reported it."""

    def __init__(self) -> None:
        self.observation: Observation = {}
        # The observer is held too, so that no other object can take over its id.
        self._observers: dict[int, tuple[str, object]] = {}

    def __enter__(self) -> Reporter:
        _active.reporters.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.reporters.pop()

    @contextmanager
    def scope(self, observation: Observation) -> Iterator[None]:
        """Make this the current reporter, writing into `observation`."""
        outer, self.observation = self.observation, observation
        try:
            with self:
                yield
        finally:
            self.observation = outer

    def add_observer(self, name: str, observer: object) -> None:
        self._observers[id(observer)] = (name, observer)

    def add_observers(self, prefix: str, observers: Iterable[tuple[str, object]]) -> None:
        for name, observer in observers:
            self.add_observer(prefix + name, observer)

    def report(self, values: Mapping[str, Any], observer: object = None) -> None:
        prefix = ""
        if observer is not None:
            known = self._observers.get(id(observer))
            if known is None:
                raise KeyError(
                    f"This {type(observer).__name__} is not registered with the reporter. Give it to the "
                    "updater or Evaluator as a model, call `reporter.add_observer(name, it)`, or report "
                    "without an observer."
                )
            prefix = known[0] + "/"
        for key, value in values.items():
            self.observation[f"{prefix}{key}"] = _detached(value)


def observe_models(reporter: Reporter, models: Mapping[str, Any], prefix: str = "") -> None:
    """Register each model under its name, and its parts under names such as `main/encoder/0`."""
    for name, model in models.items():
        if isinstance(model, nn.Module):
            parts = ((path.replace(".", "/"), part) for path, part in model.named_modules() if path)
            reporter.add_observers(f"{prefix}{name}/", parts)
    for name, model in models.items():
        reporter.add_observer(prefix + name, model)
        # A compiled model reports from the module inside it.
        if (compiled := private.uncompiled(model)) is not model:
            reporter.add_observer(prefix + name, compiled)


def is_reporting() -> bool:
    return bool(_active.reporters)


def get_current_reporter() -> Reporter:
    if not is_reporting():
        raise IndexError("No reporter is active. Call this during `trainer.run()` or in `with Reporter():`.")
    return _active.reporters[-1]


def report(values: Mapping[str, Any], observer: object = None) -> None:
    """Report to the current reporter. Without one it does nothing, so a model also runs on its own."""
    if reporters := _active.reporters:
        reporters[-1].report(values, observer)


@contextmanager
def report_scope(observation: Observation) -> Iterator[None]:
    """Send the current reporter's values to `observation` for a while."""
    with get_current_reporter().scope(observation):
        yield
