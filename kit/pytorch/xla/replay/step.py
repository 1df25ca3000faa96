"""Implement `acc.compile`: trace a step until two traces agree, then replay it while nothing changes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kit._lines import Line, warn
from kit.pytorch.nested import split, tensors_in
from kit.pytorch.xla.programs import Programs
from kit.pytorch.xla.replay.effects import Effects
from kit.pytorch.xla.replay.guards import Guards, Unguardable
from kit.pytorch.xla.replay.recording import Recording, Unrecordable

if TYPE_CHECKING:
    from kit.pytorch.xla.strategy import XlaStrategy

# The first few traces may fail to record, because they create the optimizer's state or fill a model's cache.
_MOST_FAILURES = 4
_MOST_MISSES, _MOST_RECORDINGS = 64, 32
# Trace again at this interval, to detect changes that the guards cannot see, such as in a library's globals.
_CHECK_EVERY = 1000


def _describe(value: Any) -> Any:
    """Return a key that is equal for any two arguments that lead to the same program."""
    if isinstance(value, torch.Tensor):
        if value.device.type != "xla" or value.requires_grad:
            raise Unrecordable("one of its tensor arguments is not on the device, or requires a gradient")
        return value.shape, value.dtype
    if parts := split(value):
        return type(value), tuple(value) if isinstance(value, dict) else (), *map(_describe, parts[0])
    return (type(value), value) if isinstance(value, int | float | str | bytes | None) else id(value)


class CompiledStep:
    def __init__(
        self, strategy: XlaStrategy, programs: Programs, function: Callable[..., Any], warns: bool
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._strategy, self._backend, self._programs = strategy, strategy.backend, programs
        self._function, self._warns = function, warns
        self._recordings: dict[Any, list[Recording]] = {}
        self._failures = self._misses = self._replays = 0
        self._cause = "its arguments keep changing"
        self.why_not: str | None = None  # The reason why the step is not replayed, once the kit has given up.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.why_not or self._backend.is_tracing:
            return self._function(*args, **kwargs)
        try:
            modes = (torch.is_grad_enabled(), torch.is_autocast_enabled("xla"))
            key = (_describe(args), (kwargs and _describe(kwargs)) or None, modes)
        except Unrecordable as reason:
            self._give_up(str(reason))
            return self._function(*args, **kwargs)
        # Sync as a traced step would. Otherwise the operations that the loop traces between steps would
        # accumulate in one growing graph.
        self._backend.sync_if_traced()
        arguments, fitting = list(tensors_in((args, kwargs) if kwargs else args)), None
        for recording in self._recordings.get(key, ()):
            if changed := recording.guards.changed():
                self._cause = f"`{changed}` keeps changing"
            elif (slots := recording.slots_if_fit(arguments)) is not None:
                fitting = recording
                break
        if fitting and slots is not None and fitting.is_checked and self._may_replay(fitting):
            with self._backend.tracing_nothing():
                result = fitting.replay(slots)
            self._strategy.count_replayed(fitting.calls)
            self._misses = 0
            return result
        return self._trace(key, fitting, arguments, args, kwargs)

    def _may_replay(self, recording: Recording) -> bool:
        self._replays += 1
        has_new_labels = None in recording.calls and self._strategy.indices.needs_check()
        return bool(self._replays % _CHECK_EVERY) and not has_new_labels

    def _trace(
        self, key: Any, earlier: Recording | None, arguments: list[torch.Tensor], args: Any, kwargs: Any
    ) -> Any:
        strategy, backend = self._strategy, self._backend
        backend.wait()
        try:
            guards = Guards(
                [("the step", self._function), *_objects_in((args, kwargs))],
                owned=(strategy, strategy.dispatcher, backend, self),
            )
        except Unguardable as reason:
            self._give_up(str(reason))
            return self._function(*args, **kwargs)
        recording = Recording(self._programs, guards, arguments)
        with strategy.tracing(recording), Effects(self._programs.waits) as effects:
            result = self._function(*args, **kwargs)
        try:
            if effects.found:
                raise Unrecordable(effects.found)
            if changed := guards.changed():
                raise Unrecordable(
                    f"it changes `{changed}`; move that change out of the step, or keep the value in a "
                    "tensor and update it in place"
                )
            result = recording.finish(result)
        except Unrecordable as reason:
            backend.sync()
            self._failures += 1
            if self._failures >= _MOST_FAILURES:
                self._give_up(str(reason))
        else:
            self._keep(key, earlier, recording)
        strategy.end_steps(recording.calls)
        return result

    def _keep(self, key: Any, earlier: Recording | None, recording: Recording) -> None:
        recording.is_checked = earlier is not None and earlier.equals(recording)
        if earlier and not recording.is_checked:
            self._cause = "its traces differ from call to call, and the kit cannot find the cause"
            if earlier.is_checked:
                raise RuntimeError(
                    f"{self._name()} no longer matches the program that was recorded for it, so up to "
                    f"{_CHECK_EVERY} earlier steps may have replayed an outdated program. Pass the value "
                    "that changes as an argument, or remove `acc.compile`. In the Trainer, pass "
                    "`compile=False` to the updater."
                )
        others = [each for each in self._recordings.pop(key, ()) if each is not earlier]
        self._recordings[key] = [recording, *others[:3]]
        if len(self._recordings) > _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        self._failures, self._misses = 0, self._misses + 1
        if self._misses >= _MOST_MISSES:
            self._give_up(f"{self._cause}; pass changing numbers as tensors on the device")

    def _name(self) -> str:
        code = getattr(self._function, "__code__", None)
        name = f"`{getattr(self._function, '__name__', 'The step')}`"
        return f"{name} ({Line(code.co_filename, code.co_firstlineno)})" if code else name

    def _give_up(self, reason: str) -> None:
        self.why_not, self._recordings = reason, {}
        if self._warns:
            warn(f"{self._name()} is traced at every call, because {reason}.", RuntimeWarning)


def _objects_in(value: Any) -> list[tuple[str, Any]]:
    """List the arguments that are not tensors, such as a model or an optimizer, so that they are guarded."""
    if parts := split(value):
        return [pair for item in parts[0] for pair in _objects_in(item)]
    return [] if isinstance(value, torch.Tensor) else [(type(value).__name__, value)]
