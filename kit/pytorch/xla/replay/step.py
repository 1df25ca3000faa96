"""Implement `acc.compile`: trace a step until two traces agree, then replay it while nothing changes."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch

from kit._lines import Line, warn
from kit.pytorch.nested import fields_of, split, tensors_in
from kit.pytorch.xla.backend import is_pending
from kit.pytorch.xla.programs import Programs
from kit.pytorch.xla.replay.effects import Effects, Ran
from kit.pytorch.xla.replay.guards import Guards, Unguardable
from kit.pytorch.xla.replay.recording import Recording, Unrecordable
from kit.pytorch.xla.replay.snapshot import CONSTANT

if TYPE_CHECKING:
    from kit.pytorch.xla.strategy import XlaStrategy

# The first few traces may fail to record, because they create the optimizer's state or fill a model's cache.
_MOST_FAILURES = 4
_MOST_MISSES, _MOST_RECORDINGS = 64, 32
# As a second line of defence behind the guards, the step is traced again at doubling intervals, and at the
# start of each epoch.
_FIRST_INTERVAL, _LONGEST_INTERVAL = 8, 200


def _describe(value: Any) -> Any:
    """Return a key that is equal for any two arguments that lead to the same program."""
    if isinstance(value, torch.Tensor):
        if value.device.type != "xla" or value.requires_grad:
            raise Unrecordable("one of its tensor arguments is not on the device, or requires a gradient")
        return value.shape, value.dtype
    if parts := split(value):
        return type(value), tuple(fields_of(value) or ()), *map(_describe, parts[0])
    # The guards keep any other object alive, so its id is not reused, and they watch its state.
    return (type(value), repr(value)) if isinstance(value, CONSTANT) else id(value)


def _modes() -> tuple[Any, ...]:
    """Return the settings in torch's C++ code that change what is traced."""
    autocast = torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla")
    return torch.is_grad_enabled(), autocast, torch.get_default_dtype()


class CompiledStep:
    def __init__(
        self, strategy: XlaStrategy, programs: Programs, function: Callable[..., Any], warns: bool
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._strategy, self._backend, self._programs = strategy, strategy.backend, programs
        self._function, self._warns = function, warns
        self._recordings: dict[Any, list[Recording]] = {}
        self._ran: Ran = {}  # In the last trace.
        self._may_pack = True
        self._failures = self._misses = self._replays = self._epoch = 0
        self._cause = "its arguments keep changing"
        self.why_not: str | None = None  # The reason why the step is not replayed, once the kit has given up.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.why_not or self._backend.is_tracing:
            return self._function(*args, **kwargs)
        try:
            key = (_describe(args), (kwargs and _describe(kwargs)) or None, _modes())
        except Unrecordable as reason:
            self._give_up(str(reason))
            return self._function(*args, **kwargs)
        # Sync as a traced step would. Otherwise the operations that the loop traces between steps would
        # accumulate in one growing graph.
        self._backend.sync_if_traced()
        arguments, fitting = list(tensors_in((args, kwargs) if kwargs else args)), None
        if any(recording.has_lent_gradients() for recording in self._recordings.get(key, ())):
            self._may_pack, self._recordings = False, {}
        for recording in self._recordings.get(key, ()):
            if changed := recording.guards.changed():
                self._cause = f"`{changed}` keeps changing"
            elif (slots := recording.slots_if_fit(arguments)) is not None:
                fitting = recording
                break
        is_new_epoch, self._epoch = self._epoch != self._strategy.epoch, self._strategy.epoch
        if fitting and slots is not None and fitting.replays_left and not is_new_epoch:
            result = fitting.replay(slots)
            self._backend.note_synced()
            fitting.replays_left -= 1
            self._replays, self._misses = self._replays + 1, 0
            self._strategy.count_replayed(fitting.calls)
            return result
        return self._trace(key, fitting, arguments, args, kwargs)

    def _guard(self, arguments: Any, ran: Ran) -> Guards:
        # A profiler that is written in C could not be restored after the kit's own had replaced it.
        if sys.getprofile() is not None:
            raise Unguardable("a profiler is running, so the kit cannot see which code the step runs")
        strategy = self._strategy
        roots = [
            ("the step", self._function),
            ("the label check", strategy.indices.fault),
            *_objects_in(arguments),
        ]
        return Guards(roots, (strategy, strategy.dispatcher, self._backend, self), ran)

    def _trace(
        self, key: Any, earlier: Recording | None, arguments: list[torch.Tensor], args: Any, kwargs: Any
    ) -> Any:
        strategy, is_check = self._strategy, bool(earlier and earlier.interval)
        expected = earlier.ran if earlier else self._ran
        try:
            guards = earlier.guards if earlier and is_check else self._guard((args, kwargs), expected)
        except Unguardable as reason:
            self._give_up(str(reason))
            return self._function(*args, **kwargs)
        # Asking brings the views among the gradients up to date, so that the wait computes them too. A fixed
        # order keeps that one program.
        owners = [tensor for tensor in guards.tensors if tensor.is_leaf and tensor.grad is not None]
        is_pending([cast(torch.Tensor, each.grad) for each in sorted(owners, key=self._programs.tensor_id)])
        strategy.wait()
        recording, given = Recording(self._programs, guards, arguments), _leaves((args, kwargs))
        with strategy.tracing(recording), Effects(self._programs.waits, not is_check) as effects:
            result = self._function(*args, **kwargs)
        is_guarded = effects.ran.keys() <= expected.keys()
        self._ran = recording.ran = expected if is_check else effects.ran
        try:
            if effects.found:
                raise Unrecordable(effects.found)
            if changed := guards.changed() or _replaced(given, _leaves((args, kwargs))):
                raise Unrecordable(
                    f"it changes `{changed}`; move that change out of the step, or keep the value in a "
                    "tensor and update it in place"
                )
            result = recording.finish(result, self._may_pack)
        except Unrecordable as reason:
            self._backend.sync()
            self._require_unreplayed(earlier)
            self._failures += 1
            if self._failures >= _MOST_FAILURES:
                self._give_up(str(reason))
        else:
            self._keep(key, earlier, recording, is_guarded)
        strategy.end_steps(recording.calls)
        return result

    def _require_unreplayed(self, outdated: Recording | None) -> None:
        if outdated and (replays := outdated.interval - outdated.replays_left):
            self._recordings = {}
            raise RuntimeError(
                f"{self._name()} no longer matches the program that was recorded for it, so up to {replays} "
                "earlier steps may have replayed an outdated program. Pass the value that changes as an "
                "argument, or remove `acc.compile`. In the Trainer, pass `compile=False` to the updater."
            )

    def _keep(self, key: Any, earlier: Recording | None, recording: Recording, is_guarded: bool) -> None:
        """`is_guarded` says that the guards knew all the code that the trace ran."""
        if earlier and not earlier.equals(recording):
            self._require_unreplayed(earlier)
            self._cause = "its traces differ from call to call, and the kit cannot find the cause"
        elif earlier and is_guarded:
            interval = min(max(_FIRST_INTERVAL, 2 * earlier.interval), _LONGEST_INTERVAL)
            recording.interval = recording.replays_left = interval
        others = [each for each in self._recordings.pop(key, ()) if each is not earlier]
        self._recordings[key] = [recording, *others[:3]]
        if len(self._recordings) > _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        self._failures = 0
        self._misses = 0 if earlier and earlier.interval else self._misses + 1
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


def _leaves(value: Any) -> list[Any]:
    parts = split(value)
    return [leaf for item in parts[0] for leaf in _leaves(item)] if parts else [value]


def _replaced(before: list[Any], now: list[Any]) -> str | None:
    is_same = len(before) == len(now) and all(map(operator.is_, before, now))
    return None if is_same else "an argument"


def _objects_in(value: Any) -> list[tuple[str, Any]]:
    """List what the arguments hold besides tensors, such as a model, and their containers' classes."""
    if parts := split(value):
        inner = [pair for item in parts[0] for pair in _objects_in(item)]
        return [(type(value).__name__, type(value)), *inner]
    return [] if isinstance(value, torch.Tensor) else [(type(value).__name__, value)]
